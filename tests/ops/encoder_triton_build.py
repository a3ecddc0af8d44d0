"""Builds the encoder's kernels for real chips with no GPU. Run as a module.

It prints the most registers, spilled bytes and KiB of shared memory of any kernel. Given `CASE:CHIP` arguments, it
builds only those, and prints each kernel's needs as JSON.
"""

import itertools
import json
import sys
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend

from nemo_ext.cli.measuring.report import table
from nemo_ext.ops.packed import Variant, run_every_kernel
from nemo_ext.ops.packed.cuda import TritonKernels, attention
from nemo_ext.ops.packed.operands import Precision
from nemo_ext.ops.triton_tools import recorded_launches
from tests.ops.test_packed import step_launches
from tests.ops.triton_build import build, specialization

CHIPS = (75, 80, 89, 90, 120)
BFLOAT16 = Precision(torch.float32, torch.bfloat16, torch.bfloat16)
LARGE = Variant(BFLOAT16, width=512, hidden=2048, heads=8, taps=9, left=4, mels=80, channels=256)
PARAKEET = LARGE._replace(width=1024, hidden=4096, mels=128, has_bias=False)
CASES = {
    "large": LARGE,
    "large-plain": LARGE._replace(is_relative=False, has_dropout=False, has_batch_statistics=False),
    "0.6b": PARAKEET,
    "0.6b-float32": PARAKEET._replace(precision=Precision()),
    "heads-of-44": LARGE._replace(
        precision=Precision(*[torch.float16] * 3), width=176, hidden=704, heads=4, taps=31, left=30, padding=2
    ),
}


def launches(variant, chip):
    attention.attention_tile.cache_clear()
    with recorded_launches() as recorded, mock.patch.object(attention, "has_tensor_cores", lambda _: chip >= 80):
        for _ in run_every_kernel(TritonKernels(), torch.device("meta"), variant):
            pass
    return recorded


def specializations():
    """How many sets of kernels batches of very different shapes need."""
    backend, shapes = make_backend(GPUTarget("cuda", 90, 32)), ([8], [128] * 16, [1601, 9, 777], [40_001] * 300)
    keys = [{repr((each.kernel.__name__, specialization(each, backend))) for each in step_launches(x)} for x in shapes]
    return len(set(map(frozenset, keys)))


def summary(builds):
    def worst(case, chip):
        own = [each for each in builds if (each["case"], each["chip"]) == (case, chip)]
        registers, spilled, shared = (
            max(each[key] for each in own) for key in ("registers", "spilled_bytes", "shared_bytes")
        )
        return f"{registers}, {spilled}, {shared / 1024:.0f}"

    chips = sorted({each["chip"] for each in builds})
    rows = [(case, *(worst(case, chip) for chip in chips)) for case in CASES]
    return table(("Sizes", *(f"sm_{chip}" for chip in chips)), rows)


if __name__ == "__main__":
    chosen = [word.split(":") for word in sys.argv[1:] if ":" in word] or itertools.product(CASES, CHIPS)
    builds = [
        {"case": case, **build(launch, GPUTarget("cuda", int(chip), 32))}
        for case, chip in chosen
        for launch in launches(CASES[case], int(chip))
    ]
    print(json.dumps({"builds": builds, "specializations": specializations()}) if sys.argv[1:] else summary(builds))
