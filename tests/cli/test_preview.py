import shutil

import matplotlib.image
import pytest

from nemo_ext.training.manifests.manifest import read_manifest
from tests.support.small_model import RECIPE


@pytest.fixture
def audio(corpus, tmp_path):
    # Drawn as mathtext, this name would raise.
    return shutil.copy(next(read_manifest(corpus)).audio, tmp_path / r"$\nonsense{$.wav")


@pytest.mark.slow
def test_the_seed_changes_the_lower_panel_only(nemo_ext, audio, tmp_path):
    pictures = []
    for seed in (0, 1):
        nemo_ext("preview", audio, "--config", RECIPE, "-o", tmp_path / "p.png", "--seed", seed)
        pictures.append(matplotlib.image.imread(tmp_path / "p.png"))
    differing_rows = (pictures[0] != pictures[1]).any(axis=(1, 2)).nonzero()[0]
    assert len(differing_rows) > 100 and differing_rows.min() > len(pictures[0]) / 2


def test_a_recipe_without_augmentation_gets_one_panel(nemo_ext, audio, tmp_path):
    nemo_ext("preview", audio, "--config", RECIPE, "~model.spec_augment", "-o", tmp_path / "p.png")
    assert len(matplotlib.image.imread(tmp_path / "p.png")) < 400


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--offset", "99"], "before offset 99"),
        (["--duration", "0.001"], "shorter than one frame"),
        (["-o", "p.txt"], ".png"),
        (["--seed", "-1"], "--seed is -1"),
        (["--offset", "inf"], "--offset"),
        (["+model.preprocessor.backend=triton"], "model.preprocessor.backend=auto"),
        (["+model.spec_augment.backend=triton"], "model.spec_augment.backend=auto"),
    ],
)
def test_bad_options_leave_no_picture(nemo_ext, audio, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in nemo_ext("preview", audio, "--config", RECIPE, *options, status=2)
    assert list(tmp_path.iterdir()) == [audio]
