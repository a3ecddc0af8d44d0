"""EasyMagpieTTS, whose losses are means over audio frames or phonemes."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from nemo.utils import logging
from torch import Tensor
from torch.nn.functional import pad

from nemo_ext.attributes import overridden
from nemo_ext.replacements import STOCK_EMTTS_TARGETS
from nemo_ext.training.families.base import Denominator, Family, LossListener, LossTerm
from nemo_ext.training.families.scorer import UTTERANCES, Scorer, Totals, unsupported
from nemo_ext.tts import replies, similarity

_AUDIO_TERM, _PHONEME_TERM = "compute_loss", "compute_phoneme_loss"
_AUDIO_LOSSES = ("val_loss", "val_codebook_loss", "val_local_transformer_loss")
_PHONEME_LOSS = "val_phoneme_loss"
_SCORES = ("val_cer", "val_wer", "val_ssim", "val_utmos")
_LANGUAGES, _LISTS = "val_languages", ("val_cer_list", "val_wer_list")
_KNOWN_OUTPUTS = {*_AUDIO_LOSSES, _PHONEME_LOSS, *_SCORES, _LANGUAGES, *_LISTS, similarity.SCORED_ROWS, *replies.COUNTS}


class EmttsFamily(Family):
    @staticmethod
    def matches(model: object) -> bool:
        # By name, since importing the class needs NeMo's TTS extras.
        return any(f"{base.__module__}.{base.__name__}" in STOCK_EMTTS_TARGETS for base in type(model).__mro__)

    def utterances(self, batch: Any) -> int:
        return len(batch["text_lens"])

    def unsupported_loss_reason(self) -> str | None:
        return None

    def loss_terms(self) -> list[LossTerm]:
        return [
            LossTerm(_AUDIO_TERM, Denominator.ELEMENTS),
            LossTerm(_PHONEME_TERM, Denominator.ELEMENTS, is_optional=True),
        ]

    @contextmanager
    def hook_losses(self, listener: LossListener) -> Iterator[None]:
        def reporting(name: str, compute: Callable[..., tuple[Tensor, Tensor]], *args: Any, **kwargs: Any) -> Any:
            loss, mask = compute(*args, **kwargs)
            # NeMo's main branch averages over a narrower mask when it is given one, and still returns the wide one.
            narrower = kwargs.get("agent_mask_target", kwargs.get("custom_mask"))
            listener(name, loss, (mask if narrower is None else _intersect(mask, narrower)).sum())
            return loss, mask

        with ExitStack() as stack:
            for name in (_AUDIO_TERM, _PHONEME_TERM):
                watched = functools.partial(reporting, name, getattr(self.model, name))
                stack.enter_context(overridden(self.model, name, watched))
            yield

    def scorer(self, prefix: str) -> Scorer:
        if prefix != "val":
            raise unsupported(f"{type(self.model).__name__} reports metrics only in validation")
        return EmttsScorer(self, prefix)


def _intersect(mask: Tensor, steps: Tensor) -> Tensor:
    """`mask & steps`, for a `[batch, codebooks, time]` mask. `steps` is `[batch, time]` once cut or padded to fit."""
    steps = pad(steps.bool(), (0, mask.shape[-1] - steps.shape[1]))
    return mask.bool() & steps[:, None]


class EmttsScorer(Scorer):
    """Losses are weighted by their frames or phonemes, and scores such as CER by their utterances."""

    def add(self, totals: Totals, output: Mapping[str, Any], batch: Any) -> None:
        if unknown := output.keys() - _KNOWN_OUTPUTS:
            raise self.unknown_output(min(unknown))
        utterances, counts = self.family.utterances(batch), self.pop_counts()
        totals.add(UTTERANCES, utterances)
        values = {name: value for name, value in output.items() if value is not None}
        if _PHONEME_LOSS in values:  # It has its own denominator, so take it out of the total until the end.
            totals.add(_PHONEME_LOSS, values[_PHONEME_LOSS], int(counts[_PHONEME_TERM]))
            values["val_loss"] = values["val_loss"] - self.model.phoneme_loss_weight * values[_PHONEME_LOSS]
        # NeMo leaves out an utterance that Whisper fails on.
        scored = len(values[_LANGUAGES]) if _LANGUAGES in values else utterances
        for names, weight in ((_AUDIO_LOSSES, int(counts[_AUDIO_TERM])), (_SCORES, scored)):
            for name in values.keys() & names:
                rows = values.get(similarity.SCORED_ROWS, weight) if name == similarity.SCORE else weight
                totals.add(name, values[name], rows)
        for name in values.keys() & replies.COUNTS:
            totals.add(name, values[name])
        for name in values.keys() & _LISTS:
            for language, score in zip(values[_LANGUAGES], values[name], strict=True):
                totals.add(f"{name}/{language}", score)

    def whole_set_output(self, totals: Totals) -> dict[str, Any]:
        means = {name: totals.mean(name) for name in (*_AUDIO_LOSSES, _PHONEME_LOSS, *_SCORES) if name in totals}
        if _PHONEME_LOSS in means:
            means["val_loss"] = means["val_loss"] + self.model.phoneme_loss_weight * means[_PHONEME_LOSS]
        output: dict[str, Any] = {name: self.for_logging(mean) for name, mean in means.items()}
        output |= {name: int(totals.sums[name]) for name in replies.COUNTS if name in totals}
        # Sorted, because each language is a collective and the ranks must log them in the same order.
        languages = sorted(name.partition("/")[2] for name in totals.sums if name.startswith(f"{_LISTS[0]}/"))
        if languages:
            output[_LANGUAGES] = languages
            for name in _LISTS:
                output[name] = [float(self.for_logging(totals.mean(f"{name}/{language}"))) for language in languages]
        self._warn_of_missing_scores(totals)
        return output

    def _warn_of_missing_scores(self, totals: Totals) -> None:
        utterances = int(totals.sums[UTTERANCES])
        for name in _SCORES:
            if name in totals and totals.weights[name] < utterances:
                logging.warning(
                    f"ExactEvaluation: {name.replace('_', '/', 1)} covers only {totals.weights[name]:.0f} of "
                    f"{utterances} utterances, because the model could not score the others."
                )
