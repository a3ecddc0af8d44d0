"""The lattice's forward and backward variables in numba. A task is one row in one direction."""

import math
from typing import Any

import numpy as np

from nemo_ext.ops.cpu_tools.simd import at, fetch_and_increment, kernel, step
from nemo_ext.ops.cpu_tools.threads import as_team

_LOWEST = -1e300  # in place of -inf, whose difference from itself is NaN


@step
def _walk_rows(
    variables: np.ndarray, weights: np.ndarray, steps: np.ndarray, sizes: np.ndarray, next_task: np.ndarray
) -> None:
    while True:
        task = fetch_and_increment(at(next_task, 0))
        if task >= 2 * len(sizes):
            return
        row, direction = divmod(task, 2)
        frames, positions, first = sizes[row, 0], sizes[row, 1], sizes[row, 2]
        sign = 2 * direction - 1  # forward variables look back, and backward ones ahead
        for turn in range(frames * positions):
            place = frames * positions - 1 - turn if direction else turn
            frame, position = divmod(place, positions)
            here = first + place
            peak = max(variables[direction, here], _LOWEST)
            total = math.exp(variables[direction, here] - peak)
            for emitted in range(2):
                for slot in range(weights.shape[2]):
                    far_frame, far_position = frame + sign * steps[row, emitted, slot], position + sign * emitted
                    there = first + far_frame * positions + far_position
                    if 0 <= far_frame < frames and 0 <= far_position < positions and there != here:
                        path = variables[direction, there] + weights[min(here, there), emitted, slot]
                        if path > peak:
                            total, peak = total * math.exp(peak - path) + 1, path
                        else:
                            total += math.exp(path - peak)
            variables[direction, here] = peak + math.log(total)


_team = as_team(_walk_rows)


@kernel
def walk(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
    _team(openmp, threads, args)
