"""Check a machine before hours are spent on it."""
