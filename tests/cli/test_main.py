import numba
import pytest

from nemo_ext.cli.arguments import split_words
from tests.support.processes import ROOT, python
from tests.support.small_model import RECIPE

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
    monkeypatch.setattr("nemo_ext.cli.doctor._bounded_requirements", lambda: {"torch": "<1", "absent-package": ">=1"})
    monkeypatch.setattr("nemo_ext.cli.doctor._BUILD_FROM_YAML", "pass")
    output = nemo_ext("doctor", status=1)
    assert "Fix: pip install 'torch<1'" in output and "absent-package is not installed" in output


def test_paths_and_overrides_may_be_mixed():
    paths, overrides = ["m.json", "~/m.json", "m_{0..1}.json", "/a=b.json"], ["a.b=c.json", "++a=1", "~model.x", "~a=1"]
    assert split_words(overrides[:2] + paths + overrides[2:]) == (paths, overrides)


def test_a_home_where_librosa_cannot_cache_is_not_blamed_on_the_recipe(nemo_ext, corpus, monkeypatch):
    def uncachable(**_):
        numba.jit(cache=True)(eval("lambda: 0"))  # numba finds no place for it, as under a read-only home

    monkeypatch.setattr("librosa.filters.mel", uncachable)
    error = nemo_ext("stats", corpus, "--config", RECIPE, status=2)
    assert "NUMBA_CACHE_DIR" in error and "options" not in error


def test_a_full_disk_is_one_line(tmp_path):
    source = ROOT / "tests/releases/v1/asr.nemo"
    limited = "import resource, sys; from nemo_ext.cli.main import main; "
    limited += "resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)); sys.exit(main())"
    done = python("-B", "-c", limited, "convert", source, tmp_path / "out.nemo", "--to", "fast", check=False)
    assert done.returncode == 2 and not list(tmp_path.iterdir())
    assert done.stderr.count("\n") == 1 and "out.nemo" in done.stderr and "free some space" in done.stderr
