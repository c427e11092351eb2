"""A toy FLUX.2 that learns in minutes on a CPU."""
