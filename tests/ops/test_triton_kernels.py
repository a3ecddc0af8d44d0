"""What can be shown of the Triton kernels without a GPU."""

import json
import random
import re

import numpy as np
import pytest
import torch

from nemo_ext.cli.bench.kernels.contenders import triangular_filters
from nemo_ext.ops.log_mel.reference import LogMelOptions
from nemo_ext.ops.masks.reference import Masks
from nemo_ext.ops.normalize.options import ALL_FEATURES
from tests.support.processes import ROOT, python
from tests.support.signals import float64_log_mel, noise

pytest.importorskip("triton")

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}


@pytest.fixture(scope="module")
def ahead_of_time():
    return json.loads(python("-m", "tests.ops.triton_build", env={"TRITON_INTERPRET": None}).stdout)


@pytest.mark.slow
def test_every_kernel_builds_for_a100_and_h100_without_spills(ahead_of_time):
    sources = "".join((ROOT / f"nemo_ext/ops/{op}/cuda.py").read_text() for op in ("log_mel", "normalize", "masks"))
    expected = {(name, chip) for name in re.findall(r"@kernel\ndef (\w+)", sources) for chip in SHARED_BYTES}
    assert {(build["kernel"], build["chip"]) for build in ahead_of_time["builds"]} == expected
    for build in ahead_of_time["builds"]:
        assert build["shared_bytes"] <= SHARED_BYTES[build["chip"]], build
        assert build["spilled_bytes"] == 0, build
        assert build["uses_tf32"] == (build["kernel"] == "_mel"), build


@pytest.mark.slow
def test_a_warp_of_the_mel_kernel_reads_neighbouring_bins(ahead_of_time):
    layouts = [build["lanes_along_last_axis"] for build in ahead_of_time["builds"] if build["kernel"] == "_mel"]
    assert layouts and all(lanes == [32, 32, 32] for lanes in layouts)


@pytest.mark.slow
def test_no_batch_size_or_length_causes_a_recompile(ahead_of_time):
    assert ahead_of_time["specializations"] == 1


def tf32(values):
    """Cut to ten bits of mantissa, which is the worst that a tensor core does with a float32."""
    return (values.view(np.int32) & -(2**13)).view(np.float32)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_mel_product_is_within_a_hundredth_of_the_parity_bound_over_twenty_decades(monkeypatch, device):
    """The interpreter multiplies in float32, so here it is made to round as tensor cores do."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    from nemo_ext.ops.log_mel import cuda

    def dot(left, right, total, precision, *_):
        big_left, big_right = tf32(left.data), tf32(right.data)
        product = big_left @ big_right
        if precision.name == "TF32x3":
            product += tf32(left.data - big_left) @ big_right + big_left @ tf32(right.data - big_right)
        return TensorHandle(product + total.data, total.dtype.scalar)

    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the kernel runs on the real GPU instead")
    monkeypatch.setattr(interpreter_builder, "create_dot", dot)
    spectrum = torch.view_as_complex(noise(1, 64, 257, 2)) * torch.logspace(-7, 3, 64).view(1, 64, 1)
    filters, features = triangular_filters(80, 512, 16000), torch.empty(1, 80, 64, device=device)
    inputs = (tensor.to(device) for tensor in (spectrum, torch.tensor([64]), filters))
    cuda.project_to_mels(features, *inputs, None, LogMelOptions(guard=1e-30))
    truth = (filters.double() @ spectrum.cdouble().abs().square().mT + 1e-30).log()
    torch.testing.assert_close(features.cpu().double(), truth, atol=2e-5, rtol=0)


def test_batches_of_changing_shapes_need_four_fft_plans_an_octave(monkeypatch):
    from nemo_ext.ops.log_mel import cuda

    plans, rfft, rng = [], torch.fft.rfft, random.Random(0)
    monkeypatch.setattr(torch.fft, "rfft", lambda signals: plans.append(signals.shape) or rfft(signals))
    with torch.device("meta"):
        for _ in range(100):
            rows, frames = rng.randint(16, 32), rng.randint(512, 2048)  # three octaves
            inputs = (
                torch.empty(rows, 160 * frames),
                torch.empty(rows).long(),
                torch.empty(400),
                torch.empty(1, 80, 257),
            )
            cuda.log_mel(*inputs, None, None, LogMelOptions(), torch.float32)
            assert rows * frames <= plans[-1][0] <= 1.25 * rows * frames
    assert len(set(plans)) <= 13


@pytest.fixture
def last_row_only(monkeypatch):
    """Interpret only the programs of the last of `rows` rows; the other rows' memory is never touched, or resident."""
    if torch.cuda.is_available():
        pytest.skip("test_cuda.py runs this size in full")
    from triton.runtime.interpreter import interpreter_builder

    def restrict(module, rows):
        def launch(kernel, programs, outputs, *inputs, **constants):
            share = programs // rows
            with monkeypatch.context() as patch:
                patch.setattr(
                    interpreter_builder,
                    "set_grid_idx",
                    lambda x, y, z: setattr(interpreter_builder, "grid_idx", (x + programs - share, y, z)),
                )
                patch.setattr("triton.runtime.interpreter.GridExecutor._restore_args_dev", lambda *_: None)
                kernel[(share,)](*outputs, *inputs, **constants)

        monkeypatch.setattr(module, "launch", launch)

    return restrict


def with_last_row(rows, row):
    tensor = torch.empty((rows, *row.shape), dtype=row.dtype)
    tensor[-1] = row
    return tensor


def test_masks_and_normalizer_index_past_two_to_the_31(last_row_only):
    from nemo_ext.ops.masks import cuda as masks
    from nemo_ext.ops.normalize import cuda as normalize

    row = noise(4, 1024).half()
    rows = 2**31 // row.numel() + 2
    features, lengths = with_last_row(rows, row), torch.full((rows,), 1024)
    last_row_only(masks, rows)
    last_row_only(normalize, rows)

    boxes = Masks(with_last_row(rows, torch.tensor([[0, 4, 3, 9]], dtype=torch.int32)), 1, 0)
    assert torch.equal(
        masks.apply_masks(features, lengths, boxes, 0.0, False)[-1], row.index_fill(1, torch.arange(3, 9), 0)
    )
    expected = (row.double() - row.double().mean()) / row.double().std()
    result, _ = normalize.normalize(features, lengths, ALL_FEATURES, None, 0.0)
    torch.testing.assert_close(result[-1].double(), expected, atol=4e-3, rtol=0)


def test_the_front_end_indexes_past_two_to_the_31(last_row_only):
    from nemo_ext.ops.log_mel import cuda

    # With a hop of n_fft and a filter for each bin, audio, frames, spectrum and features all pass 2³¹ together.
    row, window, filters = noise(64 * 32), torch.ones(64), triangular_filters(33, 64, 16000)
    options, rows = LogMelOptions(n_fft=64, hop=64, pad=32, dither=1e-9), 2**31 // (33 * 32) + 2
    last_row_only(cuda, rows)
    try:
        framed, audio = torch.empty(rows, 32, 64), with_last_row(rows, row)
        frames = cuda.frame_audio(framed, audio, torch.full((rows,), len(row)), window, options, None)
        spectrum, features = with_last_row(rows, torch.fft.rfft(framed[-1])), torch.empty(rows, 33, 33)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        pytest.skip("this system will not reserve 17 GB of address space")
    cuda.project_to_mels(features, spectrum, frames, filters, None, options)
    torch.testing.assert_close(
        features[-1, :, :32].double(), float64_log_mel(row, window, filters, 64, 64), atol=2e-3, rtol=0
    )
