"""Sums from which means over a whole data set follow, however it was batched or sharded."""

from collections.abc import Iterable

import torch
from torch import Tensor


class Totals:
    """Named float64 sums, each with the sum of its weights."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.weights: dict[str, float] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.sums

    def add(self, name: str, value: Tensor | float, weight: float = 1.0) -> None:
        """Count `value`, a mean over `weight` things; or, with no weight, a plain count."""
        value = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
        self._add_sum(name, value * weight, weight)

    def mean(self, name: str) -> Tensor:
        return self.sums[name] / self.weights[name]

    @classmethod
    def merged(cls, parts: Iterable["Totals"]) -> "Totals":
        """Parts need not have the same names."""
        whole = cls()
        for part in parts:
            for name, value in part.sums.items():
                whole._add_sum(name, value, part.weights[name])
        return whole

    def _add_sum(self, name: str, value: Tensor, weight: float) -> None:
        self.sums[name] = self.sums[name] + value if name in self else value
        self.weights[name] = self.weights.get(name, 0.0) + weight
