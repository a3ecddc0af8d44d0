"""Leaving torch's CPU generator where stock's dropouts would. The loader shuffles with it, so its position matters."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.cpu_tools.simd import inlined, kernel

# The generator is MT19937 (Matsumoto and Nishimura, 1998). Torch saves its 32-bit words as int64, after three others.
_WORDS, _MIDDLE, _MATRIX, _HEADER = 624, 397, 0x9908B0DF, 3


def must_draw_as_stock(device: torch.device, backend: str) -> bool:
    """A GPU has a generator of its own, and Triton takes CPU tensors only to stand in for one."""
    return device.type == "cpu" and backend != "triton"


@contextmanager
def in_place_of(dropouts: Sequence[int], uniforms: int = 0) -> Iterator[None]:
    """The block draws from a stream of its own. Then the generator advances as stock's code would have advanced it.

    Args:
        dropouts: the cells of each dropout that stock would have drawn. With none, the block draws as it is.
        uniforms: the other float32 numbers that stock would have drawn, in place of the block's.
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
        for_a_call, for_a_cell = _words_of_a_dropout()
        skip(generator, for_a_call * len(dropouts) + for_a_cell * sum(dropouts) + uniforms)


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
    """Each twist is worth `_WORDS` draws. No loop reads what it has just written, so each becomes vector code."""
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
def _words_of_a_dropout() -> tuple[int, int]:
    """For each call and for each cell. Torch takes one seed where it uses MKL, and else a double for each cell."""
    stream, taken = _draw_words(torch.Generator().manual_seed(0), 64).tolist(), []
    for cells in (8, 9):
        generator = torch.Generator().manual_seed(0)
        torch.empty(cells, dtype=torch.float32, device="cpu").bernoulli_(0.5, generator=generator)
        taken.append(stream.index(int(_draw_words(generator, 1))))
    return taken[0] - 8 * (taken[1] - taken[0]), taken[1] - taken[0]
