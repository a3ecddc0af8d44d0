"""The launches, bytes and syncs of the front end, the normalizer and SpecAugment on a GPU."""

from collections.abc import Iterator

import torch

from nemo_ext.bench.contenders import ASR_RECIPE, contenders, noise_batch
from nemo_ext.measuring.counts import Counts, count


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
