"""What the variable does in scripts that never run a Trainer. `_nemo_ext_finder` calls it only while that is set.

These functions run in the middle of NeMo's import, so they import nothing of NeMo's.
"""

import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from nemo_ext.callbacks.switch.choices import VARIABLE, choices_from_environment
from nemo_ext.plumbing import idle


def expect_a_run(nemo_core: ModuleType) -> None:
    """Refuse a misspelt name before a model is loaded, and say at exit if the switch found nothing to act on."""
    if choices_from_environment() is not None:
        idle.expect(
            VARIABLE,
            f"{VARIABLE} did nothing: the script ended without running a Trainer or calling `transcribe`. "
            'If it runs its model in another way, call nemo_ext.accelerate(model, modules="all").',
        )


def hook_transcription(transcription: ModuleType) -> None:
    """Every model's `transcribe` goes through this one public method."""
    stock: Callable[..., Iterator[Any]] = transcription.TranscriptionMixin.transcribe_generator

    @functools.wraps(stock)
    def transcribe_generator(model: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        if (choices := choices_from_environment()) is not None:
            from nemo_ext.callbacks.switch.callback import accelerate_transcription

            accelerate_transcription(model, choices)
        return stock(model, *args, **kwargs)

    transcription.TranscriptionMixin.transcribe_generator = transcribe_generator
