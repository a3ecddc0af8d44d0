"""Builds the transducer's kernels for real chips with no GPU, and prints what each needs. Run as a module."""

import itertools
import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from nemo_ext.ops.transducer import cuda
from nemo_ext.ops.transducer.grid import Coordinates
from nemo_ext.ops.transducer.settings import RELU, SIGMOID, TANH, HiddenLayer, LossSettings
from nemo_ext.ops.triton_tools import recorded_launches
from tests.ops.triton_build import build, meta, specialization


def launches(batch, count):
    """Each activation and dtype once, on RNN-T and on TDT."""
    cells = meta(count, 4, dtype=torch.int64)
    with recorded_launches() as recorded:
        for activation, dtype in ((RELU, torch.bfloat16), (SIGMOID, torch.float16), (TANH, torch.float32)):
            hidden, inputs = meta(count, 640, dtype=dtype), (meta(9, 640, dtype=dtype), meta(5, 640, dtype=dtype))
            cuda.hidden_forward(hidden, *inputs, cells, HiddenLayer(activation, 0.2))
            cuda.hidden_backward((meta(9, 640), meta(5, 640)), hidden, *inputs, cells, HiddenLayer(activation))
        for outputs, slots, dtype in ((1032, 1, torch.float32), (8200, 5, torch.bfloat16)):
            logits, summaries = meta(count, outputs, dtype=dtype), meta(count, 3 + slots)
            cuda.summarize(summaries, logits, cells, outputs - 7, outputs - 8)
            cuda.summarize_backward(logits, summaries, meta(count), cells, outputs - 7, outputs - 8)
            settings, places = LossSettings(0, tuple(range(slots)) * (slots > 1)), meta(count, dtype=torch.int64)
            grid = SimpleNamespace(sizes=meta(batch, 3, dtype=torch.int64))
            cuda.lattice(summaries, grid, Coordinates(*[places] * 5), settings, [slots == 1] * batch).gradients()
    return recorded


if __name__ == "__main__":
    targets = [GPUTarget("cuda", chip, 32) for chip in (80, 90)]
    shapes = [(16, 324_000), (1, 1), (7, 4097), (40_000, 2**31 + 5)]
    keys = {repr([specialization(each, make_backend(targets[0])) for each in launches(*shape)]) for shape in shapes}
    builds = [build(launch, target) for launch, target in itertools.product(launches(*shapes[0]), targets)]
    json.dump({"builds": builds, "specializations": len(keys)}, sys.stdout)
