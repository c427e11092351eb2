"""Model files: reading, recognising, quantizing and unpacking them."""
