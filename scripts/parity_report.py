#!/usr/bin/env python3
"""Compare with stock NeMo on your own recordings, under every setting found in NeMo's example recipes.

RMS error is against float64, and the other columns are against stock. Exits with status 1 if any cell is further from
stock than the manual's bound, or if on upsampled recordings our RMS error is more than 10% above stock's.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nemo_ext.errors import InputError
from nemo_ext.files import check_output
from nemo_ext.quiet_nemo import import_nemo_quietly
from nemo_ext.training.manifests.manifest import read_manifest

RMS_MARGIN = 1.1
COLUMNS = {
    "Preprocessor": "{setting}",
    "Audio": "{audio}",
    "Cells over the bound": "{cells_over_bound:,}/{cells:,}",
    "Worst error, of its bound": "{worst_share_of_bound:.2f}",
    "99.9th percentile of the error": "{p999_against_stock:.1e}",
    "RMS error, of stock's": "{rms_share:.2f}",
}


def front_end(recipe: dict[str, Any], args: argparse.Namespace, folder: str) -> Callable[..., Any]:
    from tests.support.parity import exported, featurize, fused
    from tests.support.targets import Target

    if args.backend == "onnx":
        return exported(fused(recipe=recipe), Path(folder, "front_end.onnx"))
    return functools.partial(featurize, fused(Target(args.backend, args.device), recipe))


@dataclasses.dataclass(frozen=True)
class Agreement:
    """One preprocessor setting on the recordings that were upsampled for it, or on the others."""

    setting: str
    is_upsampled: bool
    cells: int
    cells_over_bound: int
    worst_share_of_bound: float
    p999_against_stock: float
    our_rms_error: float
    stock_rms_error: float

    @property
    def holds(self) -> bool:
        if self.is_upsampled:
            return self.our_rms_error <= RMS_MARGIN * self.stock_rms_error
        return self.cells_over_bound == 0


def agreement(
    name: str, recipe: dict[str, Any], ours: Callable[..., Any], batches: list[Any], is_upsampled: bool
) -> Agreement:
    import numpy as np
    import torch

    from tests.support.parity import float64_features, rms, stock_with_bounds

    columns = []
    for batch in batches:
        (features, frames), (expected, expected_frames, bounds) = ours(*batch), stock_with_bounds(recipe, *batch)
        is_valid = bounds > 0
        assert frames.equal(expected_frames) and features[~is_valid].equal(expected[~is_valid])
        truth = float64_features(recipe, *batch, expected)
        differences = [features - expected, (features - truth).float(), (expected - truth).float()]
        columns.append(torch.stack([*differences, bounds])[:, is_valid])
    errors, our_errors, stock_errors, bounds = torch.cat(columns, dim=1).abs().nan_to_num(torch.inf)
    return Agreement(
        setting=name,
        is_upsampled=is_upsampled,
        cells=len(errors),
        cells_over_bound=int((errors > bounds).sum()),
        worst_share_of_bound=float((errors / bounds).max()),
        p999_against_stock=float(np.quantile(errors, 0.999)),
        our_rms_error=rms(our_errors),
        stock_rms_error=rms(stock_errors),
    )


def table_rows(agreements: list[Agreement]) -> list[dict[str, Any]]:
    """Settings whose figures are all equal share a row."""
    groups = collections.defaultdict(list)
    for each in agreements:
        groups[dataclasses.replace(each, setting="")].append(each.setting)
    return [
        dataclasses.asdict(each)
        | {
            "setting": ", ".join(settings),
            "audio": "upsampled" if each.is_upsampled else "full-band",
            "rms_share": each.our_rms_error / each.stock_rms_error if each.stock_rms_error else None,
        }
        for each, settings in groups.items()
    ]


def check_masks(batches: list[Any], args: argparse.Namespace) -> str:
    from tests.support.parity import assert_same_masks, featurize, stock
    from tests.support.recipes import SPEC_AUGMENTS
    from tests.support.targets import Target

    front_end = stock(pad_to=128)  # stock's cutout needs 120 frames
    for seed, batch in enumerate(batches):
        features, frames = featurize(front_end, *batch)
        for recipe, is_default in itertools.product(SPEC_AUGMENTS.values(), (True, False)):
            options = recipe | {"use_vectorized_spec_augment": is_default}
            assert_same_masks(Target(args.backend, args.device), options, features, frames, seed=seed)
    return f"All {len(SPEC_AUGMENTS)} SpecAugment settings mask stock's cells, in both modes."


def compare(args: argparse.Namespace, folder: str) -> bool:
    if args.json:
        check_output(args.json, keeping=[args.manifest])
    utterances = sorted(read_manifest(args.manifest), key=lambda utterance: utterance.duration)
    from nemo_ext.cli.measuring.device import chosen_device

    chosen_device(args.device)  # raises for one that is not here
    import_nemo_quietly()
    import librosa

    from nemo_ext.cli.audio import load_audio
    from nemo_ext.cli.measuring.report import Report
    from tests.support.recipes import PREPROCESSORS
    from tests.support.signals import padded

    @functools.cache
    def batches(rate: int) -> dict[bool, list[Any]]:
        """Of the recordings that had to be upsampled to `rate`, and of the others."""
        groups = collections.defaultdict(list)
        for utterance in utterances:
            audio = load_audio(utterance, rate)
            groups[librosa.get_samplerate(utterance.audio) < rate].append(audio)
        return {
            kind: [padded(rows[start : start + 8]) for start in range(0, len(rows), 8)] for kind, rows in groups.items()
        }

    agreements = [
        agreement(name, recipe, front_end(recipe, args, folder), group, is_upsampled)
        for name, recipe in PREPROCESSORS.items()
        for is_upsampled, group in batches(recipe["sample_rate"]).items()
    ]
    report = Report(args.json, args.device)
    report.say(f"{len(utterances)} utterances, backend {args.backend}.")
    report.table("agreements", COLUMNS, table_rows(agreements))
    if args.backend != "onnx":
        report.say(check_masks([batch for group in batches(16000).values() for batch in group], args))
    if broken := [each.setting for each in agreements if not each.holds]:
        print(f"\nOutside the bounds: {', '.join(broken)}.")
    return not broken


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifest", type=Path, help="its audio is held in memory, so keep it to an hour or so")
    parser.add_argument("--backend", default="auto", choices=("auto", "numba", "triton", "torch", "onnx"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(0 if compare(parser.parse_args(), scratch) else 1)
    except InputError as error:
        parser.error(str(error))
