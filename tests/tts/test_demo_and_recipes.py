"""The demo, the example script and both recipes, as a user runs them."""

import contextlib
import io
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hydra import compose, initialize_config_dir
from hydra.utils import get_class
from lightning.pytorch import Trainer
from transformers import ByT5Tokenizer

from nemo_ext import OffloadedEasyMagpieTTSModel
from nemo_ext.cli.main import main
from nemo_ext.cli.toys import single_turn
from nemo_ext.files import recipe_path
from tests.support import single_turn_emtts
from tests.support.ranks import on_ranks
from tests.support.tiny_emtts import assets, make_trainer
from tests.tts.conversations import TURNS, UTTERANCE, conversation, write_shar

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tts_demo")]
EXAMPLE = Path(__file__).parents[2] / "examples" / "tts" / "train.py"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["demo", "tts", "--output", str(folder)])
    rows = re.findall(r"\| (\w+) +\| ([\d.]+) +\| (\d+) of 12 +\| (\d+) of 12", output.getvalue())
    return folder, {name: (float(loss), int(right), int(ended)) for name, loss, right, ended in rows}


def python(*arguments, folder):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def run_example(_, *arguments):
    """For `on_ranks`, whose processes have imported NeMo already."""
    sys.argv = [str(EXAMPLE), *arguments]
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_only_the_conditioned_model_learns_and_generates_the_right_reply_and_ends_it(demo):
    _, results = demo
    assert results["conditioned"][0] < results["unconditioned"][0]
    assert results["conditioned"][1:] == (12, 12)
    assert results["unconditioned"][1] <= 3


def test_the_demos_reply_is_the_next_tone_and_nothing_else(demo):
    reply, rate = soundfile.read(demo[0] / "conditioned" / "0-agent.wav")
    assert len(reply) == 6 * 320
    assert np.abs(np.fft.rfft(reply)).argmax() * rate / len(reply) == pytest.approx(350, abs=10)


def test_the_demo_does_not_write_into_a_folder_in_use(demo, capsys):
    assert main(["demo", "tts", "--output", str(demo[0])]) == 2
    assert "is not an empty folder" in capsys.readouterr().err


def test_the_example_trains_the_tiny_recipe_and_a_fresh_process_restores_it(demo, tmp_path):
    overrides = [f"assets={demo[0]}", f"exp_manager.exp_dir={tmp_path}", "trainer.max_steps=2"]
    on_ranks(1, run_example, "--config-name=tiny", *overrides, "trainer.limit_train_batches=2")
    (saved,) = tmp_path.rglob("*.nemo")
    script = f"""
from nemo.core.classes import ModelPT
model = ModelPT.restore_from({str(saved)!r}).eval()
question = {str(demo[0] / "conditioned" / "0-user.wav")!r}
model.final_proj.bias.data.view(2, -1)[:, model.audio_eos_id] = -100
audio, lengths = model.do_tts("yes", use_local_transformer=False, max_steps=5, user_audio_file_path=question)
print("restored", type(model).__name__, int(lengths))
"""
    assert f"restored OffloadedEasyMagpieTTSModel {5 * 320}" in python("-c", script, folder=tmp_path)


@pytest.mark.parametrize(
    ("turns", "choice"),
    [
        (UTTERANCE, "multi_turn=false"),
        (TURNS, "multi_turn=true"),
        (UTTERANCE, "model.target=nemo.collections.tts.models.EasyMagpieTTSModel"),
    ],
)
def test_the_full_size_recipe_trains_with_small_models_in_place_of_the_downloads(tmp_path, turns, choice):
    shar = write_shar(tmp_path, [conversation(tmp_path, turns, name=f"talk{index}") for index in range(24)])
    ByT5Tokenizer().save_pretrained(tmp_path / "tokenizer")
    overrides = {
        "train_shar": shar,
        "validation_shar": shar,
        "model.codecmodel_path": assets() / "codec.nemo",
        "model.transformer_hf_backend": assets() / "decoder",
        "model.text_tokenizers.english_phoneme.pretrained_model": tmp_path / "tokenizer",
        "model.embedding_dim": 32,
        "model.local_transformer_n_heads": 2,
        "model.run_val_inference": False,
        "model.train_ds.dataset.num_workers": 0,
        "model.train_ds.dataset.batch_duration": 2,
        "+model.train_ds.dataset.num_cuts_for_bins_estimate": 24,
        "+model.train_ds.dataset.bucket_buffer_size": 24,
        "+model.train_ds.dataset.shuffle_buffer_size": 24,
        "model.validation_ds.dataset.num_workers": 0,
        "trainer.accelerator": "cpu",
        "trainer.devices": 1,
        "trainer.strategy": "auto",
        "trainer.max_steps": 2,
        "trainer.limit_train_batches": 2,
    }
    with initialize_config_dir(str(recipe_path("tts")), version_base=None):
        recipe = compose("easy_magpietts", [choice, *(f"{key}={value}" for key, value in overrides.items())])
    trainer = Trainer(**recipe.trainer, default_root_dir=tmp_path)
    trainer.fit(get_class(recipe.model.target)(recipe.model, trainer))
    assert trainer.global_step == 2
    assert trainer.callback_metrics["val/local_transformer_loss"].isfinite()


def test_the_single_turn_recipe_trains_on_what_cache_codes_writes(tmp_path):
    small = single_turn_emtts.assets()
    soundfile.write(tmp_path / "speech.wav", np.random.default_rng(0).normal(0, 0.1, 4000), 16_000)
    entry = {"audio_filepath": "speech.wav", "duration": 0.25, "text": "hello", "ipa": "h@loU"}
    (tmp_path / "train.json").write_text(f"{json.dumps(entry)}\n" * 2)
    assert main(["cache-codes", f"{tmp_path}/train.json", f"{tmp_path}/shar", "--codec", f"{small}/codec.nemo"]) == 0
    config = single_turn.recipe_at(small, width=24, layers=1).model
    config.run_val_inference = False
    dataset = {"shar_path": f"{tmp_path}/shar", "batch_size": 2, "shard_seed": 0}
    config.train_ds = {"use_lhotse": True, "volume_norm": True, "dataset": dataset}
    trainer = make_trainer(tmp_path, limit_train_batches=2)
    trainer.fit(model := OffloadedEasyMagpieTTSModel(config, trainer))
    assert model.final_proj.out_features == 16 * 2024
    assert trainer.callback_metrics["train/phoneme_loss"].isfinite()
