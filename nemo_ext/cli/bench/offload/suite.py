"""The parts of `nemo-ext bench offload`, measured and printed in turn."""

import functools
from pathlib import Path
from typing import Any

from nemo_ext.errors import InputError
from nemo_ext.files import check_output


def run_suite(setups: list[str], rounds: int, scale: float, json: Path | None) -> None:
    if not 0 < scale <= 100:
        raise InputError(f"--scale is {scale}; give a number above 0 and at most 100.")
    if json:
        check_output(json)

    import torch

    from nemo_ext.cli.bench.offload import measure as offload
    from nemo_ext.cli.measuring import report

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("meta")
    print(f"{report.hardware(device)}\n")
    try:
        stand_ins = [offload.measure(setup, device, rounds=rounds, scale=scale) for setup in setups]
        print(tables := offload.describe(stand_ins), flush=True)
        passes, more = _real_validation(rounds, scale) if device.type == "cuda" else (None, "")
    except torch.cuda.OutOfMemoryError as error:
        raise InputError(f"{error}\nChoose smaller --setups or a lower --scale.") from error
    if json:
        report.write_json(json, {"stand_ins": stand_ins, "validation_pass": passes}, device, tables=tables + more)


def _real_validation(rounds: int, scale: float) -> tuple[Any, str]:
    try:
        from lightning.pytorch import Trainer

        from nemo_ext.cli.bench.offload import validation as offload_validation
    except ImportError as error:
        print(f"\nSkipped the real validation pass, which needs NeMo's TTS collection: {error}")
        return None, ""
    on_first_gpu = functools.partial(Trainer, accelerator="cuda", devices=1)
    passes = offload_validation.measure(on_first_gpu, rounds=rounds, scale=scale)
    print(tables := f"\n\n{offload_validation.describe(passes)}")
    return passes, tables
