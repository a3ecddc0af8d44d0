"""Real installs, run from outside the checkout. Each gets a new environment that borrows this one's dependencies."""

import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from nemo_ext.cli.convert.checkpoints import convert
from tests.support.processes import ROOT, python
from tests.support.small_model import small_model

pytestmark = [pytest.mark.xdist_group("installation"), pytest.mark.slow]

RESTORE = """
import sys
assert "nemo_ext" not in sys.modules
from nemo.collections.asr.models import ASRModel
print(type(ASRModel.restore_from(sys.argv[1]).preprocessor).__module__)
"""
SWITCH = """
import lightning.pytorch as pl, torch
from nemo.collections.asr.models import ASRModel
model = ASRModel.restore_from("stock.nemo")
model.transcribe([torch.randn(8000)], verbose=False)
print(type(model.encoder).__name__, "Accelerate" in [type(each).__name__ for each in pl.Trainer().callbacks])
"""
RESOLVE = """
import nemo.collections.ext, nemo_ext.files
print(nemo_ext.__file__, "FusedMelPreprocessor" in dir(nemo.collections.ext))
print(nemo_ext.files.recipe_path("asr/conformer_ctc_small.yaml").is_file())
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the files that a build needs."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("nemo_ext", "conf"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (
        "pyproject.toml",
        "setup.py",
        "MANIFEST.in",
        "nemo_ext.pth",
        "_nemo_ext_finder.py",
        "README.md",
        "LICENSE",
    ):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m source"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def environment(tmp_path):
    """A folder named in a .pth file has its own .pth files ignored, so our installed copy stays out of sight."""
    venv.create(tmp_path / "env")
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in (entry for folder in site.getsitepackages() for entry in Path(folder).glob("*")):
        if "nemo_ext" not in entry.name and not (borrowed / entry.name).exists():
            (borrowed / entry.name).symlink_to(entry)
    packages = tmp_path / f"env/lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    (packages / "borrowed.pth").write_text(str(borrowed))
    return lambda *args, **options: python(*args, executable=tmp_path / "env/bin/python", cwd=tmp_path, **options)


@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_the_yaml_names_resolve_however_it_is_installed(source, environment, tmp_path, way):
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    what = ["-e", source] if way == "editable" else [f"git+{source.as_uri()}"]
    if way == "wheel":
        environment("-m", "pip", "wheel", *offline, source)
        what = list(tmp_path.glob("*.whl"))
    environment("-m", "pip", "install", *offline, *what)
    location, *found = environment("-c", RESOLVE).stdout.split()
    assert Path(location).is_relative_to(source if way == "editable" else tmp_path / "env")
    assert found == ["True", "True"]
    installed = environment("-c", "from importlib.metadata import version; print(version('nemo_ext'))").stdout
    assert environment(tmp_path / "env/bin/nemo-ext", "--version").stdout == f"nemo-ext {installed}"
    if way != "editable":
        small_model(fast=False).save_to(tmp_path / "stock.nemo")
        assert environment("-c", SWITCH, env={"NEMO_EXT": "1"}).stdout.split()[-2:] == [
            "PackedConformerEncoder",
            "True",
        ]
    if way == "wheel":
        small_model().save_to(tmp_path / "fast.nemo")
        assert environment("-c", RESTORE, "fast.nemo").stdout.split()[-1] == "nemo_ext.asr.preprocessor"
        environment("-m", "pip", "uninstall", "--yes", "nemo_ext")
        after = environment("-c", "import nemo.collections.ext", check=False).stderr
        assert after.startswith("Traceback") and "No module named 'nemo.collections.ext'" in after


def test_a_model_converted_to_stock_opens_without_this_package(environment, tmp_path):
    small_model("+model.spec_augment.legacy_mode=true").save_to(tmp_path / "fast.nemo")
    convert(tmp_path / "fast.nemo", tmp_path / "stock.nemo", "stock")
    assert "No module named 'nemo_ext'" in environment("-c", "import nemo_ext", check=False).stderr
    assert environment("-c", RESTORE, "stock.nemo").stdout.split()[-1].startswith("nemo.collections.asr")


def test_without_the_startup_file_doctor_gives_the_fix_and_importing_the_package_is_one(source, environment):
    elsewhere = {"PYTHONPATH": source}
    assert environment("-c", "import nemo_ext, nemo.collections.ext", env=elsewhere).returncode == 0
    script = "from nemo_ext.cli import doctor; print(*doctor._entry_point(), *doctor._collection())"
    findings = environment("-c", script, env=elsewhere).stdout
    assert "does not resolve in a fresh process" in findings and "import nemo_ext" in findings
