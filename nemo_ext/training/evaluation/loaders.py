"""Evaluation loaders that hold each utterance once, and give every rank equally many steps.

Ranks must keep in step because NeMo's encoders communicate in `forward`. A rank with nothing left gets a dummy: real
data, which the model can run, and which `is_dummy` marks to be left out of the metrics.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, Dataset, Sampler

from nemo_ext.training.loader_wrapper import LoaderWrapper, rebuilt
from nemo_ext.training.shares import share_of


class IndexedShard(LoaderWrapper):
    """One rank's part of a dataset that is read by index.

    Args:
        batch_size: None if each item of the dataset is a whole batch.
        durations: `[utterances]`, to go from longest to shortest; None keeps the dataset's order.
    """

    _real_steps = 0

    def __init__(
        self, loader: DataLoader, *, batch_size: int | None, durations: ArrayLike | None, rank: int, world_size: int
    ) -> None:
        count = len(loader.dataset)  # type: ignore[arg-type]
        order = np.arange(count) if durations is None else np.argsort(-np.asarray(durations), kind="stable")
        stride = (batch_size or 1) * world_size
        steps = [order[start : start + stride] for start in range(0, count, stride)]
        shares = [share_of(step, rank, world_size).tolist() for step in steps]
        self._real_steps = sum(map(bool, shares))
        batches = [share or [int(order[-1])] for share in shares]
        if batch_size is None:
            super().__init__(rebuilt(loader, batch_size=None, sampler=[index for (index,) in batches]))
        else:
            super().__init__(rebuilt(loader, batch_sampler=batches))

    def is_dummy(self, step: int) -> bool:
        return step >= self._real_steps


class _RoundRobinSampler(Sampler[Any]):
    def __init__(
        self, batches: Callable[[], Iterable[Any]], shrink: Callable[[Any], Any], rank: int, world_size: int
    ) -> None:
        self._batches, self._shrink, self._rank, self._world_size = batches, shrink, rank, world_size
        self.dummy_step: int | None = None

    def __iter__(self) -> Iterator[Any]:
        self.dummy_step = None
        batches = iter(self._batches())
        for step in itertools.count():
            dealt = list(itertools.islice(batches, self._world_size))
            if not dealt:
                return
            if self._rank < len(dealt):
                yield dealt[self._rank]
            else:
                self.dummy_step = step
                yield self._shrink(dealt[0])


class RoundRobinShard(LoaderWrapper):
    """One rank's part of a stream of batch descriptions, which `dataset[description]` turns into batches.

    Args:
        batches: gives the whole stream. It must be finite, and the same on every rank.
        shrink: makes a dummy's description from a real one.
    """

    def __init__(
        self,
        loader: DataLoader,
        dataset: Dataset,
        batches: Callable[[], Iterable[Any]],
        shrink: Callable[[Any], Any],
        *,
        rank: int,
        world_size: int,
    ) -> None:
        sampler = _RoundRobinSampler(batches, shrink, rank, world_size)
        super().__init__(rebuilt(loader, dataset, batch_size=None, sampler=sampler))

    def is_dummy(self, step: int) -> bool:
        return step == self.loader.sampler.dummy_step


class PaddedShard(LoaderWrapper):
    """A loader that already yields this rank's part, lengthened to `steps` by repeating its last batch.

    Args:
        spare: a batch to repeat if the loader yields none.
        limited: whether `steps` may cut the loader short. If not, a loader that has more is an error.
    """

    _steps = 0
    _spare: Any = None
    _limited = False
    _real_steps: float = math.inf

    def __init__(self, loader: Iterable[Any], steps: int, *, spare: Any = None, limited: bool = False) -> None:
        super().__init__(loader)
        self._steps, self._spare, self._limited = steps, spare, limited

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        self._real_steps = math.inf
        return self._padded(iter(self.loader))

    def is_dummy(self, step: int) -> bool:
        return step >= self._real_steps

    def _padded(self, batches: Iterator[Any]) -> Iterator[Any]:
        batch, real_steps = self._spare, 0
        for batch in itertools.islice(batches, self._steps):
            real_steps += 1
            # Looked for now, since a caller that knows the length does not ask again after the last batch.
            if real_steps == self._steps and not self._limited and list(itertools.islice(batches, 1)):
                raise RuntimeError(
                    f"The evaluation loader had at most {self._steps} batches when it was counted and now has more; "
                    "make its length the same in every pass."
                )
            yield batch
        self._real_steps = real_steps
        yield from itertools.repeat(batch, self._steps - real_steps)
