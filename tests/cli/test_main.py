import pytest

from tests.support.processes import python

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


def test_doctor_passes_here(nemo_ext):
    output = nemo_ext("doctor")
    assert "ok   nemo.collections.ext resolves" in output and "ok   numba on cpu" in output


def test_doctor_fails_with_a_fix(nemo_ext, monkeypatch):
    monkeypatch.setattr("nemo_ext.tools.doctor._bounded_requirements", lambda: {"torch": "<1", "absent-package": ">=1"})
    monkeypatch.setattr("nemo_ext.tools.doctor._BUILD_FROM_YAML", "pass")
    output = nemo_ext("doctor", status=1)
    assert "Fix: pip install 'torch<1'" in output and "absent-package is not installed" in output
