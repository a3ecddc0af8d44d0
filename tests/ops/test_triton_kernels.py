"""What can be shown of the Triton kernels without a GPU."""

import json
import re

import pytest
import torch

from nemo_ext.bench.contenders import triangular_filters
from nemo_ext.ops.log_mel.options import LogMelOptions
from nemo_ext.ops.masks.boxes import Masks
from nemo_ext.ops.normalize.options import ALL_FEATURES
from tests.support.processes import ROOT, python
from tests.support.signals import float64_log_mel, noise

pytest.importorskip("triton")

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}


@pytest.fixture(scope="module")
def ahead_of_time():
    return json.loads(python("-m", "tests.ops.triton_build", env={"TRITON_INTERPRET": None}).stdout)


def test_every_kernel_builds_for_a100_and_h100_without_spills_or_tf32(ahead_of_time):
    sources = "".join(path.read_text() for path in ROOT.glob("nemo_ext/ops/*/cuda.py"))
    expected = {(name, chip) for name in re.findall(r"@kernel\ndef (\w+)", sources) for chip in SHARED_BYTES}
    assert {(build["kernel"], build["chip"]) for build in ahead_of_time["builds"]} == expected
    for build in ahead_of_time["builds"]:
        assert build["shared_bytes"] <= SHARED_BYTES[build["chip"]], build
        assert build["spilled_bytes"] == 0, build
        assert not build["uses_tf32"], build


def test_no_batch_size_or_length_causes_a_recompile(ahead_of_time):
    assert ahead_of_time["specializations"] == 1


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
        framed, frames = cuda.frame_audio(
            with_last_row(rows, row), torch.full((rows,), len(row)), window, options, None
        )
        spectrum, features = with_last_row(rows, torch.fft.rfft(framed[-1])), torch.empty(rows, 33, 33)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        pytest.skip("this system will not reserve 17 GB of address space")
    cuda.project_to_mels(features, spectrum, frames, filters, None, options)
    torch.testing.assert_close(
        features[-1, :, :32].double(), float64_log_mel(row, window, filters, 64, 64), atol=2e-3, rtol=0
    )
