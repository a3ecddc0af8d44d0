"""The encoder's kernels by themselves. These tests need no NeMo."""

import json
import mmap
import re
from unittest import mock

import numpy as np
import pytest
import torch

from nemo_ext.ops.packed import KERNEL_SET, Variant, probe
from nemo_ext.ops.packed.convolution import BatchNormConvolution
from nemo_ext.ops.packed.layer import Attention, Branch, FeedForward, Layer
from nemo_ext.ops.packed.layout import Layout, Strides, Window
from nemo_ext.ops.packed.operands import Dropout, Precision, RunningStatistics
from nemo_ext.ops.packed.products import Product
from nemo_ext.ops.packed.reference import Kernels
from nemo_ext.ops.packed.subsampling import Subsampling
from tests.support.interpreter import checked_accesses
from tests.support.processes import ROOT, python

triton = pytest.importorskip("triton")
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the real GPU instead")

SIZES = ("sum_parts", "attention_bytes", "conv_frames")  # the methods that are no kernels
SHARED_BYTES = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
PLAIN = Variant(has_bias=False, is_relative=False, has_dropout=False, has_batch_statistics=False)
MIXED = Precision(torch.float32, torch.float16, torch.bfloat16)  # what CUDA's 16-mixed gives


@pytest.mark.parametrize(
    "variant",
    [Variant(MIXED, taps=31, left=30, padding=2), PLAIN._replace(left=0)],
    ids=["16-mixed", "plain"],
)
def test_every_kernel_agrees_with_its_definition(target, variant):
    if target == ("torch", "cpu") and variant.precision == Precision():
        pytest.skip("the reference is not checked against itself")
    if target.backend == "numba":
        variant = variant._replace(precision=Precision())
    device = torch.device(target.device)
    probe(KERNEL_SET.kernels(target.backend, device, Variant()), device, variant)


@pytest.mark.parametrize("name", [name for name in vars(Kernels) if name[0] != "_" and name not in SIZES])
def test_the_probe_notices_any_one_kernel_that_is_a_tenth_off(name):
    def skewed(self, *args):
        result = getattr(Kernels, name)(self, *args)
        next(each for each in torch.utils._pytree.tree_leaves(result) if each is not None).mul_(1.1)
        return result

    with pytest.raises(AssertionError, match="off by"):
        probe(type("Skewed", (Kernels,), {name: skewed})(), torch.device("cpu"), Variant())


@interpreted
@pytest.mark.parametrize(("shift", "programs", "fault"), [(1, 1, "leaves the tensors"), (0, 2, "race")])
def test_the_address_check_notices_a_stray_store_and_a_race(shift, programs, fault):
    from nemo_ext.ops.triton_tools import launch
    from tests.ops.faulty_kernel import fill_four

    with checked_accesses(), pytest.raises(triton.TritonError, match=fault):
        launch(fill_four, programs, (torch.empty(8)[:4],), shift)


