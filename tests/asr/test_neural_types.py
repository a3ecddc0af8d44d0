import pytest
import torch
from nemo.core.neural_types import LabelsType, NeuralType

from nemo_ext import FastSpecAugment
from tests.support.parity import fused, stock
from tests.support.signals import noise

BATCH = {"input_signal": noise(1, 800), "length": torch.tensor([800])}


def test_outputs_carry_stocks_types_on_every_call():
    module, expected = fused(), [output.neural_type for output in stock()(**BATCH)]
    for _ in range(2):
        assert [output.neural_type for output in module(**BATCH)] == expected


def test_wrong_inputs_are_still_refused_after_right_ones():
    module, features, labels = FastSpecAugment(time_masks=1), noise(1, 4, 9), noise(1, 4, 9)
    labels.neural_type = NeuralType(("B", "D", "T"), LabelsType())
    length = torch.tensor([9])
    for args, kwargs in [
        ((features, length), {}),
        ((), {"input_spec": features[0], "length": length}),
        ((), {"input_spec": labels, "length": length}),
    ]:
        module(input_spec=features, length=length)
        with pytest.raises(TypeError):
            module(*args, **kwargs)
