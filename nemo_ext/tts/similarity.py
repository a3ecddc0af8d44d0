"""Leaving rows with no context out of `val/ssim`. Stock compares their speech with decoded padding."""

import json
import statistics
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from nemo_ext.files import atomic_output

SCORE, SCORED_ROWS = "val_ssim", "val_ssim_rows"


def keep_scores_with_context(output: dict[str, Any], reports: list[Path], has_context: list[bool]) -> None:
    """Drop the scores of rows without a context from a validation step's `output` and stock's per-row `reports`."""
    if SCORE not in output or all(has_context):
        return
    scores = []
    for path, is_scored in zip(reports, has_context, strict=True):
        if not path.exists():  # The recognizer failed on this row.
            continue
        report = json.loads(path.read_text())
        if is_scored:
            scores.append(report["ssim"])
        else:
            with atomic_output(path) as partial:
                partial.write_text(json.dumps(report | {"ssim": None}, indent=2))
    before = output.pop(SCORE)
    if scores:
        output |= {SCORE: before.new_tensor(statistics.fmean(scores)), SCORED_ROWS: len(scores)}


def share_score(model: LightningModule, outputs: list[dict[str, Any]]) -> None:
    """Every rank must log the score. One that has none logs the others' mean, which leaves the result unchanged."""
    own = [float(output[SCORE]) for output in outputs if SCORE in output]
    # Float64, as stock's scores are: every rank must log the same dtype.
    local = torch.tensor([statistics.fmean(own or [0.0]), float(bool(own))], dtype=torch.float64, device=model.device)
    total, ranks = model.trainer.strategy.reduce(local, reduce_op="sum")
    if ranks and outputs and not own:
        outputs[0][SCORE] = total / ranks
