"""Which utterances each rank trains on at each step."""

import bisect
import math
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nemo_ext.checks import check_whole, is_number, require
from nemo_ext.errors import InputError
from nemo_ext.training.ranks import rank_slice

# An automatic bucket spans 3% in length, which leaves about 1.5% of padding.
_BUCKET_SPAN = 1.03
# It grows to hold two batches: with fewer, an utterance would have the same neighbours every epoch.
_MIN_BATCHES_IN_BUCKET = 2
_MAX_BATCH_SIZE = 2**31  # Keeps the steps' bounds within 64 bits, whatever the durations.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def check_plan_options(batch_duration: float | None, num_buckets: int | None, seed: int | None) -> None:
    if batch_duration is not None:
        is_duration = is_number(batch_duration) and 0 < batch_duration < math.inf
        require(is_duration, "batch_duration", batch_duration, "seconds above 0, or null")
    if num_buckets is not None:
        check_whole("num_buckets", num_buckets, least=1)
    if seed is not None:
        check_whole("seed", seed)


class BatchPlan:
    """Batches of similar length that cover every utterance once an epoch, in equally many steps on each rank.

    Utterances are sorted into buckets, and the sorted list is cut into steps once. An epoch shuffles inside the
    buckets and reorders the steps, so the step count never changes. The one short step, if any, comes last.

    Args:
        durations: seconds of each utterance, `[utterances]`.
        batch_size: utterances in a rank's batch.
        batch_duration: instead, the most seconds in a rank's batch, padding included. A longer utterance goes alone.
        num_buckets: buckets of equal total duration; None fits them to the data, and 1 is plain shuffling.
    """

    def __init__(
        self,
        durations: ArrayLike,
        *,
        batch_size: int | None = None,
        batch_duration: float | None = None,
        num_buckets: int | None = None,
        world_size: int = 1,
    ) -> None:
        check_plan_options(batch_duration, num_buckets, None)
        if (batch_size is None) == (batch_duration is None) or (batch_size is not None and batch_size < 1):
            raise InputError("Give either a batch_size of 1 or more, or a batch_duration.")
        durations = np.asarray(durations, dtype=np.float64)
        if (bad := np.flatnonzero(~(np.isfinite(durations) & (durations >= 0)))).size:
            raise InputError(f"Utterance {bad[0]} has duration {durations[bad[0]]}; give its seconds in the manifest.")
        self.world_size = world_size
        self._batch_size, self._batch_duration = batch_size, batch_duration
        self._by_length = np.argsort(durations, kind="stable")
        ascending = durations[self._by_length]
        self._bucket_ends = (
            self._fit_buckets(ascending) if num_buckets is None else _equal_duration_buckets(ascending, num_buckets)
        )
        self._step_bounds, self._full_steps = self._cut_steps(ascending)

    def __len__(self) -> int:
        """Steps in an epoch."""
        return len(self._step_bounds) - 1

    @property
    def fingerprint(self) -> int:
        """Equal for plans that give the same batches from the same seed."""
        checksum = self.world_size
        for part in (self._by_length, np.array(self._bucket_ends, dtype=np.int64), self._step_bounds):
            checksum = zlib.crc32(part.data, checksum)
        return checksum

    def is_dummy(self, step: int, rank: int) -> bool:
        """Whether the rank has no data left at this step, and repeats another rank's utterance to keep in step."""
        return step == self._full_steps and rank >= self._step_bounds[-1] - self._step_bounds[-2]

    def weight(self, step: int, rank: int) -> float:
        """The rank's batch size over the ranks' mean batch size: 1 in a full step, and 0 for a dummy batch."""
        if step != self._full_steps:
            return 1.0
        utterances = self._by_length[self._step_bounds[-2] :]
        return self.world_size * len(rank_slice(utterances, rank, self.world_size)) / len(utterances)

    def batches(self, *, seed: int, epoch: int, rank: int = 0, first_step: int = 0) -> Iterator[list[int]]:
        """Indices of the rank's utterances at each step."""
        # Checkpoints rely on these draws, and NumPy keeps only RandomState's the same in every release.
        generator = np.random.RandomState(np.random.MT19937(np.random.SeedSequence([seed, epoch])))
        order = self._by_length.copy()
        for start, end in zip([0, *self._bucket_ends], self._bucket_ends, strict=False):
            generator.shuffle(order[start:end])
        steps = np.arange(len(self))
        steps[: self._full_steps] = _golden_ratio_permutation(self._full_steps, generator.random_sample())
        for step in steps[first_step:]:
            utterances = order[self._step_bounds[step] : self._step_bounds[step + 1]]
            yield rank_slice(utterances, rank, self.world_size).tolist() or [int(utterances[0])]

    def _batch_size_for(self, longest: float) -> int:
        """Utterances in a batch padded to `longest` seconds."""
        if self._batch_duration is None:
            assert self._batch_size is not None
            return self._batch_size
        if longest <= 0:
            return len(self._by_length)
        return max(1, int(min(self._batch_duration / longest, _MAX_BATCH_SIZE)))

    def _fit_buckets(self, ascending: NDArray[np.float64]) -> list[int]:
        """Ends of buckets that each span `_BUCKET_SPAN` in length, or more where utterances are too few."""
        ends, start, count = [], 0, len(ascending)

        def is_large_enough(last: int) -> bool:
            return last + 1 - start >= self._min_bucket_size(ascending.item(last))

        while start < count:
            # A search, because a batch by duration shrinks as the bucket takes in longer utterances.
            last = bisect.bisect_left(range(count - 1), True, lo=start, key=is_large_enough)
            longest = max(ascending[last], ascending[start] * _BUCKET_SPAN)
            start = int(np.searchsorted(ascending, longest, side="right"))
            if count - start < self._min_bucket_size(ascending[-1]):
                start = count
            ends.append(start)
        return ends

    def _min_bucket_size(self, longest: float) -> int:
        return _MIN_BATCHES_IN_BUCKET * self._batch_size_for(longest)

    def _cut_steps(self, ascending: NDArray[np.float64]) -> tuple[NDArray[np.int64], int]:
        """Where steps begin and end in the sorted list, `[steps + 1]`, and how many of them are full."""
        bounds, position = [np.zeros(1, dtype=np.int64)], 0
        for end in self._bucket_ends:  # What a bucket leaves over joins the next one's first step.
            stride = self._batch_size_for(ascending[end - 1]) * self.world_size
            bounds.append(np.arange(position + stride, end + 1, stride, dtype=np.int64))
            position += stride * len(bounds[-1])
        full_steps = sum(map(len, bounds)) - 1
        if position < len(ascending):
            bounds.append(np.array([len(ascending)], dtype=np.int64))
        return np.concatenate(bounds), full_steps


def _golden_ratio_permutation(count: int, start: float) -> NDArray[np.intp]:
    """A low-discrepancy permutation of `range(count)`: any few consecutive values cover the whole range.

    A shuffle has runs of only short or only long batches, and models learned less from it.
    """
    positions = (start + np.arange(count) * _GOLDEN_RATIO) % 1
    return positions.argsort(kind="stable").argsort(kind="stable")


def _equal_duration_buckets(ascending: NDArray[np.float64], num_buckets: int) -> list[int]:
    """Ends of buckets that hold equally much audio."""
    if not len(ascending):
        return []
    elapsed = np.cumsum(ascending)
    marks = np.linspace(0, elapsed[-1], min(num_buckets, len(ascending)) + 1)[1:-1]
    return sorted({*(np.searchsorted(elapsed, marks) + 1).tolist(), len(ascending)})
