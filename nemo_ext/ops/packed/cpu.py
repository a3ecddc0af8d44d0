"""The kernels in numba, for float32."""

from nemo_ext.ops.packed.cpu_attention import attend
from nemo_ext.ops.packed.cpu_cellwise import add_dropped, draw, drop, swish, swish_backward
from nemo_ext.ops.packed.cpu_depthwise import gated_depthwise
from nemo_ext.ops.packed.cpu_stem import stem

__all__ = ["add_dropped", "attend", "draw", "drop", "gated_depthwise", "stem", "swish", "swish_backward"]
