"""Random sequences of what scripts do give the same numbers, errors and files on stock and under the switch."""

import copy
import importlib.util
import pickle
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nemo.collections.asr.losses import CTCLoss
from nemo.collections.asr.losses.rnnt import RNNTLoss
from omegaconf import OmegaConf
from torch import nn

from tests.support.small_model import Losses
from tests.support.tiny_asr import WIDTH, build_model, make_trainer
from tests.switch.jobs import MASKS, as_if_built_by, batch_of, the_variable, the_variable_for_tts, train_by_hand
from tests.switch.test_changes import ADAPTER

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Script:
    """Each public method is one thing that a script does, and returns what it could observe."""

    def __init__(self, model):
        self.model = model

    def fit(self):
        trainer = make_trainer(callbacks=[losses := Losses()], limit_val_batches=0)
        self.model.set_trainer(trainer)
        trainer.fit(self.model.train(), self._loader())
        return losses.values

    def validate(self):
        self.model.set_trainer(trainer := make_trainer())
        return trainer.validate(self.model, self._loader(), verbose=False)

    def freeze(self):
        self._body().layers[0].requires_grad_(False)

    def hook(self):
        self._linear().register_forward_hook(halve)

    def copy(self):
        self.model._trainer = None
        self.model = copy.deepcopy(as_if_built_by(type(self.model), self.model))

    def pickle(self):
        stored = pickle.dumps(self._body())
        assert b"nemo_ext" not in stored
        return type(pickle.loads(stored)).__name__

    def save_and_restore(self):
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_to(str(path := Path(folder, "model.nemo")))
            assert b"nemo_ext" not in path.read_bytes() and b"collections.ext" not in path.read_bytes()
            self.model = type(self.model).restore_from(str(path))

    def cast(self):
        self.model.bfloat16().float()

    def _loader(self):
        return torch.utils.data.DataLoader([self._batch(0), self._batch(1)], batch_size=None)


class AsrScript(Script):
    def train_by_hand(self):
        return train_by_hand(self.model)

    def transcribe(self):
        audio, lengths, *_ = batch_of()
        rows = [row[:length] for row, length in zip(audio, lengths, strict=True)]
        return [
            (each.text, float(each.score))
            for each in self.model.transcribe(rows, return_hypotheses=True, verbose=False)
        ]

    def cast_to_double(self):
        self.model.double()

    def replace_a_layer(self):
        self.model.encoder.layers[-1].norm_conv = nn.LayerNorm(WIDTH, eps=0.5).to(self.model.dtype)

    def replace_the_loss(self):
        if not hasattr(self.model, "joint"):
            self.model.loss = CTCLoss(self.model.loss.blank, zero_infinity=True, reduction="sum")
        else:
            self.model.loss = RNNTLoss(self.model.loss._blank, "sum", "pytorch")

    def add_an_adapter(self):
        self.model.replace_adapter_compatible_modules()
        self.model.add_adapter("encoder:extra", ADAPTER)

    def change_attention(self):
        self.model.change_attention_model("rel_pos", [3, 1])

    def change_decoding(self):
        self.model.change_decoding_strategy(OmegaConf.create({"strategy": "greedy", "greedy": {}}), verbose=False)

    def change_vocabulary(self):
        self.model.change_vocabulary([" ", "a", "b", "c"])

    def _body(self):
        return self.model.encoder

    def _linear(self):
        return self.model.encoder.layers[-1].feed_forward2.linear1

    _batch = staticmethod(batch_of)


class TtsScript(Script):
    def generate(self):
        options = {"use_local_transformer_for_inference": True, "temperature": 0.0}
        return self.model.eval().infer_batch(self._batch(0), 4, **options).predicted_codes.tolist()

    def replace_a_layer(self):
        self._body().layers[-1].pos_ff.non_linearity = nn.Tanh()

    def replace_the_loss(self):
        self.model.cross_entropy_loss = nn.CrossEntropyLoss(reduction="none", label_smoothing=0.3)

    def _body(self):
        return self.model.local_transformer

    def _linear(self):
        return self._body().layers[0].pos_ff.proj.conv

    def _batch(self, seed):
        from tests.support.tiny_emtts import make_batch

        return make_batch(seed)


def halve(module, inputs, output):
    return output / 2


def asr_model(family):
    encoder = {"_target_": "nemo.collections.asr.modules.conformer_encoder.ConformerEncoder", "n_layers": 2}
    return AsrScript(build_model(family, spec_augment=MASKS, encoder=encoder | {"conv_norm_type": "batch_norm"}))


def tts_model():
    from tests.support import tiny_emtts
    from tests.tts.test_lean import LOCAL

    return TtsScript(
        tiny_emtts.build_model(generated_steps=0, optim={"_target_": "torch.optim.SGD", "lr": 0.1}, **LOCAL)
    )


def observed(script, actions):
    results = []
    for index, action in enumerate(actions):
        pl.seed_everything(index, verbose=False)
        try:
            results.append(getattr(script, action)())
        except AssertionError:
            raise
        except Exception as error:
            results.append(type(error))
    return results, script.model.state_dict()


def assert_alike(actual, expected):
    if isinstance(expected, list | tuple | dict):
        assert type(actual) is type(expected) and len(actual) == len(expected), (actual, expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(actual[key], expected[key])
    elif isinstance(expected, float | torch.Tensor):
        # A cast may round a weight the other way.
        torch.testing.assert_close(actual, expected, rtol=1e-2 if torch.is_tensor(expected) else 1e-3, atol=1e-4)
    else:
        assert actual == expected


def actions_of(kind, last):
    names = [name for name in dir(kind) if not name.startswith("_")]
    middle = st.lists(st.sampled_from(names), min_size=3, max_size=6)
    return st.tuples(st.sampled_from(["fit", "validate", last]), middle).map(
        lambda drawn: [drawn[0], *drawn[1], "fit", last]
    )


@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["ctc", "rnnt", "fused", "hybrid"]), actions_of(AsrScript, "transcribe"))
def test_a_recogniser(family, actions):
    expected = observed(asr_model(family), actions)
    with the_variable():
        assert_alike(observed(asr_model(family), actions), expected)


@pytest.mark.skipif(not importlib.util.find_spec("nemo.collections.tts.models.easy_magpietts"), reason="needs NeMo 3")
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(actions_of(TtsScript, "generate"))
def test_a_synthesiser(actions):
    expected = observed(tts_model(), actions)
    with the_variable_for_tts():
        assert_alike(observed(tts_model(), actions), expected)
