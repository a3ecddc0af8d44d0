"""What an encoder's step computes and keeps on a CPU. None of it depends on the machine."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nemo.collections.asr.modules import ConformerEncoder
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from nemo_ext.cli.bench.encoder.measure import Batch, backward, forward
from nemo_ext.cli.measuring.tally import MATRIX_PRODUCTS, Tally


@dataclass(frozen=True)
class StepCounts:
    """The FLOPs are those of torch's products and convolutions, without the numba kernels'."""

    flops: int
    bytes_kept: int


def count_step(encoder: ConformerEncoder, batch: Batch) -> StepCounts:
    forward(encoder, Batch(batch.features[..., :32], batch.lengths.clamp(max=32)))  # A first call checks the module.
    with Tally() as tally:
        encoded = forward(encoder.train(), batch)
        kept = tally.bytes_alive()
        backward(encoder, encoded)
    return StepCounts(sum(launch.flops for launch in tally.launches), kept)


class _ProductRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, Callable[[], object]] = {}
        self.repeats: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in MATRIX_PRODUCTS:
            shapes = f"{func} {[(each.shape, each.stride()) for each in args]}"
            self.repeats[shapes] += 1
            if shapes not in self.calls:
                operands, options = tree_map(_copied, (args, kwargs or {}))
                self.calls[shapes] = functools.partial(func, *operands, **options)
        return func(*args, **(kwargs or {}))


def _copied(value: object) -> object:
    return value.detach().clone() if isinstance(value, Tensor) else value


def products_of(work: Callable[[], object]) -> Callable[[], None]:
    """A function that repeats the matrix products of `work` and nothing else, on one set of operands for each shape."""
    with _ProductRecorder() as recorder:
        work()

    def repeat() -> None:
        for shapes in recorder.repeats.elements():
            recorder.calls[shapes]()

    return repeat
