"""The kernels in numba, for float32. Norms and GLU stay torch's, since each is one pass already."""

from nemo_ext.ops.packed.cpu import attention as attention_kernels
from nemo_ext.ops.packed.cpu import convolution, elementwise
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.reference import Kernels


class NumbaKernels(Kernels):
    _add_branch = staticmethod(elementwise.add_branch)
    attention_bytes = staticmethod(attention_kernels.attention_bytes)
    drop = staticmethod(elementwise.drop)
    swish = staticmethod(elementwise.swish)
    swish_backward = staticmethod(elementwise.swish_backward)
    attention = staticmethod(attention_kernels.attention)
    attention_backward = staticmethod(attention_kernels.attention_backward)
    _depthwise = staticmethod(convolution.depthwise)
    _depthwise_backward = staticmethod(convolution.depthwise_backward)
    stem = staticmethod(convolution.stem)
    stem_backward = staticmethod(convolution.stem_backward)

    def conv_frames(self, layout: Layout, left: int) -> int:
        return layout.frames_with_tails(left)
