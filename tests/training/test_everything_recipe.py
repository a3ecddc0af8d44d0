"""conf/asr/everything.yaml through the project's training script, on two ranks, killed and resumed."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from nemo.collections.asr.models import EncDecCTCModel

from nemo_ext import FusedMelPreprocessor
from tests.support.evaluation_sets import read_entries, write_entries
from tests.support.processes import ROOT
from tests.support.ranks import free_port
from tests.support.tiny_asr import make_trainer

UTTERANCES, EPOCHS, STEPS_AN_EPOCH, KILLED_AFTER = 21, 2, 6, 8  # The last step has one utterance and a dummy.

# The script itself is unchanged: this adds a witness to its Trainer, then runs it.
LAUNCHER = """
import json, os, signal
import lightning.pytorch as pl

class Witness(pl.Callback):
    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        trainer.strategy.barrier()  # The last checkpoint is complete.
        if trainer.global_step == int(os.environ["KILL_AT"]):
            os.killpg(0, signal.SIGKILL)
        self.note(trainer, epoch=trainer.current_epoch, step=batch_idx, lengths=batch[1].tolist())

    def on_train_end(self, trainer, model):
        metrics = {name: float(trainer.callback_metrics[name]) for name in ("val_wer", "val_loss")}
        self.note(trainer, lr=trainer.optimizers[0].param_groups[0]["lr"], steps=trainer.global_step, **metrics)
        trainer.save_checkpoint("final.ckpt")

    def note(self, trainer, **facts):
        with open(f"rank{trainer.global_rank}.jsonl", "a") as notes:
            print(json.dumps(facts), file=notes)

fit = pl.Trainer.fit
pl.Trainer.fit = lambda trainer, model: (trainer.callbacks.insert(0, Witness()), fit(trainer, model))
exec(open(os.environ["SCRIPT"]).read())  # Not runpy: Lightning must start this file, not the script, for rank 1.
"""


def train(folder, manifest, kill_at):
    arguments = [
        f"--config-path={ROOT / 'conf' / 'asr'}",
        "--config-name=everything",
        *(
            f"model.{name}.{option}"
            for name in ("train_ds", "validation_ds")
            for option in (f"manifest_filepath={manifest}", "batch_size=2", "num_workers=1")
        ),
        "+model.use_cer=true",
        "trainer.accelerator=cpu",
        "trainer.devices=2",
        "trainer.strategy=ddp",
        f"trainer.max_epochs={EPOCHS}",
        f"exp_manager.exp_dir={folder}",
        "exp_manager.checkpoint_callback_params.monitor=step",
        "exp_manager.checkpoint_callback_params.mode=max",
        "+exp_manager.checkpoint_callback_params.every_n_train_steps=4",
        "+exp_manager.checkpoint_callback_params.every_n_epochs=0",
    ]
    environment = os.environ | {
        "SCRIPT": str(ROOT / "examples" / "asr" / "train.py"),
        "KILL_AT": str(kill_at),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    # A session of its own, so that the kill reaches both ranks and their workers and nothing else.
    run = subprocess.Popen(
        [sys.executable, folder / "launch.py", *arguments], cwd=folder, env=environment, start_new_session=True
    )
    try:
        return run.wait(240)
    except BaseException:
        os.killpg(run.pid, signal.SIGKILL)
        raise


@pytest.mark.slow
@pytest.mark.timeout(540)
def test_a_killed_run_resumes_sees_each_utterance_once_and_reports_exact_metrics(corpus, tmp_path):
    entries = read_entries(corpus)[:UTTERANCES]
    manifest = write_entries(tmp_path / "speech.json", entries)
    (tmp_path / "launch.py").write_text(LAUNCHER)
    assert train(tmp_path, manifest, kill_at=KILLED_AFTER) == -signal.SIGKILL
    assert train(tmp_path, manifest, kill_at=-1) == 0

    notes = [
        [json.loads(line) for line in (tmp_path / f"rank{rank}.jsonl").read_text().splitlines()] for rank in (0, 1)
    ]
    for *steps, _ in notes:
        assert [(note["epoch"], note["step"]) for note in steps] == [
            divmod(step, STEPS_AN_EPOCH) for step in range(EPOCHS * STEPS_AN_EPOCH)
        ]
    for epoch in range(EPOCHS):
        first, second = ([note["lengths"] for note in rank if note.get("epoch") == epoch] for rank in notes)
        assert second.pop() == first[-1]
        seen = sorted(length for batch in first + second for length in batch)
        assert seen == sorted(int(entry["duration"] * 16000) for entry in entries)

    end = notes[0][-1]
    assert end == notes[1][-1]
    assert (end["steps"], end["lr"]) == (EPOCHS * STEPS_AN_EPOCH, pytest.approx(1e-5))

    checkpoint = torch.load(tmp_path / "final.ckpt", weights_only=False)
    config = checkpoint["hyper_parameters"]["cfg"]
    saved = EncDecCTCModel.restore_from(next(tmp_path.rglob("everything.nemo")))
    assert isinstance(saved.preprocessor, FusedMelPreprocessor)
    config.validation_ds.update(batch_size=1, num_workers=0)
    trainer = make_trainer()
    model = EncDecCTCModel(config, trainer)
    model.load_state_dict(checkpoint["state_dict"])
    (one_rank,) = trainer.validate(model, verbose=False)
    assert (end["val_wer"], end["val_loss"]) == (one_rank["val_wer"], pytest.approx(one_rank["val_loss"], rel=1e-4))


def test_the_recipe_also_serves_as_nemo_ext_callbacks(monkeypatch):
    monkeypatch.setenv("NEMO_EXT_CALLBACKS", str(ROOT / "conf" / "asr" / "everything.yaml"))
    names = {type(callback).__name__ for callback in make_trainer().callbacks}
    assert names >= {"FastFrontEnd", "LengthBucketing", "ExactEvaluation", "Prefetch"}
