"""A Conformer on packed frames: the rows of a batch end to end as `[frames, width]`, with no padding.

`layout` says where each frame is. `subsampling` and `layer` are the two kinds of block that `function` runs under
autograd. Between their matrix products they call the kernels that `reference` defines and `cpu` and `cuda` speed up.
"""

import torch

from nemo_ext.ops.op import Op
from nemo_ext.ops.packed import probe
from nemo_ext.ops.packed.probe import Variant
from nemo_ext.ops.packed.reference import REFERENCE, Kernels


def _load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.packed.cpu import NumbaKernels

        return NumbaKernels()
    from nemo_ext.ops.packed.cuda import TritonKernels

    return TritonKernels()


OP: Op[Kernels, Variant] = Op(
    "packed_encoder", reference=REFERENCE, load=_load, probe=probe.check, typical_variants=[Variant()]
)


def choose_kernels(backend: str, device: torch.device, variant: Variant) -> Kernels:
    dtype = variant.precision.products
    is_triton = backend == "triton" or device.type != "cpu"
    is_served = dtype != torch.float64 if is_triton else dtype == torch.float32
    if device.type == "cpu":
        # Nothing is compiled for a model's sizes there, so one probe serves every model.
        variant = Variant(needs_backward=variant.needs_backward)
    return OP.kernels(backend, device, variant, "" if is_served else str(dtype))
