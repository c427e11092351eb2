"""Notice a slow GPU, name the cause, and rescue it. Only the burst imports torch."""
