"""What release 2 stored still opens. Commit 27c1570 wrote `v2/`, and the files are never written again."""

import pickle
import shutil
import tarfile
from importlib import metadata
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lhotse import CutSet
from nemo.collections.asr.models import ASRModel
from nemo.collections.tts.models import AudioCodecModel

import nemo_ext
from nemo_ext.cli.main import main
from tests.support import tiny_asr, tiny_emtts
from tests.support.signals import noise

FILES = Path(__file__).with_name("v2")
CODEC = FILES.with_name("v1") / "toy/codec.nemo"
CACHED_SAMPLES = (3000, 5000, 3200)  # Each recording is seeded noise, and its context is the next one.


def stored_weights():
    with tarfile.open(FILES / "hybrid.nemo") as archive:
        return torch.load(archive.extractfile("./model_weights.ckpt"))


@pytest.fixture
def stock():
    model = tiny_asr.build_model("hybrid", encoder={"subsampling": "dw_striding", "conv_norm_type": "batch_norm"})
    model.load_state_dict(stored_weights())
    return model


def loss_and_gradients(encoder, decoder, joint):
    encoded, frames = encoder(audio_signal=noise(2, 16, 20), length=torch.tensor([20, 13]))
    tokens, counts = torch.tensor([[1, 2, 3], [4, 5, 0]]), torch.tensor([3, 2])
    loss, *_ = joint(
        encoder_outputs=encoded,
        decoder_outputs=decoder(targets=tokens, target_length=counts)[0],
        encoder_lengths=frames,
        transcripts=tokens,
        transcript_lengths=counts,
    )
    return loss, torch.autograd.grad(loss, [*encoder.parameters(), *joint.parameters()])


def assert_ours_and_trains_as_stock(encoder, joint, stock):
    assert (type(encoder), encoder.backend, encoder.recompute) == (nemo_ext.PackedConformerEncoder, "torch", True)
    assert (type(joint), joint.backend, joint.gradient_tolerance) == (nemo_ext.FusedTransducerJoint, "torch", 0)
    actual = loss_and_gradients(encoder, stock.decoder, joint)
    expected = loss_and_gradients(stock.encoder, stock.decoder, stock.joint)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_model_with_our_encoder_and_joint_restores_with_its_weights_and_options(stock):
    model = ASRModel.restore_from(FILES / "hybrid.nemo", map_location="cpu")
    torch.testing.assert_close(model.state_dict(), stored_weights(), atol=0, rtol=0)
    assert_ours_and_trains_as_stock(model.encoder, model.joint, stock)


def test_a_pickled_encoder_and_joint_train_as_stock(stock):
    modules = pickle.loads((FILES / "modules.pickle").read_bytes())
    modules["joint"].set_wer(stock.wer)  # Stock's WER cannot be pickled.
    assert_ours_and_trains_as_stock(modules["encoder"], modules["joint"], stock)


def test_a_pickled_prefetcher_keeps_the_position_of_its_loader():
    prefetcher = pickle.loads((FILES / "prefetcher.pickle").read_bytes())  # Saved after two batches of five.
    assert isinstance(prefetcher, nemo_ext.Prefetcher)
    assert prefetcher.state_dict() == {"done": 2}
    assert list(prefetcher) == [3, 4, 5]


def test_the_entry_points_of_an_editable_install_work_after_a_pull(tmp_path, monkeypatch):
    """`git pull` changes the code, and leaves the installed metadata as it was."""
    (installed := tmp_path / "nemo_ext-0.1.0.dist-info").mkdir()
    shutil.copy(FILES / "entry_points.txt", installed)
    monkeypatch.syspath_prepend(tmp_path)  # which hides this environment's own metadata
    (tmp_path / "callbacks.yaml").write_text("- _target_: nemo.collections.ext.Prefetch")
    monkeypatch.setenv("NEMO_EXT_CALLBACKS", str(tmp_path / "callbacks.yaml"))
    assert sum(isinstance(each, nemo_ext.Prefetch) for each in pl.Trainer(logger=False).callbacks) == 1
    assert metadata.entry_points(group="console_scripts")["nemo-ext"].load() is main


def test_cached_codes_are_the_codecs_and_our_model_trains_on_them(tmp_path):
    codec, expected = AudioCodecModel.restore_from(str(CODEC), map_location="cpu").eval(), []
    for seed, samples in enumerate(CACHED_SAMPLES):
        audio = torch.from_numpy(np.random.default_rng(seed).uniform(-0.2, 0.2, samples).astype(np.float32))
        loud = 0.95 * (audio / audio.abs().max())
        expected.append(codec.encode(audio=loud[None], audio_len=torch.tensor([samples]))[0][0].tolist())
    cuts = list(CutSet.from_shar(in_dir=FILES / "codes"))
    assert [cut.target_codes.load().tolist() for cut in cuts] == expected
    assert [cut.context_codes.load().tolist() for cut in cuts] == expected[1:] + expected[:1]

    dataset = {"shar_path": str(FILES / "codes"), "batch_size": 3, "shard_seed": 0, "force_finite": True}
    trainer = tiny_emtts.make_trainer(tmp_path)
    model = tiny_emtts.build_model(
        nemo_ext.OffloadedEasyMagpieTTSModel,
        trainer=trainer,
        codecmodel_path=str(CODEC),
        train_ds={"use_lhotse": True, "volume_norm": False, "dataset": dataset},
    )
    trainer.fit(model)
    assert trainer.global_step and trainer.callback_metrics["train/loss"].isfinite()
