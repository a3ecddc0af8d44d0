"""What the losses of NeMo's models divide by, which is what a batch's share of a larger mean depends on."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from nemo.collections.asr.losses import CTCLoss
from nemo.collections.asr.models import EncDecCTCModel, EncDecRNNTModel
from torch import Tensor, nn

TOKEN_MEAN, SUM, UTTERANCE_MEAN = "mean_volume", "sum", "mean_batch"
EMTTS_AUDIO_LOSS, EMTTS_PHONEME_LOSS = "compute_loss", "compute_phoneme_loss"


def is_ctc_or_transducer(model: nn.Module) -> bool:
    """Hybrid and TDT models are transducers. A batch is audio, audio lengths, tokens and token lengths."""
    return isinstance(model, (EncDecCTCModel, EncDecRNNTModel))


def is_emtts(model: nn.Module) -> bool:
    # By name, since importing the class needs NeMo's TTS extras.
    return any(
        (base.__module__, base.__name__) == ("nemo.collections.tts.models.easy_magpietts", "EasyMagpieTTSModel")
        for base in type(model).__mro__
    )


def loss_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Of a CTC model or a transducer, by attribute name."""
    return {name: getattr(model, name) for name in ("loss", "ctc_loss") if hasattr(model, name)}


def reduction_of(loss: Any) -> str | None:
    return loss.config_reduction if isinstance(loss, CTCLoss) else getattr(loss, "reduction", None)


def why_not_a_known_reduction(model: nn.Module) -> str | None:
    for name, loss in loss_modules(model).items():
        if reduction_of(loss) not in (UTTERANCE_MEAN, TOKEN_MEAN, SUM, "mean"):
            return f"its `{name}` has reduction {reduction_of(loss)!r}, not mean_batch, mean_volume, mean or sum"
    return None


def watch_emtts_losses(model: nn.Module, listener: Callable[[str, Tensor, Tensor], None], undo: ExitStack) -> None:
    """Until `undo` closes, tell `listener` each loss's name, its value, and the count that it is a mean over."""

    def watched(name: str, compute: Callable[..., tuple[Tensor, Tensor]], *args: Any, **kwargs: Any) -> Any:
        loss, mask = compute(*args, **kwargs)
        listener(name, loss, mask.sum())
        return loss, mask

    for name in (EMTTS_AUDIO_LOSS, EMTTS_PHONEME_LOSS):
        override(model, name, functools.partial(watched, name, getattr(model, name)), undo)


def override(owner: object, name: str, value: Any, undo: ExitStack) -> None:
    """Set a plain attribute until `undo` closes."""
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name)
    attributes[name] = value
