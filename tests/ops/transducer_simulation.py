"""Runs stock's CUDA kernels in numba's simulator beside the fused joint, and prints both results. Run as a module.

FastEmit, `clamp` and `omega` exist for TDT only in those kernels. They are launched here as stock's loss does.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.parts.numba.rnnt_loss.utils.cuda_utils import gpu_rnnt_kernel as kernels

from nemo_ext import FusedTransducerJoint

BLANK = 3
CASES = {
    "plain": {"durations": [0, 1, 3], "sigma": 0.05},
    "fastemit": {"durations": [0, 1, 2], "sigma": 0.05, "fastemit_lambda": 0.3},
    "clamp": {"durations": [0, 1, 2], "clamp": 0.05},
    "omega": {"durations": [0, 1, 2], "sigma": 0.05, "fastemit_lambda": 0.1, "omega": 1.0},
    "impossible": {"durations": [1, 2]},
}


def simulated(logits, labels, frames, tokens, durations, sigma=0.0, fastemit_lambda=0.0, clamp=0.0, omega=0.0):
    """The losses, and their gradients for the tokens' logits and the durations' log-probabilities."""
    token_logits, timing = logits[..., : BLANK + 1], logits[..., BLANK + 1 :].log_softmax(-1)
    acts, times, denominators = (
        x.detach().flatten().numpy() for x in (token_logits, timing, -token_logits.logsumexp(-1))
    )
    (rows, most_frames, positions, classes), cells = token_logits.shape, len(denominators)
    alphas, betas, forward, backward = np.zeros(cells), np.zeros(cells), np.zeros(rows), np.zeros(rows)
    for_tokens, for_times = np.zeros(acts.shape), np.zeros(times.shape)
    sizes = (frames.numpy(), tokens.numpy(), labels.numpy(), rows, most_frames, positions, classes, BLANK)
    if omega:
        kernels.compute_alphas_kernel[rows, positions](acts, denominators, alphas, forward, *sizes)
        kernels.compute_betas_kernel[rows, positions](acts, denominators, betas, backward, *sizes)
        kernels.compute_grad_kernel[cells, classes](
            for_tokens, acts, denominators, alphas, betas, forward, *sizes, fastemit_lambda, clamp
        )
    else:
        scores, sizes = (acts, times, denominators, sigma), (*sizes, np.array(durations), len(durations))
        kernels.compute_tdt_alphas_kernel[rows, positions](*scores, alphas, forward, *sizes)
        kernels.compute_tdt_betas_kernel[rows, positions](*scores, betas, backward, *sizes)
        kernels.compute_tdt_grad_kernel[cells, classes](
            for_tokens, for_times, *scores, alphas, betas, forward, *sizes, fastemit_lambda, clamp
        )
    gradients = torch.from_numpy(for_tokens).view_as(token_logits), torch.from_numpy(for_times).view_as(timing)
    return -forward * (1 + fastemit_lambda), (token_logits, timing), gradients


def both(options):
    torch.manual_seed(0)
    sizes = {"encoder_hidden": 3, "pred_hidden": 3, "joint_hidden": 8, "activation": "tanh"}
    joint = FusedTransducerJoint(sizes, BLANK, len(options["durations"]))
    joint.set_loss(RNNTLoss(BLANK, None, "tdt", dict(options)))
    encoded, decoded, labels = torch.randn(2, 3, 5), torch.randn(2, 3, 3), torch.tensor([[0, 2], [1, 1]])
    frames, tokens, upstream = (
        torch.tensor([5, 2]),
        torch.tensor([2, 2]),
        torch.tensor([0.5, 0 in options["durations"]]),
    )
    losses = joint(encoded, decoded, frames, labels, tokens)[0]
    ours = torch.autograd.grad(losses, list(joint.parameters()), upstream)
    logits = joint.joint_net(joint.enc(encoded.mT)[:, :, None] + joint.pred(decoded.mT)[:, None]).double()
    stock_losses, outputs, gradients = simulated(logits, labels, frames, tokens, **options)
    stock = torch.autograd.grad(outputs, list(joint.parameters()), [x * upstream.view(-1, 1, 1, 1) for x in gradients])
    errors = [float((a - b).norm() / b.norm()) for a, b in zip(ours, stock, strict=True)]
    return {"ours": losses.tolist(), "stock": stock_losses.tolist(), "gradient_error": max(errors)}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps({name: both(options) for name, options in CASES.items()}))
