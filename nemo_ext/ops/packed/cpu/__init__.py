"""The kernels in numba, for float32. Norms and GLU stay torch's, which are one pass each already."""

from torch import Tensor

from nemo_ext.ops.packed.cpu import attention as attention_kernels
from nemo_ext.ops.packed.cpu import cellwise, depthwise
from nemo_ext.ops.packed.cpu import stem as stem_kernels
from nemo_ext.ops.packed.layout import Gaps, Layout
from nemo_ext.ops.packed.operands import Affine
from nemo_ext.ops.packed.reference import Kernels, is_depthwise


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

    def conv_frames(self, layout: Layout, left: int) -> int:
        return layout.frames_with_tails(left)

    def stem(self, x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int) -> Tensor:
        chosen = stem_kernels.stem if is_depthwise(first, second) else super().stem
        return chosen(x, first, second, gaps, padding)

    def stem_backward(
        self, grad: Tensor, x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int, needs_x: bool
    ) -> tuple[Tensor | None, Affine, Affine]:
        if needs_x or not is_depthwise(first, second):
            return super().stem_backward(grad, x, first, second, gaps, padding, needs_x)
        grad_first, grad_second = stem_kernels.stem_backward(grad, x, first, second, gaps, padding)
        return None, grad_first, grad_second
