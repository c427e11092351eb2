"""Fitting a run into the card: the estimate, the plan, and streaming."""
