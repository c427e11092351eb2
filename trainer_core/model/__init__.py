"""The FLUX.2 transformer over frozen weights, and its adapters."""
