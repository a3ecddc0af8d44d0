"""`forward_packed`, which NeMo calls after 3.0. No release has its container yet, so these tests bring a small one."""

import dataclasses
import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
from nemo.collections.asr.modules import SpectrogramAugmentation

from nemo_ext import FastSpecAugment
from tests.support.parity import featurize, fused, stock
from tests.support.recipes import SPEC_AUGMENTS
from tests.support.signals import noise, speech

MODULE = "nemo.collections.asr.parts.packed_sequence"


@dataclasses.dataclass(frozen=True)
class Packed:
    data: torch.Tensor
    lengths: torch.Tensor
    max_seqlen: int
    padded_length: int
    padding_value: float = 0.0

    def with_data(self, data):
        return dataclasses.replace(self, data=data)


def end_to_end(rows, lengths):
    return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])


@pytest.fixture
def pack(monkeypatch):
    if importlib.util.find_spec(MODULE):
        return importlib.import_module(MODULE).pack_encoder_output

    def pack(padded, lengths):
        return Packed(end_to_end(padded, lengths), lengths, int(lengths.max()), padded.shape[1])

    monkeypatch.setitem(sys.modules, MODULE, SimpleNamespace(pack_encoder_output=pack))
    return pack


def test_packed_audio_gives_the_valid_frames_of_stocks_padded_features(pack):
    audio, lengths = speech()
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    packed = fused(pad_value=-3).featurizer.forward_packed(end_to_end(audio, lengths), lengths, offsets)
    features, frames = featurize(stock(), audio, lengths)
    torch.testing.assert_close(packed.data, end_to_end(features.transpose(1, 2), frames), atol=2e-3, rtol=0)
    assert (packed.lengths.tolist(), packed.padded_length) == (frames.tolist(), features.shape[2])
    assert packed.padding_value == -3


def test_packed_features_get_the_masks_of_stocks_padded_ones(pack):
    features, lengths, options = noise(3, 80, 200), torch.tensor([190, 70, 0]), SPEC_AUGMENTS["conformer"]
    torch.manual_seed(0)
    expected = SpectrogramAugmentation(**options)(input_spec=features, length=lengths)
    torch.manual_seed(0)
    packed = FastSpecAugment(**options).forward_packed(pack(features.transpose(1, 2), lengths))
    assert torch.equal(packed.data, end_to_end(expected.transpose(1, 2), lengths))
