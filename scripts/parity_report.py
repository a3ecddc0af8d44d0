#!/usr/bin/env python3
"""Compare with stock NeMo on your own recordings, under every setting found in NeMo's example recipes.

Prints the worst error as a share of its bound (docs/front-end.md), and exits with status 1 if any is above 1.
"""

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from nemo_ext.cli._shared import import_nemo_quietly
from nemo_ext.data.manifest import read_manifest
from nemo_ext.errors import InputError


def front_end(recipe: dict[str, Any], args: argparse.Namespace, folder: str) -> Callable[..., Any]:
    from tests.support.parity import exported, featurize, fused
    from tests.support.targets import Target

    if args.backend == "onnx":
        return exported(fused(recipe=recipe), Path(folder, "front_end.onnx"))
    return functools.partial(featurize, fused(Target(args.backend, args.device), recipe))


def compare(args: argparse.Namespace, folder: str) -> bool:
    utterances = sorted(read_manifest(args.manifest), key=lambda utterance: utterance.duration)
    import_nemo_quietly()
    import numpy as np

    from nemo_ext.asr.audio import load_audio
    from nemo_ext.bench.report import hardware, table
    from tests.support.parity import assert_same_masks, featurize, stock, stock_with_bounds
    from tests.support.recipes import PREPROCESSORS, SPEC_AUGMENTS
    from tests.support.signals import padded
    from tests.support.targets import Target

    @functools.cache
    def batches(rate: int) -> list[Any]:
        rows = [load_audio(utterance, rate) for utterance in utterances]
        return [padded(rows[start : start + 8]) for start in range(0, len(rows), 8)]

    lines, worst_of_all = [], 0.0
    for name, recipe in PREPROCESSORS.items():
        ours, shares, errors = front_end(recipe, args, folder), [], []
        for batch in batches(recipe["sample_rate"]):
            (features, frames), (expected, expected_frames, bounds) = ours(*batch), stock_with_bounds(recipe, *batch)
            assert features.shape == expected.shape and frames.tolist() == expected_frames.tolist()
            error = (features - expected).abs()
            shares.append(float((error / bounds).where(error != 0, 0).nan_to_num(np.inf).max()))
            errors.append(error[bounds > 0].numpy())
        cells, worst_of_all = np.concatenate(errors), max(worst_of_all, *shares)
        lines.append((name, f"{max(shares):.2f}", f"{cells.max():.1e}", f"{np.quantile(cells, 0.999):.1e}"))
    print(f"{hardware(args.device)}\n{len(utterances)} utterances, backend {args.backend}\n")
    print(table(("Preprocessor", "Worst error / bound", "Worst error", "p99.9"), lines))

    if args.backend != "onnx":
        for seed, batch in enumerate(batches(16000)):
            features, frames = featurize(stock(pad_to=128), *batch)  # stock's cutout needs 120 frames
            for recipe in SPEC_AUGMENTS.values():
                for is_default in (True, False):
                    options = recipe | {"use_vectorized_spec_augment": is_default}
                    assert_same_masks(Target(args.backend, args.device), options, features, frames, seed=seed)
        print(f"\nAll {len(SPEC_AUGMENTS)} SpecAugment settings mask stock's cells, in both modes.")
    return worst_of_all <= 1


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
