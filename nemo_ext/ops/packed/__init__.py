"""A Conformer's operations on packed frames: the rows of a batch end to end as `[frames, width]`, with no padding."""

import torch

from nemo_ext.ops.op import Op
from nemo_ext.ops.packed import probe, reference
from nemo_ext.ops.packed.kernels import Kernels, load

OP: Op[Kernels, None] = Op("packed_encoder", reference=reference, load=load, probe=probe.check, typical_variants=[None])


def choose_kernels(backend: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    """The kernels for matrix products in `dtype`."""
    if device.type != "cpu" and backend == "auto":
        return reference  # cuBLAS and cuDNN do the work there, so there is no choice to check or to log.
    return OP.kernels(backend, device, None, "" if dtype == torch.float32 else str(dtype))
