"""Exact metrics for CTC, transducer, hybrid and attention models."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from nemo.collections.asr.losses import CTCLoss
from nemo.collections.asr.metrics import BLEU, WER
from torch import Tensor, nn

from nemo_ext.callbacks.evaluation.scorer import UTTERANCES, Scorer
from nemo_ext.callbacks.loaders import losses
from nemo_ext.data.totals import Totals

# Names of step outputs, after `val_` or `test_`.
_LOSS = re.compile(r"(final_|rnnt_|ctc_)?loss|inter_ctc_loss_l\d+")
_COUNT = re.compile(r"(inter_)?wer_(num|denom)(_ctc|_l\d+)?|bleu_(num|denom|pred_len|target_len)")
_RATIO_OF_COUNTS = re.compile(r"(inter_)?wer(_ctc|_l\d+)?|bleu")
_TOKENS = "tokens"


class _RecognitionScorer(Scorer):
    def prepare(self, undo: ExitStack) -> None:
        # Each rank must report its own counts, and a fused joint would synchronise once for each sub-batch.
        for module in self.model.modules():
            if isinstance(module, (WER, BLEU)):
                losses.override(module, "distributed_available_fn", _never, undo)

    def whole_set_output(self, totals: Totals) -> dict[str, Any]:
        output = {name: self.loggable(value) for name, value in self._losses(totals).items()}
        for name, count in totals.sums.items():
            if name.startswith("bleu_"):
                output[name] = count.to(self.model.device, torch.float32)
            elif "wer_num" in name:  # NeMo divides the two, so the rate over 1 reaches the logs unchanged.
                words = name.replace("wer_num", "wer_denom")
                output[name] = self.loggable(count / totals.sums[words])
                output[words] = torch.ones_like(output[name])
        return {f"{self.prefix}_{name}": value for name, value in output.items()}

    def _add_output(self, totals: Totals, output: Mapping[str, Any], utterances: int, loss_weight: float) -> None:
        totals.add(UTTERANCES, utterances)
        for key, value in output.items():
            name = key.removeprefix(f"{self.prefix}_")
            if _LOSS.fullmatch(name):
                totals.add(name, value, loss_weight)
            elif _COUNT.fullmatch(name):
                totals.add(name, value)
            elif not _RATIO_OF_COUNTS.fullmatch(name):
                raise self.unknown(key)

    @abstractmethod
    def _losses(self, totals: Totals) -> dict[str, Tensor]: ...


class CtcAndTransducerScorer(_RecognitionScorer):
    """Steps report every loss as a mean over utterances; those that divide by tokens are rescaled at the end.

    Weighting a step's mean over tokens instead would fail on a batch of empty transcripts, whose mean is infinite.
    """

    def prepare(self, undo: ExitStack) -> None:
        super().prepare(undo)
        modules = losses.loss_modules(self.model)
        self._reductions = {name: losses.reduction_of(module) for name, module in modules.items()}
        for name, module in modules.items():
            if self._reductions[name] not in (losses.TOKEN_MEAN, losses.SUM):
                continue
            if isinstance(module, CTCLoss):
                per_utterance = {
                    "config_reduction": losses.UTTERANCE_MEAN,
                    "reduction": "none",
                    "_apply_reduction": True,
                }
            else:
                per_utterance = {"reduction": losses.UTTERANCE_MEAN}
            for attribute, value in per_utterance.items():
                losses.override(module, attribute, value, undo)

    def add(self, totals: Totals, output: Mapping[str, Any], batch: Any) -> None:
        token_counts = batch[3]
        totals.add(_TOKENS, token_counts.sum())
        self._add_output(totals, output, len(token_counts), loss_weight=len(token_counts))

    def _losses(self, totals: Totals) -> dict[str, Tensor]:
        per_token = totals.sums[UTTERANCES] / totals.sums[_TOKENS]
        scale = {name: per_token if kind == losses.TOKEN_MEAN else 1.0 for name, kind in self._reductions.items()}
        means = {name: totals.mean(name) for name in totals.sums if _LOSS.fullmatch(name)}
        if "rnnt_loss" not in means:
            return {name: mean * scale["loss"] for name, mean in means.items()}
        # A hybrid loss is its transducer part plus CTC parts, and the two kinds may divide by different things.
        transducer_part = means["rnnt_loss"] * (1 - self.model.ctc_loss_weight)
        if self.model.is_interctc_enabled():
            transducer_part = transducer_part * self.model.get_interctc_param("main_loss_weight")
        rescaled = {name: mean * scale["ctc_loss"] for name, mean in means.items()}
        for name in {"loss", "final_loss"} & set(means):  # NeMo reports the total under both names.
            rescaled[name] = rescaled[name] + transducer_part * (scale["loss"] - scale["ctc_loss"])
        return {**rescaled, "rnnt_loss": means["rnnt_loss"] * scale["loss"]}


class AttentionScorer(_RecognitionScorer):
    """Canary's loss is a mean over the labels that its mask keeps."""

    def prepare(self, undo: ExitStack) -> None:
        super().prepare(undo)
        undo.enter_context(self.model.loss.register_forward_pre_hook(self._count_labels, with_kwargs=True))

    def add(self, totals: Totals, output: Mapping[str, Any], batch: Any) -> None:
        self._add_output(totals, output, len(batch.transcript_lens), loss_weight=self._labels)

    def _losses(self, totals: Totals) -> dict[str, Tensor]:
        return {"loss": totals.mean("loss")}

    def _count_labels(self, loss: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        mask = kwargs.get("output_mask")
        self._labels = int((kwargs["labels"] != self.model.tokenizer.pad_id if mask is None else mask).sum())


def _never() -> bool:
    return False
