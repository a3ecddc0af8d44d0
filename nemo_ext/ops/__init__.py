"""Tensors in, tensors out. Needs only torch; numba and Triton are loaded when a kernel is.

Each folder is an op. Throughout, a *row* is one utterance of a batch, so a row of a matrix is called a *line*. *Stock*
is unmodified NeMo.
"""
