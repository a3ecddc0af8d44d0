"""A TDT model after `change_vocabulary`, against the same model saved and restored."""

import gc
import random
import weakref

import pytest
import torch
from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.models import ASRModel, EncDecHybridRNNTCTCBPEModel, EncDecRNNTBPEModel
from nemo.collections.common.tokenizers.sentencepiece_tokenizer import create_spt_model
from omegaconf import OmegaConf, open_dict

from nemo_ext import Accelerate
from tests.support.tiny_asr import LABELS, WIDTH, build_model, data
from tests.switch.jobs import batch_of, fit, the_variable, train_by_hand

OURS = {"_target_": "nemo.collections.ext.FusedTransducerJoint"}
SETTINGS = {"loss": {"tdt_kwargs": {"sigma": 0.05}}, "rnnt_reduction": "mean_volume"}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    (text := folder / "text.txt").write_text("zero oh one two three four five six seven eight nine\n")
    for size in (20, 24):
        create_spt_model(str(text), size, -1, False, tokenizer_type="bpe", output_dir=str(folder / str(size)))
    return str(folder / "20"), str(folder / "24")


def with_a_new_vocabulary(kind, tokenizers, joint=None):
    model = build_model("tdt", joint=joint or {}, **SETTINGS)
    if kind == "characters":
        model.change_vocabulary([*LABELS, "é"])
        model.cfg.labels = [*LABELS, "é"]  # NeMo leaves the old ones, and could not restore the model
        return model
    config = OmegaConf.to_container(model.cfg) | {"tokenizer": {"dir": tokenizers[0], "type": "bpe"}}
    if kind == "hybrid":
        head = {"_target_": "nemo.collections.asr.modules.ConvASRDecoder", "feat_in": WIDTH, "num_classes": -1}
        config["aux_ctc"] = {"decoder": head | {"vocabulary": []}}
    del config["target"]
    model = (EncDecHybridRNNTCTCBPEModel if kind == "hybrid" else EncDecRNNTBPEModel)(OmegaConf.create(config))
    model.change_vocabulary(tokenizers[1], "bpe")
    return model


def saved_and_restored(model, folder):
    model.save_to(folder / "model.nemo")
    return ASRModel.restore_from(folder / "model.nemo")


def losses_of(model, corpus, *callbacks):
    model.setup_training_data(OmegaConf.create(data(corpus, 2)))
    random.seed(0)
    return fit(model, *callbacks, max_steps=2)[0]


@pytest.mark.parametrize(
    ("kind", "joint"),
    [
        ("subwords", None),
        ("subwords", OURS | {"fuse_loss_wer": False}),
        ("hybrid", OURS),
        ("characters", None),
    ],
)
def test_it_trains_as_after_saving_and_restoring(kind, joint, tokenizers, corpus, tmp_path):
    model = with_a_new_vocabulary(kind, tokenizers, joint)
    restored = saved_and_restored(model, tmp_path)
    actual, expected = (losses_of(each, corpus, *([] if joint else [Accelerate()])) for each in (model, restored))
    assert actual == expected
    torch.testing.assert_close(model.state_dict(), restored.state_dict(), rtol=0, atol=0)


def test_it_does_so_without_a_trainer_too(tokenizers, tmp_path):
    model = with_a_new_vocabulary("subwords", tokenizers)
    restored = saved_and_restored(model, tmp_path)
    with the_variable():
        assert train_by_hand(model) == train_by_hand(restored)


@pytest.mark.parametrize(
    ("is_new", "settings"),
    [
        (True, {"reduction": "sum"}),
        (True, {"loss_name": "pytorch"}),
        (True, {"loss_kwargs": {"fastemit_lambda": 0.01}}),
        (True, {"loss_name": "tdt", "loss_kwargs": {"durations": [0, 1, 2], "sigma": 0.3}}),
        (False, {}),
    ],
)
def test_a_loss_that_the_script_set_stays(is_new, settings, tokenizers, corpus):
    model = with_a_new_vocabulary("subwords", tokenizers) if is_new else build_model("tdt")
    model.loss = own = RNNTLoss(model.joint.num_classes_with_blank - 1, **settings)
    model.joint.set_loss(own)
    losses_of(model, corpus, Accelerate(encoder=False, front_end=False))
    assert model.loss is model.joint.loss is own


@pytest.mark.parametrize("reduction", ["sum", "mean_batch"])
def test_a_loss_that_the_script_gave_to_the_joint_alone_stays(reduction, tokenizers, corpus):
    model = with_a_new_vocabulary("subwords", tokenizers)
    model.joint.set_loss(own := RNNTLoss(model.joint.num_classes_with_blank - 1, reduction))
    losses_of(model, corpus, Accelerate(encoder=False, front_end=False))
    assert model.joint.loss is own


def test_a_step_frees_its_tensors_without_the_garbage_collector(tokenizers):
    """A missing key of a struct config raises inside OmegaConf, which leaves a cycle through the calling frames."""
    model = with_a_new_vocabulary("characters", tokenizers)
    model.loss = RNNTLoss(model.joint.num_classes_with_blank - 1)
    model.joint.set_loss(model.loss)
    with open_dict(model.cfg):
        del model.cfg["loss"]
    OmegaConf.set_struct(model.cfg, True)
    with the_variable():
        train_by_hand(model, 1)
        model.log_dict, batch = lambda *_: None, batch_of()
        audio = weakref.ref(batch[0])
        gc.disable()
        try:
            model.training_step(batch, 0)["loss"].backward()
            del batch
            assert audio() is None
        finally:
            gc.enable()
