"""The error rates and BLEU that every recognition model reports."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from nemo.collections.asr.metrics import BLEU, WER
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.training.families.scorer import UTTERANCES, Scorer
from nemo_ext.training.totals import Totals

# Names of step outputs, after `val_` or `test_`.
LOSS_NAME = re.compile(r"(final_|rnnt_|ctc_)?loss|inter_ctc_loss_l\d+")
_COUNT = re.compile(r"(inter_)?wer_(num|denom)(_ctc|_l\d+)?|bleu_(num|denom|pred_len|target_len)")
_RATIO_OF_COUNTS = re.compile(r"(inter_)?wer(_ctc|_l\d+)?|bleu")


class RecognitionScorer(Scorer):
    def prepare(self, undo: ExitStack) -> None:
        super().prepare(undo)
        # Each rank must report its own counts, and a fused joint would synchronise once for each sub-batch.
        for module in self.model.modules():
            if isinstance(module, (WER, BLEU)):
                undo.enter_context(overridden(module, "distributed_available_fn", _never))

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
            if LOSS_NAME.fullmatch(name):
                totals.add(name, value, loss_weight)
            elif _COUNT.fullmatch(name):
                totals.add(name, value)
            elif not _RATIO_OF_COUNTS.fullmatch(name):
                raise self.unknown(key)

    @abstractmethod
    def _losses(self, totals: Totals) -> dict[str, Tensor]: ...


def _never() -> bool:
    return False
