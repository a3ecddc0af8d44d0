"""`recompute` and `activation_budget`: how many layers run again in the backward pass, so that a batch fits."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from nemo_ext.checks import is_whole, require
from nemo_ext.errors import InputError

Recompute = bool | Literal["auto"]

_UNITS = {"b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*")
_CGROUP = Path("/sys/fs/cgroup")
_USABLE_SHARE = 0.9  # of the free memory; the rest is allowed for fragmentation


class LayerBytes(NamedTuple):
    """What one layer keeps for the current batch's backward pass."""

    kept: int
    kept_if_recomputed: int


@dataclass(frozen=True)
class ActivationBudget:
    """The two options, validated.

    Attributes:
        recompute: every layer, none, or with "auto" just enough of them.
        limit: the bytes that "auto" may keep. None means what the device has free.

    Example:
        budget = ActivationBudget.from_options("auto", "30GiB")
        count = budget.layers_to_recompute([LayerBytes(2**31, 2**26)] * 24, torch.device("cpu"))
    """

    recompute: Recompute = False
    limit: int | None = None

    @classmethod
    def from_options(cls, recompute: object, activation_budget: object = None, prefix: str = "") -> "ActivationBudget":
        """`prefix`, such as "model.", comes before each option's name in an error."""
        is_auto = isinstance(recompute, str) and recompute.lower() == "auto"
        require(is_auto or isinstance(recompute, bool), f"{prefix}recompute", recompute, "true, false or auto")
        if activation_budget is None:
            return cls("auto" if is_auto else bool(recompute))
        if not is_auto:
            raise InputError(
                f"{prefix}activation_budget has no effect with {prefix}recompute={str(recompute).lower()}; "
                "use recompute=auto, or remove the budget."
            )
        return cls("auto", parse_bytes(f"{prefix}activation_budget", activation_budget))

    def layers_to_recompute(
        self, layers: Sequence[LayerBytes], device: torch.device, *, other_kept: int = 0, reserve: int = 0
    ) -> int:
        """How many of `layers`, from the first, to recompute. All of them, if even that does not fit.

        Args:
            other_kept: bytes that the pass will keep outside the layers. They count with or without a `limit`.
            reserve: other bytes that the step has yet to allocate, such as gradients. They count only without a
                `limit`, against the device's free memory.
        """
        if self.recompute != "auto":
            return len(layers) if self.recompute else 0
        allowed: float
        if self.limit is None:
            # The backward pass of a layer needs about as much again as the layer keeps.
            working_space = max((layer.kept for layer in layers), default=0)
            allowed = _USABLE_SHARE * free_bytes(device) - reserve - working_space
        else:
            allowed = self.limit
        kept = other_kept + sum(layer.kept for layer in layers)
        for count, layer in enumerate(layers):
            if kept <= allowed:
                return count
            kept -= layer.kept - layer.kept_if_recomputed
        return len(layers)


def parse_bytes(name: str, value: object) -> int:
    """A size such as "12MiB" or "30 GB", or a whole number of bytes. `name` is the option's, for the error."""
    size = 0
    if is_whole(value):
        size = int(value)
    elif (match := _SIZE.fullmatch(str(value).lower())) and match[2] in _UNITS:
        size = round(float(match[1]) * _UNITS[match[2]])
    # No pass fits in a few hundred bytes, so such a number must be missing its unit.
    require(size >= 1000, name, value, "a size with its unit, such as 12MiB or 30GiB")
    return size


def format_bytes(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"


def free_bytes(device: torch.device) -> float:
    """What this process could still allocate on `device`, or infinity if that is unknown. It does not sync."""
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        free, total = torch.cuda.mem_get_info(index)
        cap = total * torch.cuda.get_per_process_memory_fraction(index)
        stats = torch.cuda.memory_stats_as_nested_dict(index)
        reserved, allocated = (stats[f"{kind}_bytes"]["all"]["current"] for kind in ("reserved", "allocated"))
        return float(min(free + reserved, cap) - allocated)
    if device.type == "cpu" and (meminfo := Path("/proc/meminfo")).exists():
        available = re.search(r"MemAvailable:\s*(\d+) kB", meminfo.read_text())
        return min(int(available[1]) * 1024 if available else math.inf, _free_in_container())
    return math.inf


def _free_in_container() -> float:
    """What is left of cgroup v2's limit, which /proc/meminfo ignores. The page cache can be evicted, so it is free."""
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):  # no container, or the limit is "max"
        return math.inf
    return limit - int(used["anon"]) - int(used["shmem"])


def missing_gradient_bytes(module: torch.nn.Module) -> int:
    """The gradients that the next backward pass will allocate, for `reserve`."""
    return sum(weight.nbytes for weight in module.parameters() if weight.requires_grad and weight.grad is None)
