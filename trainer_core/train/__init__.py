"""What the worker process runs."""
