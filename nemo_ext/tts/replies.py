"""When the agent speaks while a conversation is generated, and whether its replies end."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import pad

from nemo_ext.tts.timeline import at_steps, within

# What a validation step adds to its output. Each is a sum over the batch.
COUNTS = ("val_replies", "val_replies_ended", "val_reply_steps", "val_reference_steps")


class Replies:
    """Each reply starts where a run of `agent_mask` does, and lasts until the model emits an EOS.

    A row ends with its last reply. One with no reply is silent for its length.

    Args:
        agent_mask: `[batch, steps]`.
        row_steps: each row's length, `[batch]`.
        silence: the stacked codes of one silent step, `[1, codebooks]`.
    """

    def __init__(self, agent_mask: Tensor, row_steps: Tensor, silence: Tensor, eos_id: int) -> None:
        self._mask = agent_mask.bool()
        self._starts = self._mask & ~pad(self._mask, (1, -1))
        self._replies = self._starts.sum(dim=1, keepdim=True)  # [batch, 1], as are the attributes below.
        self._row_steps = row_steps[:, None]
        self._started = torch.zeros_like(self._replies)
        self._ended = torch.zeros_like(self._replies)
        self._steps_spoken = torch.zeros_like(self._replies)
        self._speaking = torch.zeros_like(self._replies, dtype=torch.bool)
        self._silence, self._eos_id = silence, eos_id

    def next_codes(self, step: Tensor, finished: Tensor, sampled: Tensor, greedy: Tensor) -> tuple[Tensor, Tensor]:
        """The model's two predictions, `[batch, codebooks]`, for each row's `step`, with silence between replies."""
        step, is_running = step[:, None], ~finished[:, None]
        starts = at_steps(self._starts, step) & is_running
        self._started = self._started + starts
        speaking = (self._speaking | starts) & is_running
        ends = speaking & ((sampled == self._eos_id) | (greedy == self._eos_id)).any(dim=1, keepdim=True)
        self._speaking = speaking & ~ends
        self._ended = self._ended + ends
        self._steps_spoken = self._steps_spoken + self._speaking

        # Stock ends a row at any EOS, so only the last reply's is let through.
        is_last = self._started == self._replies
        uses_prediction = self._speaking | (ends & is_last)
        waiting = torch.where(is_last & (step >= self._row_steps), self._eos_id, self._silence)
        return torch.where(uses_prediction, sampled, waiting), torch.where(uses_prediction, greedy, waiting)

    def counts(self, audio_steps: Tensor) -> dict[str, int]:
        """`COUNTS`. The reference stops at `audio_steps`, `[batch]`, since a mask goes on while there is text."""
        reference = self._mask & within(audio_steps, self._mask.shape[1])
        parts = (self._replies, self._ended, self._steps_spoken, reference)
        return dict(zip(COUNTS, torch.stack([part.sum() for part in parts]).tolist(), strict=True))


def log_endings(model: LightningModule, outputs: list[dict[str, Any]]) -> None:
    """Log the share of replies that ended, and their length against the reference's, over all ranks."""
    own = [sum(output.get(name, 0) for output in outputs) for name in COUNTS]
    sums = model.trainer.strategy.reduce(torch.tensor(own, dtype=torch.float64, device=model.device), reduce_op="sum")
    replies, ended, steps, reference_steps = sums.tolist()
    if reference_steps:
        model.log("val/replies_ended", ended / replies, prog_bar=True, sync_dist=True)
        model.log("val/reply_length_ratio", steps / reference_steps, sync_dist=True)
