"""The variables in fresh processes, whose scripts do not import the package."""

import json

import pytest

from nemo_ext.training.manifests.manifest import read_manifest
from tests.support.processes import ROOT, python
from tests.support.tiny_asr import build_model
from tests.switch.jobs import turned_on

pytestmark = pytest.mark.slow

TRANSCRIBE = """
import json, sys
import lightning.pytorch as pl
from nemo.collections.asr.models import ASRModel
model = ASRModel.restore_from(sys.argv[1])
model.set_trainer(pl.Trainer(accelerator="cpu"))
texts = [[each.text for each in model.transcribe(sys.argv[2:], verbose=False)] for _ in range(2)]
print(json.dumps([texts, type(model.encoder).__name__]))
"""
FINE_TUNE = """
import sys, lightning.pytorch as pl
from nemo.collections.asr.models import ASRModel
from nemo.core.config import hydra_runner

@hydra_runner(config_path=sys.argv.pop(1), config_name="conformer_ctc_small")
def main(recipe):
    recipe.model.train_ds.update(sample_rate=16000, labels=list(recipe.model.labels))
    trainer = pl.Trainer(accelerator="cpu", max_steps=1, limit_val_batches=0, logger=False)
    model = ASRModel.restore_from("model.nemo")
    model.setup_training_data(recipe.model.train_ds)
    model.spec_augment = ASRModel.from_config_dict(recipe.model.spec_augment)
    trainer.fit(model)

main()
"""


def test_transcribe_gives_stocks_text_and_the_callbacks_variable_says_that_it_did_nothing(corpus, tmp_path):
    model, files = build_model("hybrid"), [str(each.audio) for each in read_manifest(corpus)][:6]
    model.save_to(tmp_path / "model.nemo")
    expected = [each.text for each in model.transcribe(files, verbose=False)]
    (tmp_path / "callbacks.yaml").write_text("- _target_: nemo.collections.ext.FastFrontEnd")
    variables = {"NEMO_EXT": "1", "NEMO_EXT_CALLBACKS": "callbacks.yaml"}
    done = python("-c", TRANSCRIBE, "model.nemo", *files, cwd=tmp_path, env=variables)
    assert json.loads(done.stdout.splitlines()[-1]) == [[expected] * 2, "PackedConformerEncoder"] and any(expected)
    assert turned_on(done.stdout) == {"front_end", "encoder"}
    assert "NEMO_EXT_CALLBACKS did nothing" in done.stderr and "NEMO_EXT did nothing" not in done.stderr


def test_targets_that_a_fine_tuning_script_ignores_are_named(corpus, tmp_path):
    build_model("ctc").save_to(tmp_path / "model.nemo")
    (tmp_path / "tune.py").write_text(FINE_TUNE)
    done = python("tune.py", ROOT / "conf" / "asr", f"model.train_ds.manifest_filepath={corpus}", cwd=tmp_path)
    for key in ("preprocessor", "spec_augment"):
        assert f"the recipe's model.{key} names" in done.stdout + done.stderr


def test_a_script_that_gives_the_switch_nothing_to_do_is_told_so():
    script = "import os; os.environ['NEMO_EXT'] = '1'; import nemo.core"  # as a notebook sets it
    assert "NEMO_EXT did nothing" in python("-c", script).stderr


@pytest.mark.parametrize(
    "ending", ["1 / 0", "print('Traceback', file=sys.stderr); sys.exit(1)"], ids=["plain", "hydra"]
)
def test_a_script_that_fails_has_the_last_word(ending):
    script = f"import sys; from nemo_ext.switch import idle; idle.warn_unless_used('NEMO_EXT', 'did nothing'); {ending}"
    assert "did nothing" not in python("-c", script, check=False).stderr


def test_a_program_without_nemo_notices_nothing():
    script = "import sys; print(sorted(sys.modules.keys() & {'nemo_ext', 'torch', 'wrapt'}))"
    outputs = [python("-c", script, env={"NEMO_EXT": value}) for value in (None, "1")]
    assert [(done.stdout.strip(), done.stderr) for done in outputs] == [("[]", ""), ("[]", "")]
