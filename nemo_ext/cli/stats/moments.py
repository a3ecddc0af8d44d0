"""The mean and deviation of each mel bin over a whole dataset."""

import functools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from nemo_ext.asr.preprocessor import FusedMelPreprocessor
from nemo_ext.cli.audio import valid_features
from nemo_ext.cli.clips import Clip
from nemo_ext.ops.normalize.options import EPSILON

_CHUNK_FRAMES = 10_000


@dataclass(frozen=True)
class Moments:
    """Float64 `[mels]` means and sums of squares around them. They add exactly as their frames would (Chan et al.)."""

    frames: int = 0
    mean: Any = 0.0
    squares: Any = 0.0

    @classmethod
    def of(cls, features: np.ndarray) -> "Moments":
        mean = features.mean(axis=1, dtype=np.float64)
        return cls(features.shape[1], mean, np.square(features - mean[:, None]).sum(axis=1))

    def __add__(self, other: "Moments") -> "Moments":
        frames, gap = self.frames + other.frames, other.mean - self.mean
        share = other.frames / max(frames, 1)
        return Moments(frames, self.mean + gap * share, self.squares + other.squares + gap**2 * self.frames * share)

    @property
    def deviation(self) -> np.ndarray:
        """Never 0, since the front end divides by it."""
        return np.maximum(np.sqrt(self.squares / (self.frames - 1)), EPSILON)


def moments_of_each(clips: Iterable[Clip], preprocessor: FusedMelPreprocessor, *, workers: int) -> Iterator[Moments]:
    """In order, so that the sum does not depend on `workers`, and with two utterances a worker in flight at most.

    Threads are enough: decoding, resampling and the kernel all release the GIL.
    """
    measure = functools.partial(_measure, preprocessor)
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Moments]] = deque()
        for clip in clips:
            pending.append(pool.submit(measure, clip))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _measure(preprocessor: FusedMelPreprocessor, clip: Clip) -> Moments:
    valid = valid_features(preprocessor, clip.load(), clip.name).numpy()
    starts = range(0, valid.shape[1], _CHUNK_FRAMES)
    return sum((Moments.of(valid[:, start : start + _CHUNK_FRAMES]) for start in starts), Moments())
