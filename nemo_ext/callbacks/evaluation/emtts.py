"""Exact validation metrics for EasyMagpieTTS."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from nemo.utils import logging
from torch import Tensor

from nemo_ext.callbacks.evaluation.scorer import UTTERANCES, Scorer
from nemo_ext.callbacks.loaders import losses
from nemo_ext.data.totals import Totals

_AUDIO_LOSSES = ("val_loss", "val_codebook_loss", "val_local_transformer_loss")
_PHONEME_LOSS = "val_phoneme_loss"
_SCORES = ("val_cer", "val_wer", "val_ssim", "val_utmos")
_LANGUAGES, _LISTS = "val_languages", ("val_cer_list", "val_wer_list")


class EmttsScorer(Scorer):
    """Losses are means over audio frames or phonemes, and scores are means over utterances."""

    def prepare(self, undo: ExitStack) -> None:
        self._counts: dict[str, int] = {}
        losses.watch_emtts_losses(self.model, self._note_count, undo)

    def add(self, totals: Totals, output: Mapping[str, Any], batch: Any) -> None:
        for name in output.keys() - {*_AUDIO_LOSSES, _PHONEME_LOSS, *_SCORES, _LANGUAGES, *_LISTS}:
            raise self.unknown(name)
        utterances = len(batch["text_lens"])
        totals.add(UTTERANCES, utterances)
        values = {name: value for name, value in output.items() if value is not None}
        if _PHONEME_LOSS in values:
            totals.add(_PHONEME_LOSS, values[_PHONEME_LOSS], self._counts[losses.EMTTS_PHONEME_LOSS])
            values["val_loss"] = values["val_loss"] - self.model.phoneme_loss_weight * values[_PHONEME_LOSS]
        # NeMo leaves out an utterance that Whisper fails on.
        scored = len(values[_LANGUAGES]) if _LANGUAGES in values else utterances
        for names, weight in ((_AUDIO_LOSSES, self._counts[losses.EMTTS_AUDIO_LOSS]), (_SCORES, scored)):
            for name in values.keys() & names:
                totals.add(name, values[name], weight)
        for name in values.keys() & _LISTS:
            for language, score in zip(values[_LANGUAGES], values[name], strict=True):
                totals.add(f"{name}/{language}", score)

    def whole_set_output(self, totals: Totals) -> dict[str, Any]:
        means = {name: totals.mean(name) for name in (*_AUDIO_LOSSES, _PHONEME_LOSS, *_SCORES) if name in totals}
        if _PHONEME_LOSS in means:
            means["val_loss"] = means["val_loss"] + self.model.phoneme_loss_weight * means[_PHONEME_LOSS]
        output: dict[str, Any] = {name: self.loggable(mean) for name, mean in means.items()}
        # Sorted, because each language is a collective and the ranks must log them in the same order.
        languages = sorted(name.partition("/")[2] for name in totals.sums if name.startswith(f"{_LISTS[0]}/"))
        if languages:
            output[_LANGUAGES] = languages
            for name in _LISTS:
                output[name] = [float(self.loggable(totals.mean(f"{name}/{language}"))) for language in languages]
        self._warn_of_missing_scores(totals)
        return output

    def _note_count(self, name: str, loss: Tensor, count: Tensor) -> None:
        self._counts[name] = int(count)

    def _warn_of_missing_scores(self, totals: Totals) -> None:
        utterances = int(totals.sums[UTTERANCES])
        for name in _SCORES:
            if name in totals and totals.weights[name] < utterances:
                logging.warning(
                    f"ExactEvaluation: {name.replace('_', '/', 1)} covers only {totals.weights[name]:.0f} of "
                    f"{utterances} utterances, because the model failed to score the others."
                )
