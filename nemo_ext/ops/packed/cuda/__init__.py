"""The kernels in Triton. The matrix products between them are cuBLAS's, and `striding`'s convolutions are cuDNN's."""

from nemo_ext.ops.packed.cuda import attention as attention_kernels
from nemo_ext.ops.packed.cuda import attention_backward as attention_backward_kernels
from nemo_ext.ops.packed.cuda import batch_norm, common, depthwise, layer_norm, strided
from nemo_ext.ops.packed.cuda import stem as stem_kernels
from nemo_ext.ops.packed.cuda import swish as swish_kernels
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.reference import Kernels


class TritonKernels(Kernels):
    sum_parts = staticmethod(common.sum_parts)
    attention_bytes = staticmethod(attention_kernels.attention_bytes)
    drop = staticmethod(swish_kernels.drop_frames)
    residual_norm = staticmethod(layer_norm.residual_norm)
    residual_norm_backward = staticmethod(layer_norm.residual_norm_backward)
    swish = staticmethod(swish_kernels.swish)
    swish_backward = staticmethod(swish_kernels.swish_backward)
    attention = staticmethod(attention_kernels.attention)
    attention_backward = staticmethod(attention_backward_kernels.attention_backward)
    gated_depthwise = staticmethod(depthwise.gated_depthwise)
    gated_depthwise_backward = staticmethod(depthwise.gated_depthwise_backward)
    merge_moments = staticmethod(batch_norm.merge_moments)
    norm_swish = staticmethod(batch_norm.norm_swish)
    norm_swish_backward = staticmethod(batch_norm.norm_swish_backward)
    stem = staticmethod(stem_kernels.stem)
    stem_backward = staticmethod(stem_kernels.stem_backward)
    relu_conv = staticmethod(strided.relu_conv)
    relu_conv_backward = staticmethod(strided.relu_conv_backward)

    def conv_frames(self, layout: Layout, left: int) -> int:
        return layout.frames_with_tails(left)
