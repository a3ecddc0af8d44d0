"""Wherever a command is stopped, its output is the old file or the new one, and every other file is untouched."""

import random
import signal
import tarfile

import pytest

from nemo_ext import files
from nemo_ext.cli.formats import recipes
from nemo_ext.training.manifests.manifest import read_manifest, write_manifest
from tests.support.processes import ROOT
from tests.support.small_model import RECIPE, TINY
from tests.support.stopping import SIGNALS, disk_full_at, run_with_forks, signal_at

TO_STOCK = ["--to", "stock", "--drop-augmentation"]
DEMO = ["demo", "--manifest", "m.json", "--epochs", 1, "-o", "out.nemo", "--plot", "out.png"]
COMMANDS = {
    "convert": ["convert", "in.nemo", "out.nemo", *TO_STOCK],
    "convert in place": ["convert", "out.nemo", "out.nemo", *TO_STOCK],
    "stats": ["stats", "m.json", "--config", RECIPE, "-o", "out.yaml"],
    "preview": ["preview", "a.wav", "--config", RECIPE, "-o", "out.png"],
    "profile": ["profile", RECIPE, "m.json", *TINY, "--inference", "--steps", 1, "--rounds", 1, "--plot", "out.png"],
    "demo": DEMO,
}
# About how many calls the writing takes, and a size that the output exceeds.
CALLS = {".yaml": 300, ".nemo": 400, ".png": 100_000}
SIZES = {".yaml": 1000, ".nemo": 20_000, ".png": 10_000}


@pytest.fixture
def folder(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    utterances = list(read_manifest(corpus))[:3]
    write_manifest("m.json", utterances)
    (tmp_path / "a.wav").write_bytes(utterances[0].audio.read_bytes())
    for name in ("in.nemo", "out.nemo"):
        (tmp_path / name).write_bytes((ROOT / "tests/releases/v1/asr.nemo").read_bytes())
    for name in (".partial-1234abcd.nemo", "out.yaml", "out.png"):
        (tmp_path / name).write_text("the user's own")
    for output in list(tmp_path.glob("out.*")):
        output.with_stem("second link").hardlink_to(output)
    return tmp_path


def contents(folder):
    return {path.name: meaning(path) for path in folder.iterdir() if not path.name.startswith(".nemo-ext-partial")}


def meaning(path):
    """NeMo puts the time into an archive's headers."""
    if path.suffix != ".nemo" or not tarfile.is_tarfile(path):
        return path.read_bytes()
    with tarfile.open(path) as archive:
        return path.stat().st_size, [archive.extractfile(member).read() for member in archive if member.isfile()]


@pytest.mark.slow
@pytest.mark.usefixtures("as_a_command")
@pytest.mark.parametrize("command", COMMANDS)
def test_a_stopped_command_leaves_the_old_output_or_the_new_one(folder, command):
    rng, runs = random.Random(command), []

    def forks(output, suffix):
        if output.parent != folder:
            return
        # Three commands draw with the same slow code, and each is stopped at other points.
        repeats = 1 if suffix == ".png" else 3
        stops = [
            (128 + each, signal_at(rng.randint(1, CALLS[suffix] * (4 if "convert" in command else 1)), each))
            for each in SIGNALS * repeats
        ]
        stops += [(2, disk_full_at(rng.randrange(SIZES[suffix]))) for _ in range(repeats)]
        before = contents(folder)
        for expected, prepare in stops:
            status = yield prepare
            runs.append((output, expected, status, before, contents(folder), set(folder.glob(".nemo-ext-*"))))
            output.unlink()
            output.hardlink_to(output.with_stem("second link"))

    assert run_with_forks(COMMANDS[command], files, "_replacing", forks) == 0
    assert not list(folder.glob(".nemo-ext-*"))
    earlier = set()
    for output, expected, status, before, after, drafts in runs:
        new = meaning(output)
        assert new != before[output.name] and after in (before, before | {output.name: new})
        assert status == expected or (status == 0 and after[output.name] == new)
        assert status == 128 + signal.SIGKILL or drafts <= earlier
        earlier = drafts
    assert sum(before == after for *_, before, after, _ in runs) > len(runs) / 2


@pytest.mark.usefixtures("as_a_command")
def test_a_signal_while_a_config_loads_is_not_blamed_on_the_file(folder):
    (folder / "base.yaml").write_text(RECIPE.read_text())
    (folder / "c.yaml").write_text("defaults: [base]")
    statuses = []

    def forks(*_):
        for call in random.Random(0).sample(range(1, 100_000), 12):
            statuses.append((yield signal_at(call, signal.SIGTERM)))

    assert run_with_forks(["stats", "absent.json", "--config", "c.yaml"], recipes, "load_recipe", forks) == 2
    assert statuses == [128 + signal.SIGTERM] * 12
