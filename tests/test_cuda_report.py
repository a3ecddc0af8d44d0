import runpy
import sys

import pytest
import torch

from tests.support.processes import ROOT, python

SCRIPT = ROOT / "scripts/cuda_report.py"


@pytest.mark.parametrize(
    ("command", "seconds", "outcome"),
    [
        (["python", "-c", "pass"], 60, "passed"),
        (["python", "-c", "raise SystemExit(3)"], 60, "FAILED with status 3"),
        (["python", "-c", "pass"], 0, "FAILED: no time"),
        (["no-such-sanitizer"], 60, "not run"),
    ],
)
def test_only_a_step_that_ran_and_succeeded_is_reported_as_passed(monkeypatch, command, seconds, outcome):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert runpy.run_path(str(SCRIPT))["run"](command, seconds)[0].startswith(outcome)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_a_gpu_no_report_is_written(tmp_path):
    done = python(SCRIPT, "-o", tmp_path / "report.md", check=False)
    assert done.returncode == 2 and "no CUDA device" in done.stderr
    assert not list(tmp_path.iterdir())
