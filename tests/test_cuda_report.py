import argparse
import os
import runpy
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from nemo_ext import cli
from nemo_ext.cli.main import add_commands
from tests.support.processes import ROOT, python

SCRIPT = ROOT / "scripts/cuda_report.py"
A_ROW_THEN_NOTHING = ["python", "-c", "import os, time; print('| row |', os.getpid()); time.sleep(600)"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.mark.parametrize(
    ("command", "seconds", "outcome"),
    [
        (["python", "-c", "pass"], 60, "passed"),
        (["python", "-c", "raise SystemExit(3)"], 60, "FAILED with status 3"),
        (["python", "-c", "pass"], 0, "FAILED: no time"),
        (["no-such-sanitizer"], 60, "not run"),
    ],
)
def test_only_a_step_that_ran_and_succeeded_is_reported_as_passed(script, command, seconds, outcome):
    assert script.run(command, seconds)[0].startswith(outcome)


def test_a_row_is_handed_over_while_its_step_runs_and_an_interrupt_ends_the_step(script):
    def interrupt(output):
        if output.endswith("\n"):
            raise SystemExit(output)

    with pytest.raises(SystemExit, match="row") as stopped:
        script.run(A_ROW_THEN_NOTHING, 200, interrupt)
    with pytest.raises(ProcessLookupError):
        os.kill(int(stopped.value.code.split()[-1]), 0)


@pytest.mark.slow
def test_a_step_that_hangs_keeps_its_rows_and_leaves_the_next_its_share(script, tmp_path):
    steps = [script.Step("first", 1, A_ROW_THEN_NOTHING, []), script.Step("second", 9, ["python", "-c", "pass"], [])]
    assert not script.run_steps(steps, "# Report", tmp_path / "report.md", time.monotonic() + 20)
    first, second = (tmp_path / "report.md").read_text().split("## ")[1:]
    assert "stopped after 2 s" in first and "\n| row |" in first
    assert second.endswith(": passed\n")


def test_the_whole_job_comes_first(script):
    assert [step.name for step in script.steps(has_nemo=True)[:3]] == ["job", "encoder", "transducer"]


@pytest.mark.parametrize("name", ["job", "encoder", "transducer", "kernels", "emtts", "offload", "prefetch"])
def test_each_benchmark_is_run_with_options_that_it_has(script, name):
    add_commands(parser := argparse.ArgumentParser(), cli)
    commands = [command for step in script.steps(has_nemo=True) for command in (step.command, step.rehearsal)]
    runs = [command[3:] for command in commands if command[:5] == [*script.BENCH, name] and "--help" not in command]
    assert runs and all(parser.parse_args(words) for words in runs)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_rehearsal_that_is_cut_short_keeps_its_partial_results(tmp_path, ending):
    report = tmp_path / "report.md"
    command = [sys.executable, SCRIPT, "--rehearse", "-o", report, "--only", "offload", "prefetch", "slow-tests"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as rehearsal:
        assert rehearsal.stdout.readline() == "offload: passed\n"
        rehearsal.send_signal(ending)
        assert rehearsal.stderr.read() == "" and rehearsal.wait() == 128 + ending
    _, first, *_, last = report.read_text().split("## ")
    assert ": passed" in first and "usage: nemo-ext bench offload" in first
    assert ": passed" not in last
    assert list(tmp_path.iterdir()) == [report]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_a_gpu_no_report_is_written(tmp_path):
    done = python(SCRIPT, "-o", tmp_path / "report.md", check=False)
    assert done.returncode == 2 and "no CUDA device" in done.stderr
    assert not list(tmp_path.iterdir())
