import importlib.util
from typing import NamedTuple

import pytest
import torch


class Target(NamedTuple):
    backend: str
    device: str


def _needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"needs {module}")


_WITHOUT_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the real GPU instead")

TARGETS = [
    pytest.param(Target("numba", "cpu"), id="numba", marks=_needs("numba")),
    pytest.param(Target("torch", "cpu"), id="torch"),
    pytest.param(
        Target("triton", "cpu"), id="triton-interpreted", marks=[_needs("triton"), _WITHOUT_GPU, pytest.mark.slow]
    ),
    pytest.param(Target("triton", "cuda"), id="triton-cuda", marks=pytest.mark.cuda),
    pytest.param(Target("torch", "cuda"), id="torch-cuda", marks=pytest.mark.cuda),
]
