"""One batch through a transducer's joint and loss, forward and backward, done in each of the ways we compare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from nemo.collections.asr.losses.rnnt import RNNTLoss
from nemo.collections.asr.modules import RNNTJoint
from torch import Tensor

from nemo_ext.asr.transducer_joint import FusedTransducerJoint
from nemo_ext.attributes import overridden
from nemo_ext.ops.backend import NATIVE_BACKENDS
from nemo_ext.ops.transducer.function import JointAndLoss
from nemo_ext.switch.free_loss import free_loss
from nemo_ext.switch.timing.saved_tensors import SavedTensors

FRAMES_A_SECOND, TOKENS_A_SECOND = 12.5, 4
DURATIONS, SIGMA = [0, 1, 2, 3, 4], 0.02
_WIDTH = 640
_PRODUCT_ROWS = 2048  # of a tile on a CPU, where all the logits at once would not fit


def stock_joint(encoder_width: int, width: int, vocabulary: int, *, is_tdt: bool, **options: Any) -> RNNTJoint:
    """The joint of NeMo's FastConformer recipes, which computes its loss in sub-batches of 4."""
    sizes = {"encoder_hidden": encoder_width, "pred_hidden": width, "joint_hidden": width}
    jointnet, extra_outputs = sizes | {"activation": "relu", "dropout": 0.2}, len(DURATIONS) if is_tdt else 0
    joint = RNNTJoint(jointnet, vocabulary, extra_outputs, fuse_loss_wer=True, fused_batch_size=4, **options)
    tdt = {"loss_name": "tdt", "loss_kwargs": {"durations": DURATIONS, "sigma": SIGMA}} if is_tdt else {}
    joint.set_loss(RNNTLoss(vocabulary, **tdt))
    joint.set_wer(torch.nn.Identity())
    return joint


@dataclass(frozen=True)
class Shape:
    is_tdt: bool
    vocabulary: int
    seconds: Sequence[float]

    @property
    def name(self) -> str:
        return f"{'TDT' if self.is_tdt else 'RNN-T'}, {self.vocabulary:,} tokens"


class Work:
    """FastConformer's joint, untrained, on random encoder and decoder outputs. CUDA runs in bfloat16."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        torch.manual_seed(0)
        self.shape, self.device = shape, device
        self.stock = stock_joint(512, _WIDTH, shape.vocabulary, is_tdt=shape.is_tdt).to(device)
        # The backend is named, so that a failing kernel raises instead of falling back.
        self.fused = FusedTransducerJoint.replacing(self.stock, {"backend": NATIVE_BACKENDS[device.type]})

        frames = [round(seconds * FRAMES_A_SECOND) for seconds in shape.seconds]
        tokens = [round(seconds * TOKENS_A_SECOND) for seconds in shape.seconds]
        self.cells = sum(row_frames * (row_tokens + 1) for row_frames, row_tokens in zip(frames, tokens, strict=True))
        self.batch = {
            "encoder_outputs": torch.randn(len(frames), 512, max(frames)).to(device).requires_grad_(),
            "decoder_outputs": torch.randn(len(frames), _WIDTH, max(tokens) + 1).to(device).requires_grad_(),
            "encoder_lengths": torch.tensor(frames, device=device),
            "transcripts": torch.randint(shape.vocabulary, (len(frames), max(tokens))).to(device),
            "transcript_lengths": torch.tensor(tokens, device=device),
        }
        self.leaves = [self.batch["encoder_outputs"], self.batch["decoder_outputs"], *self.stock.parameters()]

    def ours(self) -> Tensor:
        return self._loss(self.fused)

    def stock_with_its_loss(self) -> Tensor:
        return self._loss(self.stock)

    def stock_with_a_free_loss(self) -> Tensor:
        with free_loss(SimpleNamespace(joint=self.stock, loss=self.stock.loss)):
            return self._loss(self.stock)

    def stock_with_transformers_loss(self) -> Tensor:
        from transformers.loss.loss_tdt import tdt_loss

        def peer(acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
            logits = acts.split([self.shape.vocabulary + 1, len(DURATIONS)], dim=-1)
            return tdt_loss(*logits, labels, act_lens, label_lens, self.shape.vocabulary, DURATIONS, SIGMA, "none")

        # It normalizes the logits itself.
        with overridden(self.stock.loss._loss, "forward", peer), overridden(self.stock, "log_softmax", False):
            return self._loss(self.stock)

    def step(self, forward: Callable[[], Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(forward(), self.leaves)

    def dense_products(self) -> Callable[[], None]:
        """The output layer's three products over every real cell, and nothing else."""
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        weight = self.stock.joint_net[-1].weight.detach().to(dtype)
        weight = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 8))
        rows = self.cells if weight.is_cuda else _PRODUCT_ROWS
        hidden = torch.randn(rows, _WIDTH, device=self.device, dtype=dtype)

        def products() -> None:
            for start in range(0, self.cells, rows):
                tile = hidden[: self.cells - start]
                logits = tile @ weight.T
                _ = logits.T @ tile, logits @ weight

        return products

    def bytes_kept_and_share_of_cells(self, forward: Callable[[], Tensor]) -> tuple[int, float | None]:
        """Take one step. The bytes leave out the weights and the batch. Only our backward pass skips cells."""
        with (saved := SavedTensors()):
            loss = forward()
        kept = saved.bytes_alive(besides=(*self.leaves, *self.batch.values()))
        fused = _fused_node(loss.grad_fn)
        # Its last saved tensor lists the cells that it kept.
        share = len(fused.saved_tensors[-1]) / self.cells if fused else None
        torch.autograd.grad(loss, self.leaves)
        return kept, share

    def fit(self, loss_per_token: float, most_steps: int) -> float:
        """Train the joint and its inputs on this batch, and return the last loss per token."""
        inputs, weights = self.leaves[:2], self.leaves[2:]
        groups = [{"params": inputs, "lr": 0.2}, {"params": weights, "lr": 2e-3}]
        optimizer = torch.optim.Adam(groups, betas=(0.8, 0.9))
        tokens = float(self.batch["transcript_lengths"].float().mean())
        for _ in range(most_steps):
            loss = self.ours()
            if loss.item() / tokens <= loss_per_token:
                break
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item() / tokens

    def _loss(self, joint: RNNTJoint) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            return joint(**self.batch)[0]


def _fused_node(node: Any) -> Any:
    """The autograd node of our joint, which lies behind the loss's reduction. None for stock's."""
    while node is not None and JointAndLoss.__name__ not in node.name():
        node = node.next_functions[0][0] if node.next_functions else None
    return node
