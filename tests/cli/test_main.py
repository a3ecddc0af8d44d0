import os
import signal
import subprocess
import sys
import time

import pytest

from nemo_ext.cli._shared import split_words
from tests.support.processes import ROOT, python

HELP_OF_EVERY_COMMAND = """
import contextlib, sys
from nemo_ext import cli
from nemo_ext.cli.main import commands, main

def show(package, words):
    for name, module in commands(package).items():
        with contextlib.suppress(SystemExit):
            main([*words, name, "--help"])
        if hasattr(module, "DEFAULT"):
            show(module, [*words, name])

show(cli, [])
print("loaded:", sorted(sys.modules.keys() & {"torch", "nemo", "numba", "lightning"}))
"""


def test_every_command_answers_help_without_torch_or_nemo():
    output = python("-c", HELP_OF_EVERY_COMMAND).stdout
    for command in (
        "bench kernels",
        "bench offload",
        "convert",
        "demo asr",
        "demo tts",
        "doctor",
        "preview",
        "profile",
        "stats",
    ):
        assert f"usage: nemo-ext {command} " in output
    assert output.endswith("loaded: []\n")


def test_a_group_runs_its_default_command(nemo_ext):
    assert "--device is 'tpu'" in nemo_ext("bench", "--device", "tpu", status=2)


def test_a_mistyped_option_is_not_taken_for_an_override(nemo_ext):
    with pytest.raises(SystemExit):
        nemo_ext("stats", "m.json", "--config", "c.yaml", "--wrokers=3")


@pytest.mark.slow
def test_doctor_passes_here(nemo_ext):
    output = nemo_ext("doctor")
    assert "ok   nemo.collections.ext resolves" in output and "ok   numba on cpu" in output


@pytest.mark.slow
def test_doctor_fails_with_a_fix(nemo_ext, monkeypatch):
    monkeypatch.setattr("nemo_ext.tools.doctor._bounded_requirements", lambda: {"torch": "<1", "absent-package": ">=1"})
    monkeypatch.setattr("nemo_ext.tools.doctor._BUILD_FROM_YAML", "pass")
    output = nemo_ext("doctor", status=1)
    assert "Fix: pip install 'torch<1'" in output and "absent-package is not installed" in output


def test_paths_and_overrides_may_be_mixed():
    paths, overrides = ["m.json", "~/m.json", "m_{0..1}.json", "/a=b.json"], ["a.b=c.json", "++a=1", "~model.x", "~a=1"]
    assert split_words(overrides[:2] + paths + overrides[2:]) == (paths, overrides)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_a_signal_leaves_no_partial_file(tmp_path, number):
    os.mkfifo(tmp_path / "in.nemo")  # which holds `convert` in the middle of its work
    command = [sys.executable, "-m", "nemo_ext", "convert", tmp_path / "in.nemo", tmp_path / "out.nemo", "--to", "fast"]
    (tmp_path / "out.nemo").write_text("precious")
    with subprocess.Popen(command, cwd=ROOT, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as process:
        while len(list(tmp_path.iterdir())) < 3 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(number)
    assert process.returncode == 128 + number
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.nemo", "out.nemo"]


def test_a_full_disk_is_one_line(tmp_path):
    source = ROOT / "tests/releases/v1/asr.nemo"
    limited = "import resource, sys; from nemo_ext.cli.main import main; "
    limited += "resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)); sys.exit(main())"
    done = python("-B", "-c", limited, "convert", source, tmp_path / "out.nemo", "--to", "fast", check=False)
    assert done.returncode == 2 and not list(tmp_path.iterdir())
    assert done.stderr.count("\n") == 1 and "out.nemo" in done.stderr and "free some space" in done.stderr
