"""Recognising the NeMo whose methods the lean ones stand in for.

A changed method can keep its signature, and a stand-in would silently undo the change. So the source is compared.
"""

import functools
import hashlib
import inspect

from nemo_ext.tts import stock

# Those that the lean ones no longer call, or whose results they reshape.
BYPASSED = (
    "process_batch",
    "join_embeddings_temporally",
    "stack_codes",
    "_process_predictions",
    "_sample_audio_codes",
)
_DIGESTS = {"11081e5ca76e669b"}  # NeMo 3.0.0


@functools.cache
def is_known(methods: tuple[str, ...]) -> bool:
    try:
        return source_digest(methods) in _DIGESTS
    except (AttributeError, OSError, TypeError):
        return False


def source_digest(methods: tuple[str, ...]) -> str:
    parts = [
        getattr(stock.EasyMagpieTTSModel, name) for name in (*methods, *BYPASSED, "forward", "_predict_phoneme_tokens")
    ]
    parts += [
        stock.magpietts_modules,
        stock.transformer_2501,
        inspect.getmodule(stock.transformer_2501.PositionwiseConvFF),
    ]
    words = " ".join(inspect.getsource(part) for part in parts).split()
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]
