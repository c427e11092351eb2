"""Other trainers' configs, as our settings."""
