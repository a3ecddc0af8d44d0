#!/usr/bin/env python3
"""Compare with stock NeMo on your own recordings, under every setting found in NeMo's example recipes.

The last three columns are worst differences as a share of the bound (docs/parity.md). Exits with status 1 if any
cell is further from stock than its bound.
"""

import argparse
import functools
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nemo_ext.errors import InputError
from nemo_ext.formats.manifest import read_manifest
from nemo_ext.plumbing.quiet_nemo import import_nemo_quietly


def front_end(recipe: dict[str, Any], args: argparse.Namespace, folder: str) -> Callable[..., Any]:
    from tests.support.parity import exported, featurize, fused
    from tests.support.targets import Target

    if args.backend == "onnx":
        return exported(fused(recipe=recipe), Path(folder, "front_end.onnx"))
    return functools.partial(featurize, fused(Target(args.backend, args.device), recipe))


def float64_features(recipe: dict[str, Any], audio: Any, lengths: Any, padded_like: Any) -> Any:
    from tests.support.parity import stock
    from tests.support.signals import float64_log_mel

    settings, truth = stock(recipe).featurizer, padded_like.clone()
    clamps, guard = settings.log_zero_guard_type == "clamp", settings.log_zero_guard_value
    for row, length in enumerate(lengths):
        sizes = (settings.window, settings.fb, settings.n_fft, settings.hop_length)
        values = float64_log_mel(
            audio[row, :length], *sizes, settings.preemph or 0, settings.mag_power, 0 if clamps else guard
        )
        values = values.clamp(min=math.log(guard))
        if settings.normalize == "per_feature":
            values = (values - values.mean(1, keepdim=True)) / (values.std(1, keepdim=True) + 1e-5)
        truth[row, :, : values.shape[1]] = values
    return truth


def compare(args: argparse.Namespace, folder: str) -> bool:
    utterances = sorted(read_manifest(args.manifest), key=lambda utterance: utterance.duration)
    import_nemo_quietly()
    import numpy as np
    import torch

    from nemo_ext.measuring.report import hardware, table
    from nemo_ext.tools.audio import load_audio
    from tests.support.parity import assert_same_masks, featurize, stock, stock_with_bounds
    from tests.support.recipes import PREPROCESSORS, SPEC_AUGMENTS
    from tests.support.signals import padded
    from tests.support.targets import Target

    @functools.cache
    def batches(rate: int) -> list[Any]:
        rows = [load_audio(utterance, rate) for utterance in utterances]
        return [padded(rows[start : start + 8]) for start in range(0, len(rows), 8)]

    lines, cells_over = [], 0
    for name, recipe in PREPROCESSORS.items():
        ours, columns = front_end(recipe, args, folder), []
        for batch in batches(recipe["sample_rate"]):
            (features, frames), (expected, expected_frames, bounds) = ours(*batch), stock_with_bounds(recipe, *batch)
            is_valid = bounds > 0
            assert frames.equal(expected_frames) and features[~is_valid].equal(expected[~is_valid])
            columns.append(
                torch.stack([features, expected, float64_features(recipe, *batch, expected), bounds])[:, is_valid]
            )
        features, expected, truth, bounds = torch.cat(columns, dim=1)
        errors = (features - expected).abs().nan_to_num(torch.inf)
        worst = [(errors / bounds).max(), *(((side - truth).abs() / bounds).max() for side in (expected, features))]
        over = int((errors > bounds).sum())
        cells_over += over
        lines.append(
            (
                name,
                f"{over} of {len(errors):,}",
                f"{np.quantile(errors, 0.999):.1e}",
                *(f"{share:.2f}" for share in worst),
            )
        )
    print(f"{hardware(args.device)}\n{len(utterances)} utterances, backend {args.backend}\n")
    print(
        table(
            ("Preprocessor", "Cells over the bound", "p99.9", "Ours - stock", "Stock - float64", "Ours - float64"),
            lines,
        )
    )

    if args.backend != "onnx":
        for seed, batch in enumerate(batches(16000)):
            features, frames = featurize(stock(pad_to=128), *batch)  # stock's cutout needs 120 frames
            for recipe in SPEC_AUGMENTS.values():
                for is_default in (True, False):
                    options = recipe | {"use_vectorized_spec_augment": is_default}
                    assert_same_masks(Target(args.backend, args.device), options, features, frames, seed=seed)
        print(f"\nAll {len(SPEC_AUGMENTS)} SpecAugment settings mask stock's cells, in both modes.")
    return cells_over == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path, help="its audio is held in memory, so keep it to an hour or so")
    parser.add_argument("--backend", default="auto", choices=("auto", "numba", "triton", "torch", "onnx"))
    parser.add_argument("--device", default="cpu")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(0 if compare(parser.parse_args(), scratch) else 1)
    except InputError as error:
        parser.error(str(error))
