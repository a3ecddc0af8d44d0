import triton.language as tl

from nemo_ext.ops.triton_tools import kernel


@kernel
def fill_four(cells: tl.tensor, shift: tl.int32):
    """Every program writes the same four cells."""
    tl.store(cells + shift + tl.arange(0, 4), 1.0)
