"""The blocks' forward and backward passes in Triton. `model/regions.py` is their reference implementation.

No kernel is specialized on a token count, so buckets and captions cause no compilation. Widths and strides are
annotated as `tl.tensor`: with `int`, Triton would not know their alignment and would not vectorize memory accesses.
"""
