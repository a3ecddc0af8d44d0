"""The keys that we add to a batch, and whether a batch needs the codec."""

from collections.abc import Mapping
from typing import Any

from nemo_ext.tts.options import Config, conditions_on_user_speech

Batch = Mapping[str, Any]

USER_TURNS = "user_audio_turn_splitted"  # [turns, samples]
USER_TURN_LENGTHS = "user_audio_turn_splitted_lens"  # [turns]
USER_TURN_PLACES = "user_audio_turn_splitted_indices"  # [turns, 3]: row, start sample, end sample
USER_TURN_CODES = "user_turn_codes"  # [turns, codebooks, frames]: the cached turns, with `_lens` and `_indices` too
# The context of rows that have no cached one, in a batch where others do: [rows, samples], with `_lens` and `_rows`.
UNCACHED_CONTEXT = "uncached_context_audio"
# [batch, 2]: whether a row starts, and whether it ends, in the middle of an agent's turn. Absent if none does.
CROPPED_TURNS = "cropped_turns"


def holds_user_turn(batch: Batch, key: str = USER_TURNS) -> bool:
    turns = batch.get(key)
    return turns is not None and turns.numel() > 0


def needs_codec(batch: Batch, config: Config) -> bool:
    # Test for missing codes rather than for audio, since a multi-turn batch may carry both.
    if batch.get("audio_codes") is None or batch.get("context_audio_codes") is None or UNCACHED_CONTEXT in batch:
        return True
    return conditions_on_user_speech(config) and holds_user_turn(batch)
