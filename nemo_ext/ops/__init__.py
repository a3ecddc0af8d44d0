"""Tensors in, tensors out. Needs only torch; numba and Triton are loaded when a kernel is."""
