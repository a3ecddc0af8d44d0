"""Every way of drawing masks: the kernels give the reference's boxes, in few launches."""

import itertools
import random

import numpy as np
import pytest
import torch

from nemo_ext.ops.masks import apply_masks, row_means, warp
from nemo_ext.ops.masks.reference import uniforms
from nemo_ext.ops.masks.sampler import MaskSampler
from nemo_ext.ops.masks.settings import MaskSettings
from tests.support.signals import noise

SPANS = {"time_masks": 10, "time_width": 0.05, "freq_masks": 2, "freq_width": 27}
BALANCED = {"sampling": "balanced"}
EXTRAS = [{"time_mask_rate": 0.04}, {"probability": 0.6}, {"time_warp": 40}, {"rect_masks": 3}]


def combinations(extras):
    for picks in itertools.product(*([{}, extra] for extra in extras)):
        yield {name: value for pick in picks for name, value in pick.items()}


@pytest.mark.parametrize("strength", [1.0, 0.3])
@pytest.mark.parametrize(
    "options",
    [
        SPANS | {"time_masks": 35, "time_warp": 40},
        SPANS | {"time_mask_rate": 0.013, "rect_masks": 2, "legacy_mode": True},
        SPANS | BALANCED,
        SPANS | BALANCED | {"time_masks": 40, "time_mask_rate": 0.04, "probability": 0.6, "time_warp": 40},
        SPANS | BALANCED | {"time_width": 0.29, "time_masks": 1, "max_masked_share": 1, "rect_masks": 35},
        SPANS | BALANCED | {"time_width": 300, "freq_width": 99, "max_masked_share": 0.1, "rect_masks": 2},
        BALANCED | {"time_width": 0.0, "time_masks": 1, "max_masked_share": 0},
        BALANCED | {"time_warp": 3},
        {"rect_masks": 2, "probability": 0.5},
    ],
)
def test_a_seed_gives_the_references_boxes_and_warps(target, options, strength):
    if target.backend == "torch":
        pytest.skip("the reference is not checked against itself")
    lengths, results = torch.tensor([1000, 100, 7, 4, 0, -3, 5000], device=target.device), []
    for backend in (target.backend, "torch"):
        torch.manual_seed(0)
        masks, warps = MaskSampler(MaskSettings(**options), random.Random(0), strength).draw(lengths, 80, 1000, backend)
        results.append((masks.boxes, warps))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_on_a_cpu_one_draw_gives_the_numbers_of_several(dtype):
    counts = (3, 0, 700, 1)
    torch.manual_seed(0)
    expected = [torch.rand(5, count, dtype=dtype) for count in counts]
    torch.manual_seed(0)
    assert all(map(torch.equal, uniforms(5, counts, dtype, torch.device("cpu")), expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_warp_and_mean_match_float64_and_never_read_the_padding(target, dtype):
    features, lengths = (2 + noise(3, 20, 300).sigmoid()).to(dtype), torch.tensor([300, 150, 0])
    features[1:, :, 150:] = torch.nan
    moves = torch.tensor([[100, 140.5], [90, 70], [1, 1]])
    inputs = [tensor.to(target.device) for tensor in (features, lengths, moves)]
    warped, means = warp(*inputs, target.backend).cpu(), row_means(*inputs[:2], target.backend).cpu()

    expected = features.double().numpy()
    for row, length in enumerate(lengths[:2].tolist()):
        assert means[row].item() == pytest.approx(expected[row, :, :length].mean(), abs=1e-5)
        (anchor, moved), frames = moves[row].tolist(), range(length)
        sources = np.interp(frames, [0, moved, length - 1], [0, anchor, length - 1])
        expected[row, :, :length] = [np.interp(sources, frames, line[:length]) for line in expected[row]]
    rounding = 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(warped.double(), torch.from_numpy(expected), atol=1e-4, rtol=rounding, equal_nan=True)
    assert means[2] == 0


@pytest.mark.parametrize("mode", [{}, {"legacy_mode": True}, BALANCED], ids=["default", "legacy", "balanced"])
def test_no_mode_takes_more_than_ten_launches(monkeypatch, mode):
    pytest.importorskip("triton")
    from nemo_ext.cli.measuring.tally import count_on_meta

    features = torch.empty(4, 80, 1600, dtype=torch.bfloat16, device="meta")
    lengths = torch.empty(4, dtype=torch.int64, device="meta")
    monkeypatch.setattr(lengths, "tolist", lambda: lengths.clone().numel() * [1600], raising=False)  # one copy

    def augment(sampler):
        masks, warps = sampler.draw(lengths, 80, 1600, "triton")
        fill = row_means(features, lengths, "triton")
        source = features if warps is None else warp(features, lengths, warps, "triton")
        apply_masks(source, lengths, masks, fill=fill, inplace=warps is not None, backend="triton")

    for extras, strength in itertools.product(combinations(EXTRAS), (1.0, 0.5)):
        sampler = MaskSampler(MaskSettings(**SPANS, **mode, **extras), strength=strength)
        counts = count_on_meta(lambda: augment(sampler))  # noqa: B023
        assert 3 <= counts.launches <= 10 and counts.host_syncs == 0, (extras, strength, counts)
