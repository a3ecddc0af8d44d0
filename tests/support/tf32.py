"""A GPU's default rounding of float32 products, on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_PRODUCTS = (_aten.convolution, _aten.convolution_backward, _aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm)


class Tf32(TorchDispatchMode):
    """The factors keep ten bits of their mantissa."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in _PRODUCTS:
            args = [_rounded(each) if getattr(each, "dtype", None) == torch.float32 else each for each in args]
        return function(*args, **kwargs or {})


def _rounded(tensor):
    return ((tensor.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
