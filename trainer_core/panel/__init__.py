"""What the Train node's panel is told about a run. None of it needs torch."""
