"""Small inputs for the transducer op, and two float64 oracles: a list of every alignment, and the forward algorithm."""

import itertools
from typing import NamedTuple

import torch

from nemo_ext.ops.transducer import transducer_losses
from nemo_ext.ops.transducer.grid import Grid
from nemo_ext.ops.transducer.settings import RELU, SIGMOID, TANH, HiddenLayer, LossSettings

ACTIVATIONS = {RELU: torch.relu, SIGMOID: torch.sigmoid, TANH: torch.tanh}


class Case(NamedTuple):
    """`inputs` are the padded projections, the weight and the bias."""

    inputs: list
    frames: torch.Tensor
    targets: torch.Tensor
    tokens: torch.Tensor
    settings: LossSettings
    layer: HiddenLayer

    @property
    def classes(self):
        return len(self.inputs[2]) - len(self.settings.durations)


def make_case(frames, tokens, *, vocabulary=6, width=11, activation=RELU, dropout=0.0, seed=0, **settings):
    generator = torch.Generator().manual_seed(seed)
    settings = LossSettings(blank=vocabulary, **settings)
    rows, outputs = len(frames), vocabulary + 1 + len(settings.durations)
    shapes = [(rows, max(frames), width), (rows, max(tokens) + 1, width), (outputs, width), (outputs,)]
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    inputs[2] /= width**0.5
    targets = torch.randint(vocabulary, (rows, max(tokens)), generator=generator)
    return Case(inputs, torch.tensor(frames), targets, torch.tensor(tokens), settings, HiddenLayer(activation, dropout))


def fused_losses(case, leaves, backend="auto", **options):
    integers = (each.to(leaves[0].device) for each in (case.frames, case.targets, case.tokens))
    grid = Grid.read(*integers, classes=case.classes, blank=case.settings.blank)
    packed = grid.pack_frames(leaves[0]), grid.pack_positions(leaves[1])
    return transducer_losses(*packed, *leaves[2:], grid, case.layer, case.settings, backend=backend, **options)


def logits_of(case, leaves):
    hidden = ACTIVATIONS[case.layer.activation](leaves[0][:, :, None] + leaves[1][:, None])
    return torch.nn.functional.linear(hidden, *leaves[2:])


def results(case, losses_of, *, dtype=torch.float32, device="cpu", upstream=None):
    """The losses, and the gradients of a weighted sum of them."""
    leaves = [each.detach().to(device, dtype).requires_grad_() for each in case.inputs]
    losses = losses_of(leaves)
    upstream = torch.linspace(0.5, -2, len(losses)) if upstream is None else upstream
    gradients = torch.autograd.grad(losses, leaves, upstream.to(losses))
    return [each.detach().cpu().double() for each in (losses, *gradients)]


def fused(case, target=("auto", "cpu"), *, dtype=torch.float32, upstream=None, **options):
    backend, device = target
    return results(
        case,
        lambda leaves: fused_losses(case, leaves, backend, **options),
        dtype=dtype,
        device=device,
        upstream=upstream,
    )


def alignments(frames, tokens, durations, frame=0, position=0):
    """Each way to the end, as a list of (frame, position, whether a label is emitted, the duration's slot)."""
    for slot, duration in enumerate(durations or [None]):
        blank_step, label_step = (1, 0) if duration is None else (duration, duration)
        if blank_step and frame + blank_step == frames and position == tokens:
            yield [(frame, position, 0, slot)]
        for emits, step in ((0, blank_step), (1, label_step)):
            if step + emits and frame + step < frames and position + emits <= tokens:
                for rest in alignments(frames, tokens, durations, frame + step, position + emits):
                    yield [(frame, position, emits, slot), *rest]


def enumerated(case, upstream=None):
    settings = case.settings

    def losses_of(leaves):
        losses = []
        for logits, frames, tokens, targets in zip(logits_of(case, leaves), *case[1:4:2], case.targets, strict=True):
            scores, timings = logits[..., : case.classes].log_softmax(-1), logits[..., case.classes :].log_softmax(-1)
            paths = list(alignments(int(frames), int(tokens), settings.durations))
            frame, position, emits, slot = torch.tensor([arc for path in paths for arc in path]).T
            token = torch.nn.functional.pad(targets, (0, 1))[position].where(emits == 1, settings.blank)
            arcs = scores[frame, position, token]
            if settings.durations:
                arcs = arcs - settings.sigma + timings[frame, position, slot]
            owner = torch.repeat_interleave(torch.tensor([len(path) for path in paths]))
            losses.append(-arcs.new_zeros(len(paths)).index_add(0, owner, arcs).logsumexp(0))
        return torch.stack(losses)

    return results(case, losses_of, dtype=torch.float64, upstream=upstream)


def forward_algorithm(case):
    """For rows with too many alignments to list. Autograd gives the gradients."""
    settings = case.settings
    blank_steps, label_steps = settings.durations or [1], settings.durations or [0]

    def loss_of(logits, frames, tokens, targets):
        scores, timings = logits[..., : case.classes].log_softmax(-1), logits[..., case.classes :].log_softmax(-1)
        arriving = {(0, 0): [logits.new_zeros(())]}
        for frame, position in itertools.product(range(frames), range(tokens + 1)):
            if (frame, position) not in arriving:
                continue
            alpha = torch.stack(arriving[frame, position]).logsumexp(0)
            leaving = alpha + timings[frame, position] - settings.sigma if settings.durations else alpha[None]
            for step, path in zip(blank_steps, leaving + scores[frame, position, settings.blank], strict=True):
                if step:
                    arriving.setdefault((frame + step, position), []).append(path)
            if position < tokens:
                for step, path in zip(label_steps, leaving + scores[frame, position, targets[position]], strict=True):
                    if frame + step < frames:
                        arriving.setdefault((frame + step, position + 1), []).append(path)
        return -torch.stack(arriving[frames, tokens]).logsumexp(0)

    def losses_of(leaves):
        rows = zip(logits_of(case, leaves), case.frames.tolist(), case.tokens.tolist(), case.targets, strict=True)
        return torch.stack([loss_of(*row) for row in rows])

    return results(case, losses_of, dtype=torch.float64)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_same(actual, expected, *, loss=1e-5, gradients=1e-4):
    torch.testing.assert_close(actual[0], expected[0], rtol=loss, atol=0)
    errors = [relative_error(*pair) for pair in zip(actual[1:], expected[1:], strict=True)]
    assert all(error <= gradients for error in errors), errors
