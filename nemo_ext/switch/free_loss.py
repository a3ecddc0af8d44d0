"""A trivial replacement for stock's transducer loss, for timings. On a CPU that loss would hide every other cost."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from nemo_ext.attributes import overridden


def free_loss(model: Any) -> AbstractContextManager[None]:
    """Let a stock RNN-T, TDT or hybrid `model` train with next to no work for its lattice.

    The joint, one log-softmax and their backward passes still run. One tensor of the logits' size is kept until
    backward, as stock's CUDA loss keeps their gradient. The loss's value means nothing.

    Example:
        with free_loss(model):
            trainer.fit(model)
    """
    joint = model.joint

    def trivial_loss(acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        is_normalized = not acts.is_cuda if joint.log_softmax is None else joint.log_softmax
        log_probabilities = acts if is_normalized else acts.log_softmax(-1)
        label = torch.nn.functional.pad(labels, (0, acts.shape[2] - labels.shape[1]))
        blank = torch.full_like(label, acts.shape[3] - 1 - joint.num_extra_outputs)
        wanted = torch.stack([blank, label], dim=-1)[:, None].expand(-1, acts.shape[1], -1, -1)
        return -_Gather.apply(log_probabilities, wanted).float().mean((1, 2, 3))

    return overridden(model.loss._loss, "forward", trivial_loss)


class _Gather(torch.autograd.Function):
    """`gather` along the last axis. Torch's own keeps its input, which may be a float32 copy of the logits."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, index: Tensor) -> Tensor:
        ctx.shape = values.shape
        ctx.save_for_backward(index)
        return values.gather(-1, index)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output.new_zeros(ctx.shape).scatter_add_(-1, ctx.saved_tensors[0], grad_output), None
