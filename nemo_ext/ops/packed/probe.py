"""The start-up check of the packed encoder's kernels, gradients included."""

import functools

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.packed import reference
from nemo_ext.ops.packed.groups import Rows
from nemo_ext.ops.packed.kernels import Affine, Kernels, Relative
from nemo_ext.ops.packed.layout import plan_spacing
from nemo_ext.ops.probe_tools import expect_close, expect_same_gradients, noise

_CHANNELS = 19  # more than a vector, and no multiple of one


def check(kernels: Kernels, device: torch.device, variant: None) -> None:
    devices = [device] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(devices),
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
    ):
        _check_swish(kernels, device)
        _check_dropout(kernels, device)
        _check_attention(kernels, device)
        _check_depthwise(kernels, device)
        _check_stem(kernels, device)


def _check_swish(kernels: Kernels, device: torch.device) -> None:
    x, gradient = 4 * noise(2, 101, _CHANNELS, device=device)
    result = kernels.swish(x, 0.25)
    expect_close(result, reference.swish(x, 0))
    _expect_share(result == 0, 0.25)
    for actual, expected in zip(
        *(each.swish_backward(x, gradient.clone()) for each in (kernels, reference)), strict=True
    ):
        expect_close(actual, expected)


def _check_dropout(kernels: Kernels, device: torch.device) -> None:
    x, residual = noise(2, 101, _CHANNELS, device=device)
    record = kernels.draw(x, 0.25)
    is_kept = kernels.drop(torch.ones_like(x), record, 0.25, 1) == 1
    _expect_share(is_kept, 0.75)
    expect_close(kernels.drop(x, record, 0.25, 3), 3 * x * is_kept)
    expect_close(kernels.add_dropped(residual, x.clone(), record, 0.25, 3), residual + 3 * x * is_kept)


def _expect_share(cells: Tensor, share: float) -> None:
    # Ten standard deviations, so that chance never fails it.
    if abs((found := cells.float().mean().item()) - share) > 0.1:
        raise AssertionError(f"dropout took {found:.2f} of the cells for {share}")


def _check_attention(kernels: Kernels, device: torch.device) -> None:
    hidden = torch.ones(37, 37, dtype=torch.bool, device=device).triu(20)
    rows = Rows(np.array([37, 0, 1, 5]), 2, hidden, 2, torch.float32, device)

    def run(chosen: Kernels, qkv: Tensor, *relative: Tensor) -> Tensor:
        return chosen.attend(qkv, Relative(*relative) if relative else None, rows, 0.0)

    inputs = [noise(*shape, device=device) for shape in ((43, 6 * _CHANNELS), (73, 2 * _CHANNELS), (2, 2, _CHANNELS))]
    for given in (inputs, inputs[:1]):
        expect_same_gradients(functools.partial(run, kernels), functools.partial(run, reference), given)


def _check_depthwise(kernels: Kernels, device: torch.device) -> None:
    spacing = plan_spacing(np.array([70, 0, 3]), 3, 1, 71, device)

    def run(chosen: Kernels, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return chosen.gated_depthwise(x, Affine(weight, bias), spacing)

    inputs = [noise(*shape, device=device) for shape in ((73, 2 * _CHANNELS), (_CHANNELS, 1, 5), (_CHANNELS,))]
    expect_same_gradients(functools.partial(run, kernels), functools.partial(run, reference), inputs)


def _check_stem(kernels: Kernels, device: torch.device) -> None:
    x, gaps = noise(24, 11, device=device), torch.tensor([5, 10, 11], device=device)

    def run(chosen: Kernels, padding: int, weights: Tensor, biases: Tensor) -> Tensor:
        return chosen.stem(x, Affine(weights[0], biases[0]), Affine(weights[1], biases[1]), gaps, padding)

    # Whole numbers make every sum exact, so that rounding cannot put the two on different sides of the ReLU.
    x = x.round()
    inputs = [noise(2, _CHANNELS, 1, 3, 3, device=device).round(), noise(2, _CHANNELS, device=device).round()]
    for padding in (1, 2):
        expect_same_gradients(
            functools.partial(run, kernels, padding), functools.partial(run, reference, padding), inputs
        )
