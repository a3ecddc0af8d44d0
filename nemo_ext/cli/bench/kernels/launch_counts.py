"""The launches, bytes and syncs of the front end, the normalizer and SpecAugment on a GPU."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, contenders, noise_batch
from nemo_ext.cli.measuring.counts import Counts, count


def count_steps() -> Iterator[tuple[str, Counts, Counts]]:
    """The name, the baseline's counts and the Triton backend's, for a training step on 32 × 16 s."""
    meta = torch.device("meta")
    matchup, audio = contenders(meta, "triton"), noise_batch(meta)
    front_end = matchup.front_end(ASR_RECIPE, True)
    features = front_end.ours(*audio)
    for name, pair, batch in (
        ("Front end", front_end, audio),
        ("Normalizer", matchup.normalizer(), features),
        ("SpecAugment", matchup.spec_augment(stock_legacy=False, our_legacy=False), features),
    ):
        yield name, count(lambda: pair.baseline(*batch)), count(lambda: pair.ours(*batch))  # noqa: B023


def count_mask_modes() -> Iterator[tuple[str, Counts, Counts]]:
    """The same for the options of SpecAugment that stock lacks; the baseline draws its default masks."""
    meta = torch.device("meta")
    features, lengths = torch.empty(32, 80, 1601, device=meta), torch.empty(32, dtype=torch.int64, device=meta)
    modes: dict[str, dict[str, Any]] = {
        "balanced sampling": {"sampling": "balanced"},
        "rate, probability and warp": {"time_mask_rate": 0.04, "probability": 0.8, "time_warp": 40},
    }
    for name, options in modes.items():
        pair = contenders(meta, "triton").spec_augment(stock_legacy=False, our_legacy=False, **options)
        theirs, ours = (count(functools.partial(step, features, lengths)) for step in (pair.baseline, pair.ours))
        yield f"SpecAugment, ours with {name}", theirs, ours
