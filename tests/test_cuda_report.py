import argparse
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nemo_ext import cli
from nemo_ext.cli.main import add_commands
from nemo_ext.errors import InputError
from tests.support.processes import ROOT, python

SCRIPT = ROOT / "scripts/cuda_report.py"
A_ROW_THEN_NOTHING = [sys.executable, "-uc", "import os, time; print('| row |', os.getpid()); time.sleep(600)"]
SAYS_ITS_PARENT = [sys.executable, "-c", "import os; print(os.getppid())"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def test_steps_share_a_process_until_one_fails_and_only_success_is_a_pass(script, tmp_path):
    commands = dict.fromkeys("abcde", SAYS_ITS_PARENT) | {"c": [sys.executable, "-c", "exit(3)"], "e": ["no-such-tool"]}
    report = script.Report(tmp_path / "report.md", "# Report", commands)
    script.run_steps(list(commands), report, time.monotonic() + 100)
    outcomes, outputs = zip(*report.results.values(), strict=True)
    assert [outcome == script.PASSED for outcome in outcomes] == [True, True, False, True, False]
    assert outcomes[2].startswith("FAILED") and "3" in outcomes[2] and "no-such-tool" in outcomes[4]
    assert outputs[0] == outputs[1] != outputs[3]


@pytest.mark.slow
def test_a_run_that_is_out_of_time_keeps_its_rows_and_the_next_ones_get_past_the_step_that_hangs(script, tmp_path):
    commands, path = {"first": SAYS_ITS_PARENT, "hangs": A_ROW_THEN_NOTHING, "last": SAYS_ITS_PARENT}, tmp_path / "r.md"
    pages = []
    for _ in range(3):
        report = script.Report(path, "# Report", commands)
        script.run_steps([name for name in commands if not report.is_settled(name)], report, time.monotonic() + 5)
        pages.append(path.read_text().split("## ")[1:])
    assert ": passed" in pages[0][0] and pages[0][0] == pages[2][0]
    assert ": unfinished" in pages[0][1] and "\n| row |" in pages[0][1]
    assert ": FAILED: it took all the time" in pages[1][1] and ": not reached" in pages[1][2]
    assert ": passed" in pages[2][2]


def test_another_machines_report_is_not_carried_on_or_overwritten(script, tmp_path):
    script.Report(tmp_path / "report.md", "An A100", {"step": ["true"]}).record("step", "passed", "")
    with pytest.raises(InputError, match="this machine"):
        script.Report(tmp_path / "report.md", "An H100", {"step": ["true"]})


def test_each_benchmark_is_run_with_options_that_it_has(script):
    add_commands(parser := argparse.ArgumentParser(), cli)
    commands = [command for step in script.steps(has_nemo=True) for command in (step.command, step.rehearsal)]
    runs = [command[1:] for command in commands if command[:2] == script.BENCH and "--help" not in command]
    assert runs and all(parser.parse_args(words) for words in runs)


def test_each_test_step_names_files_that_exist(script):
    commands = [step.command for has_nemo in (True, False) for step in script.steps(has_nemo)]
    paths = [word for command in commands for word in command if word.startswith("tests")]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_rehearsal_that_is_cut_short_keeps_its_results_and_leaves_no_process(tmp_path, ending):
    report = tmp_path / "report.md"
    command = [sys.executable, SCRIPT, "--rehearse", "-o", report, "--only", "offload", "slow-tests"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as rehearsal:
        assert rehearsal.stdout.readline() == "offload: passed\n"
        (worker,) = Path(f"/proc/{rehearsal.pid}/task/{rehearsal.pid}/children").read_text().split()
        rehearsal.send_signal(ending)
        assert rehearsal.stderr.read() == "" and rehearsal.wait() == 128 + ending
    with pytest.raises(ProcessLookupError):
        os.kill(int(worker), 0)
    assert report.read_text().count(": passed") == 1 and "usage: nemo-ext bench offload" in report.read_text()
    assert sorted(tmp_path.iterdir()) == [report.with_suffix(".json"), report]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_a_gpu_no_report_is_written(tmp_path):
    done = python(SCRIPT, "-o", tmp_path / "report.md", check=False)
    assert done.returncode == 2 and "no CUDA device" in done.stderr
    assert not list(tmp_path.iterdir())
