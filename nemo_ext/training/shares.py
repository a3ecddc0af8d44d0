"""Dividing a step's utterances among the ranks."""

import numpy as np
from numpy.typing import NDArray


def share_of(utterances: NDArray[np.int64], rank: int, world_size: int) -> NDArray[np.int64]:
    """The rank's run of `utterances`. Shares differ by one at most and low ranks come first, so rank 0 has some."""
    size, extra = divmod(len(utterances), world_size)
    start = rank * size + min(rank, extra)
    return utterances[start : start + size + (rank < extra)]
