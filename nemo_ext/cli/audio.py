"""Loading an utterance as NeMo's datasets do."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import soundfile
import torch
from nemo.collections.asr.parts.preprocessing.segment import AudioSegment
from torch import Tensor

from nemo_ext.errors import InputError
from nemo_ext.training.manifests.manifest import Utterance


def load_audio(utterance: Utterance, sample_rate: int, channel_selector: Any = None, *, trim: bool = False) -> Tensor:
    """Float32 `[samples]` at `sample_rate`. Channels are averaged unless `channel_selector` picks one."""
    files = [str(path) for path in utterance.recordings]
    try:
        samples = AudioSegment.from_file(
            files if utterance.other_channels else files[0],
            target_sr=sample_rate,
            offset=utterance.offset,
            duration=utterance.duration,
            trim=trim,
            channel_selector="average" if channel_selector is None else channel_selector,
        ).samples
    except Exception as error:  # libsndfile, librosa and NeMo each raise their own
        _check_header(utterance)
        raise _unreadable(utterance, str(error)) from None
    if samples.ndim != 1 or not len(samples) or not np.isfinite(samples).all():
        _check_header(utterance)
        raise _unreadable(utterance, "it has no samples, samples that are not finite, or several selected channels")
    return torch.from_numpy(samples).float()


def with_readable_audio(utterances: Iterable[Utterance]) -> Iterator[Utterance]:
    """Check each file's header before NeMo's loader meets it, whose errors name no manifest line."""
    for utterance in utterances:
        _check_header(utterance)
        yield utterance


def valid_features(preprocessor: torch.nn.Module, audio: Tensor, name: str) -> Tensor:
    """`[mels, frames]` without padding. `name` is the recording's, for the error if they are not finite."""
    features, lengths = preprocessor(input_signal=audio[None], length=torch.tensor([len(audio)], device=audio.device))
    valid: Tensor = features[0, :, : int(lengths)]
    if not valid.isfinite().all():
        peak = float(audio.abs().max())
        fix = "check model.preprocessor" if peak <= 2**15 else f"its samples reach {peak:.1g}, so scale them to ±1"
        raise InputError(f"{name} gives features that are not finite; {fix}.")
    return valid


def name_of(utterance: Utterance) -> str:
    return f"{utterance.origin}{utterance.origin and ': '}{utterance.audio}"


def _check_header(utterance: Utterance) -> None:
    try:
        seconds = min(soundfile.info(bytes(path)).duration for path in utterance.recordings)
    except soundfile.SoundFileError as error:
        cause = getattr(error, "error_string", str(error)).rstrip(".")
        raise _unreadable(utterance, f"{cause}; use WAV, FLAC, OGG or MP3") from None
    if utterance.offset >= seconds:
        raise _unreadable(utterance, f"it ends at {seconds:.2f} s, before offset {utterance.offset:g}")


def _unreadable(utterance: Utterance, cause: str) -> InputError:
    return InputError(f"{utterance.origin}{utterance.origin and ': '}cannot load {utterance.audio}: {cause}.")
