"""The settings of the log-mel front end, and the shapes that follow from them."""

from typing import NamedTuple

import torch

from nemo_ext.ops.normalize.options import NONE


class LogMelOptions(NamedTuple):
    """Flat scalars, so that they can be an operator's arguments and a cache key.

    Attributes:
        pad: zeros imagined on each side of the audio; `n_fft // 2` centres the frames.
        dropped_tail: samples at each row's end that count as padding. Stock drops `pad` of them when `exact_pad`
            meets pre-emphasis, and trained models expect it.
        guard: added before the logarithm, or with `clamp` its floor.
        splicing: copies of the features to stack, which is what stock's `frame_splicing` amounts to.
        normalize: a kind from `normalize.options`.
        pad_to: the frame count is rounded up to a multiple of this, and to at least `min_frames`.
    """

    n_fft: int = 512
    hop: int = 160
    pad: int = 256
    dropped_tail: int = 0
    preemph: float = 0.97
    dither: float = 0.0
    power: float = 2.0
    log: bool = True
    clamp: bool = False
    guard: float = 2.0**-24
    splicing: int = 1
    normalize: int = NONE
    pad_value: float = 0.0
    pad_to: int = 1
    min_frames: int = 0

    @property
    def length_offset(self) -> int:
        """A row of n samples has `(n + length_offset) // hop` valid frames, one fewer than the STFT yields."""
        return 2 * self.pad - self.n_fft

    def stft_frames(self, samples: int) -> int:
        return max((samples + self.length_offset) // self.hop + 1, 0) if samples else 0

    def padded(self, frames: int) -> int:
        rounded = (frames + self.pad_to - 1) // self.pad_to * self.pad_to
        # Not max(): a trace would freeze its choice.
        return (rounded + self.min_frames + abs(rounded - self.min_frames)) // 2 if self.min_frames else rounded

    def output_frames(self, samples: int) -> int:
        return self.padded(self.stft_frames(samples))


def dither_seed(device: torch.device, generator: torch.Generator | None) -> torch.Tensor:
    """One draw seeds a kernel's noise. It stays a tensor, so that a replayed CUDA graph draws a new one."""
    return torch.randint(2**62, (1,), dtype=torch.int64, device=device, generator=generator)
