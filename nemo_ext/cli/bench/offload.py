"""Measure the device memory that EasyMagpieTTS offloading saves, and the time it adds to a validation pass."""

import argparse
import functools
from pathlib import Path
from typing import Any

from nemo_ext.cli._shared import positive
from nemo_ext.errors import InputError
from nemo_ext.files import check_output

_SETUPS = ("codec", "parakeet", "whisper")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--setups",
        nargs="+",
        choices=_SETUPS,
        default=_SETUPS,
        help="the codec alone, or with an ASR model and TitaNet (default: all three)",
    )
    parser.add_argument("--rounds", type=positive, default=7, help="timed rounds on a GPU (default: 7)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every model's size (default: 1)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")


def run(args: argparse.Namespace) -> None:
    if not 0 < args.scale <= 100:
        raise InputError(f"--scale is {args.scale}; give a number above 0 and at most 100.")
    if args.json:
        check_output(args.json)

    import torch

    from nemo_ext.bench import offload, report

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("meta")
    print(f"{report.hardware(device)}\n")
    try:
        stand_ins = [offload.measure(setup, device, rounds=args.rounds, scale=args.scale) for setup in args.setups]
        print(offload.describe(stand_ins), flush=True)
        passes = _real_validation(args) if device.type == "cuda" else None
    except torch.cuda.OutOfMemoryError as error:
        raise InputError(f"{error}\nChoose smaller --setups or a lower --scale.") from error
    if args.json:
        report.write_json(args.json, {"stand_ins": stand_ins, "validation_pass": passes}, device)


def _real_validation(args: argparse.Namespace) -> Any:
    try:
        from lightning.pytorch import Trainer

        from nemo_ext.bench import offload_validation
    except ImportError as error:
        print(f"\nSkipped the real validation pass, which needs NeMo's TTS collection: {error}")
        return None
    on_first_gpu = functools.partial(Trainer, accelerator="cuda", devices=1)
    passes = offload_validation.measure(on_first_gpu, rounds=args.rounds, scale=args.scale)
    print(f"\n{offload_validation.describe(passes)}")
    return passes
