"""Advancing torch's CPU generator as far as stock's dropouts would, since the loader shuffles with it afterwards."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.numba_tools import inlined, kernel

# The generator is MT19937 (Matsumoto and Nishimura, 1998). Torch saves its 32-bit words as int64, after three others.
_WORDS, _MIDDLE, _MATRIX, _HEADER = 624, 397, 0x9908B0DF, 3


def must_draw_as_stock(device: torch.device, backend: str) -> bool:
    """Only on a CPU, since a GPU has its own generator. Triton runs on CPU tensors only to simulate a GPU."""
    return device.type == "cpu" and backend != "triton"


@contextmanager
def in_place_of(dropouts: Sequence[int], uniforms: int = 0) -> Iterator[None]:
    """Run the `with` body on a forked random stream, then advance the generator as stock's code would have.

    Args:
        dropouts: the element count of each dropout that stock would have run. If empty, nothing is forked or skipped.
        uniforms: how many float32 uniform numbers stock would have drawn besides.
    """
    if not dropouts:
        yield
        return
    generator = torch.default_generator
    before = generator.get_state()
    generator.manual_seed(int(_draw_words(generator, 1)))
    try:
        yield
    finally:
        generator.set_state(before)
        per_call, per_element = _words_per_dropout()
        skip(generator, per_call * len(dropouts) + per_element * sum(dropouts) + uniforms)


def skip(generator: torch.Generator, words: int) -> None:
    """Advance by this many 32-bit draws, without making the numbers."""
    twists, remainder = divmod(words, _WORDS)
    state = generator.get_state()
    saved = state.numpy().view(np.int64)[_HEADER : _HEADER + _WORDS]
    saved[:] = _twisted(saved.astype(np.uint32), twists)
    _draw_words(generator.set_state(state), remainder)


@inlined
def _mixed(word: np.uint32, following: np.uint32) -> np.uint32:
    joined = np.uint32((word & np.uint32(0x80000000)) | (following & np.uint32(0x7FFFFFFF)))
    return np.uint32((joined >> np.uint32(1)) ^ (np.uint32(_MATRIX) if following & np.uint32(1) else np.uint32(0)))


@kernel
def _twisted(words: np.ndarray, twists: int) -> np.ndarray:
    """Each twist advances by `_WORDS` draws. It is split into loops with no close dependency, which LLVM vectorises."""
    gap = _WORDS - _MIDDLE
    for _ in range(twists):
        for index in range(gap):
            words[index] = words[index + _MIDDLE] ^ _mixed(words[index], words[index + 1])
        for index in range(_MIDDLE - 1):
            words[index + gap] = words[index] ^ _mixed(words[index + gap], words[index + gap + 1])
        words[_WORDS - 1] = words[_MIDDLE - 1] ^ _mixed(words[_WORDS - 1], words[0])
    return words


def _draw_words(generator: torch.Generator, count: int) -> Tensor:
    return torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator)


@functools.cache
def _words_per_dropout() -> tuple[int, int]:
    """How many words a dropout draws for each call, and for each element.

    It is measured, because torch draws one seed where it uses MKL, and otherwise a double for each element.
    """
    stream, taken = _draw_words(torch.Generator().manual_seed(0), 64).tolist(), []
    for cells in (8, 9):
        generator = torch.Generator().manual_seed(0)
        torch.empty(cells, dtype=torch.float32, device="cpu").bernoulli_(0.5, generator=generator)
        taken.append(stream.index(int(_draw_words(generator, 1))))
    per_element = taken[1] - taken[0]
    return taken[0] - 8 * per_element, per_element