def step_launches(lengths, width=64, channels=16, mels=16):
    """Those of subsampling and of a layer, forward and backward, on tensors without values. The layout's have them."""
    from nemo_ext.ops.packed.cuda import TritonKernels
    from nemo_ext.ops.triton_tools import recorded_launches

    def meta(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    def affines(**shapes):
        return {
            f"{name.replace('__', '.')}.{kind}": meta(*own)
            for name, shape in shapes.items()
            for kind, own in (("weight", shape), ("bias", shape[:1]))
        }

    shape, heads, kernels = (len(lengths), max(lengths)), 8, TritonKernels()
    layout = Layout.plan(np.array(lengths), shape, Strides(3), Window(), torch.device("cpu"))
    strided, dropout = (channels, 1, 3, 3), Dropout.at_rate(0.1, torch.tensor([7]), 0)
    stages = affines(strided0=strided, strided1=strided, strided2=strided)
    weights = affines(depthwise=(width, 1, 9), depthwise__norm=(width,), out__norm=(width,))
    weights |= {"positions": meta(width, width), "u": meta(heads, width // heads), "v": meta(heads, width // heads)}
    running = RunningStatistics(meta(width), meta(width), meta(dtype=torch.int64), 0.1)
    middles = {
        1: FeedForward("feed_forward1", dropout),
        3: Attention("attention", layout, heads, dropout, meta(layout.offsets, width), Product("positions")),
        2: BatchNormConvolution("conv", layout, 4, 1e-5, running),
    }
    for factor, middle in middles.items():
        parts = {"norm": (width,), "up": (factor * width, width), "down": (width, width)}
        weights |= affines(**{f"{middle.name}__{part}": own for part, own in parts.items()})
    branches = [
        Branch(Product(f"{middle.name}.up.weight"), middle, Product(f"{middle.name}.down.weight"), 1e-5, dropout)
        for middle in middles.values()
    ]
    layer = Layer(branches, 1e-5)
    (piece,) = layout.pieces
    subsampling = Subsampling(piece._replace(places=piece.places.to("meta")), 1)
    with recorded_launches() as launches:
        for block, x, own in ((subsampling, meta(len(piece.sources), mels), stages), (layer, None, weights)):
            x, saved = meta(layout.frames, width) if x is None else x, []
            y = block.forward(kernels, x, own, saved)
            next(block.backward(kernels, torch.empty_like(y), x, own, saved, own))
    return launches


def unbacked(value):
    """A tensor without values as one of zeros, whose pages exist only once they are touched."""
    if not isinstance(value, torch.Tensor) or not value.is_meta:
        return value
    no_reserve = 0x4000  # Linux's MAP_NORESERVE
    memory = mmap.mmap(-1, value.untyped_storage().nbytes(), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    return torch.frombuffer(memory, dtype=value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())


@interpreted
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Zeros make no statistics.
def test_offsets_hold_past_two_to_the_31_cells(monkeypatch):
    """Only one late program of each launch runs. An offset that overflowed would leave its tensor."""
    from triton.runtime.interpreter import interpreter_builder

    from nemo_ext.ops.triton_tools import launch

    monkeypatch.setattr("nemo_ext.ops.packed.cuda.attention.SPAN_CELLS", 2**40)
    monkeypatch.setattr("nemo_ext.ops.packed.cuda.common._MOST_PARTS", 2**30)  # so that a part is only a few tiles
    monkeypatch.setattr("nemo_ext.ops.packed.cuda.common._FRAMES_PER_PART", 32)
    monkeypatch.setattr("triton.runtime.interpreter.GridExecutor._restore_args_dev", lambda *_: None)
    for each in step_launches([2048] * 4400, width=2048, channels=256, mels=32):
        program = (each.programs * 99 // 100, 0, 0)
        with (
            mock.patch.object(interpreter_builder, "set_grid_idx", lambda *_: None),
            mock.patch.object(interpreter_builder, "grid_idx", program, create=True),
            checked_accesses(watches_races=False) as seen,
        ):
            launch(each.kernel, 1, tuple(map(unbacked, each.outputs)), *map(unbacked, each.inputs), **each.constants)
        assert seen[0].furthest > 2**31 or each.kernel.__name__ == "_merge_moments", each.kernel.__name__


@pytest.mark.slow
def test_every_kernel_builds_for_five_chips_within_their_shared_memory():
    """Each chip at one of the sizes. Without arguments, that module builds every size for every chip."""
    chosen = ["0.6b:75", "large:80", "large-plain:90", "0.6b-float32:89", "0.6b:90", "heads-of-44:120"]
    done = python("-m", "tests.ops.encoder_triton_build", *chosen, env={"TRITON_INTERPRET": None})
    result = json.loads(done.stdout)
    sources = "".join(path.read_text() for path in (ROOT / "nemo_ext/ops/packed/cuda").glob("*.py"))
    expected = {(name, chip) for name in re.findall(r"@kernel\ndef (\w+)", sources) for chip in SHARED_BYTES}
    assert {(build["kernel"], build["chip"]) for build in result["builds"]} == expected
    assert result["specializations"] == 1
    for build in result["builds"]:
        assert build["shared_bytes"] <= SHARED_BYTES[build["chip"]], build
        assert build["vector_loads"] or build["kernel"] == "_merge_moments", build
        assert build["spilled_bytes"] < 1024 or build["chip"] == 75, build
