"""The distributions of the options that stock lacks. Bounds are five standard errors or more."""

import pytest
import torch
from scipy.stats import chisquare

from nemo_ext import FastSpecAugment
from tests.support.signals import noise, valid_cells

ROWS = 20_000
BALANCED = {"sampling": "balanced", "max_masked_share": 1.0}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def masked_cells(bins, frames, lengths=None, rows=ROWS, strength=1.0, **options):
    module = FastSpecAugment(**options, rng=0)
    module.sampler.strength = strength
    lengths = torch.tensor(lengths or [frames]).repeat(rows // len(lengths or [0]))
    return module(input_spec=torch.ones(rows, bins, frames), length=lengths) == 0


def assert_uniform(values, count):
    assert values.min() == 0 and values.max() == count - 1
    assert chisquare(values.bincount()).pvalue > 1e-4


@pytest.mark.parametrize("time_width", [6, 0.3])
def test_balanced_time_masks_have_every_width_and_favour_no_frame(time_width):
    masked = masked_cells(1, 32, [20], **BALANCED, time_masks=1, time_width=time_width)[:, 0]
    assert_uniform(masked.sum(1), 7)
    torch.testing.assert_close(masked[:, :20].float().mean(0), torch.full((20,), 3 / 20), atol=0.013, rtol=0)
    assert not masked[:, 20:].any()


def test_balanced_frequency_masks_have_every_width_and_favour_no_bin():
    masked = masked_cells(16, 1, **BALANCED, freq_masks=1, freq_width=8)[:, :, 0]
    assert_uniform(masked.sum(1), 9)
    torch.testing.assert_close(masked.float().mean(0), torch.full((16,), 4 / 16), atol=0.016, rtol=0)


def test_balanced_widths_are_limited_by_the_rows_own_length():
    assert_uniform(masked_cells(1, 64, [5], **BALANCED, time_masks=1, time_width=25).sum((1, 2)), 6)


def test_balanced_masks_reach_short_rows():
    share = masked_cells(1, 20, **BALANCED, time_masks=10, time_width=0.05).float().mean()
    assert share == pytest.approx(1 - (1 - 0.5 / 20) ** 10, abs=0.005)


def test_balanced_cutout_falls_evenly_inside_the_row():
    masked = masked_cells(8, 100, [10], **BALANCED, rect_masks=1, rect_time=120, rect_freq=4).float().mean(0)
    torch.testing.assert_close(masked[:, :10], torch.full((8, 10), (2 / 8) * (5 / 10)), atol=0.012, rtol=0)


@pytest.mark.parametrize(("cap", "expected"), [(None, 0.8), (0.3, 0.3)])
def test_the_masked_share_comes_close_to_the_cap_and_never_passes_it(cap, expected):
    options = {"time_masks": 2, "time_width": 25, "freq_masks": 2, "freq_width": 27, "rect_masks": 2}
    masked = masked_cells(20, 40, [10, 40], 4000, sampling="balanced", max_masked_share=cap, **options)
    shares = masked.sum((1, 2)) / (20 * torch.tensor([10, 40]).repeat(2000))
    assert 0.85 * expected < shares.max() <= expected


@pytest.mark.parametrize("mode", [{}, {"legacy_mode": True}, BALANCED], ids=["default", "legacy", "balanced"])
def test_the_mask_count_is_proportional_to_the_true_length_up_to_time_masks(mode):
    # One frame wide or none, each half the time, and too few to overlap much.
    options = {"time_masks": 8, "time_width": 1 if mode else 2, "time_mask_rate": 0.01, **mode}
    counts = 2 * masked_cells(1, 1600, [50, 250, 600, 1600], 8000, **options).sum((1, 2)).view(-1, 4).float().mean(0)
    torch.testing.assert_close(counts, torch.tensor([0.5, 2.5, 6, 8]), atol=0.1, rtol=0.045)


def test_probability_picks_whole_utterances():
    masked = masked_cells(12, 12, probability=0.3, time_masks=20, time_width=4, freq_masks=20, freq_width=2)
    assert masked.flatten(1).any(1).float().mean() == pytest.approx(0.3, abs=0.017)
    assert torch.equal(masked.all(1).any(1), masked.all(2).any(1))


@pytest.mark.parametrize("strength", [0.0, 0.25, 0.7])
def test_strength_scales_the_mean_width(strength):
    for options in ({"time_masks": 1, "time_width": 8}, {"freq_masks": 1, "freq_width": 8}):
        width = masked_cells(16, 16, strength=strength, **BALANCED, **options).sum((1, 2)).float().mean() / 16
        assert width == pytest.approx(4 * strength, rel=0.035)


def test_mean_fill_is_the_mean_of_the_rows_valid_cells(target):
    features, lengths = noise(2, 16, 50) + torch.tensor([3.0, -7.0]).view(2, 1, 1), torch.tensor([50, 20])
    features[1, :, 20:] = 1e6
    module = FastSpecAugment(freq_masks=6, time_masks=3, mask_value="mean", backend=target.backend)
    result = module(input_spec=features.to(target.device), length=lengths.to(target.device)).cpu()
    for row, length in enumerate(lengths):
        fills = result[row][result[row] != features[row]].unique()
        assert fills.tolist() == pytest.approx([features[row, :, :length].double().mean().item()], abs=1e-5)


def warped_ramps(length, **options):
    """Each frame holds its own index, so the result tells where every frame was taken from."""
    ramps = torch.arange(48.0).expand(ROWS, 1, 48).masked_fill(~valid_cells(torch.tensor([length]), 48), torch.nan)
    return FastSpecAugment(**options)(input_spec=ramps, length=torch.full((ROWS,), length))[:, 0]


def test_time_warp_moves_one_point_by_a_uniform_distance_inside_the_row():
    sources = warped_ramps(30, time_warp=5)
    assert sources[:, 30:].isnan().all()
    sources = sources[:, :30]
    assert (sources[:, 0] == 0).all() and (sources[:, -1] == 29).all() and (sources.diff() > 0).all()
    assert ((sources.diff(n=2).abs() > 1e-4).sum(1) <= 1).all()
    moves = torch.arange(30) - sources
    targets = moves.abs().argmax(1, keepdim=True)
    shifts = moves.gather(1, targets).round().long()
    assert_uniform(shifts.flatten() + 5, 11)
    assert_uniform((targets - shifts)[shifts != 0] - 6, 18)


@pytest.mark.parametrize(("length", "reach"), [(0, 0), (1, 0), (4, 0), (5, 1), (9, 3)])
def test_time_warp_shrinks_to_fit_a_short_row(length, reach):
    moves = warped_ramps(length, time_warp=80) - torch.arange(48)
    assert moves[:, :length].isfinite().all()
    assert moves.nan_to_num().abs().max() == pytest.approx(reach, abs=1e-4)


def test_probability_covers_time_warp_too():
    moved = (warped_ramps(48, time_warp=5, probability=0.5) != torch.arange(48)).any(1)
    assert moved.float().mean() == pytest.approx(0.5 * 10 / 11, abs=0.018)


def test_every_backend_applies_the_same_extras(target):
    options = {
        "sampling": "balanced",
        "time_masks": 4,
        "freq_masks": 2,
        "rect_masks": 2,
        "time_mask_rate": 0.05,
        "time_warp": 4,
    }
    features, lengths, results = noise(3, 20, 70).to(target.device), torch.tensor([70, 33, 0], device=target.device), []
    for backend in (target.backend, "torch"):
        torch.manual_seed(0)
        results.append(FastSpecAugment(**options, backend=backend)(input_spec=features, length=lengths))
    torch.testing.assert_close(*results)
    assert torch.equal(results[0] == 0, results[1] == 0) and (results[0] == 0).any()
    assert torch.equal(features.cpu(), noise(3, 20, 70))
