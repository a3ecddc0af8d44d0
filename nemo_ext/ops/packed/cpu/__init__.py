"""The kernels in numba, for float32. Norms and GLU stay torch's, which are one pass each already."""

from nemo_ext.ops.packed.cpu import attention as attention_kernels
from nemo_ext.ops.packed.cpu import cellwise, depthwise
from nemo_ext.ops.packed.cpu import stem as stem_kernels
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.reference import Kernels


class NumbaKernels(Kernels):
    _add_branch = staticmethod(cellwise.add_branch)
    attention_bytes = staticmethod(attention_kernels.attention_bytes)
    drop = staticmethod(cellwise.drop)
    swish = staticmethod(cellwise.swish)
    swish_backward = staticmethod(cellwise.swish_backward)
    attention = staticmethod(attention_kernels.attention)
    attention_backward = staticmethod(attention_kernels.attention_backward)
    _depthwise = staticmethod(depthwise.depthwise)
    _depthwise_backward = staticmethod(depthwise.depthwise_backward)
    stem = staticmethod(stem_kernels.stem)
    stem_backward = staticmethod(stem_kernels.stem_backward)

    def conv_frames(self, layout: Layout, left: int) -> int:
        return layout.frames_with_tails(left)
