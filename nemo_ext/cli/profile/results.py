"""The numbers of a profile. The table, the chart and the verdicts all read them from here."""

import math
import statistics
from dataclasses import dataclass, field

import torch
from scipy import stats

from nemo_ext.cli.profile.step_clock import DECODER, LOSS, OPTIMIZER, PHASE_OF, TimedSteps
from nemo_ext.replacements import BY_FEATURE

STOCK, PREFETCH, BUCKETING = "stock", "prefetch", "bucketing"
HELPS, IS_SLOWER, UNCLEAR = "helps", "is slower", "makes no clear difference"
# The options of a recipe's trainer that bear on a step's time.
TRAINER_KEYS = ("accelerator", "precision", "gradient_clip_val", "benchmark", "deterministic")
_CONFIDENCE = 0.9


@dataclass(frozen=True)
class Gain:
    """How many times as fast one set-up ran as another, with the interval that the rounds leave for it."""

    ratio: float
    low: float
    high: float

    @classmethod
    def of(cls, before: list[float], after: list[float]) -> "Gain":
        """The ratio of the means. Its error is taken within each round, which cancels the machine's drift."""
        ratio, rounds = sum(before) / sum(after), len(after)
        if rounds < 2:
            return cls(ratio, 0.0, math.inf)
        residuals = [old - ratio * new for old, new in zip(before, after, strict=True)]
        error = statistics.stdev(residuals) / math.sqrt(rounds) / statistics.mean(after)
        margin = float(stats.t.ppf((1 + _CONFIDENCE) / 2, rounds - 1)) * error
        return cls(ratio, max(ratio - margin, 0.0), ratio + margin)

    @property
    def verdict(self) -> str:
        """It uses the figures as they are printed, so that it cannot contradict them."""
        return HELPS if round(self.low, 2) > 1 else IS_SLOWER if round(self.high, 2) < 1 else UNCLEAR

    def __str__(self) -> str:
        return f"{self.ratio:.2f}×" + (f" ({self.low:.2f} to {self.high:.2f})" if self.high < math.inf else "")


@dataclass
class Setup:
    """The results of one set of features: a timed pass for each round, and the memory of a further, untimed pass."""

    passes: list[TimedSteps] = field(default_factory=list)
    peak_bytes: int | None = None
    kept_bytes: int | None = None

    @property
    def padding_share(self) -> float:
        return 1 - sum(each.real_samples for each in self.passes) / sum(each.padded_samples for each in self.passes)


@dataclass
class Profile:
    """All the results.

    Attributes:
        setups: stock first. Each later one adds a feature to the one before it, and has that feature's name.
        not_tried: the reason for each feature that was left out.
    """

    setups: dict[str, Setup]
    phases: tuple[str, ...]
    device: torch.device
    not_tried: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stock_loss_is_free: bool = False
    precision: str = "32-true"

    def milliseconds(self, name: str, *phases: str) -> float:
        """The mean time of a step in the given phases, or in all."""
        return statistics.mean(self._each_round(name, phases or self.phases))

    def gain(self, name: str, over: str) -> Gain:
        return Gain.of(self._each_round(over, self.phases), self._each_round(name, self.phases))

    def verdict(self, name: str) -> str:
        """Compares whole steps with the set-up before. It is unclear if the feature's phases moved the other way."""
        before, phases = self.before(name), acts_on(name)
        verdict = self.gain(name, before).verdict
        own_parts_gained = self.milliseconds(name, *phases) < self.milliseconds(before, *phases)
        return verdict if own_parts_gained == (verdict == HELPS) else UNCLEAR

    def before(self, name: str) -> str:
        names = list(self.setups)
        return names[names.index(name) - 1]

    def _each_round(self, name: str, phases: tuple[str, ...]) -> list[float]:
        """Milliseconds a step. Bucketing changes a step's size, so times are scaled to the audio in one of stock's."""
        stock = self.setups[STOCK].passes[0]
        step_samples = stock.real_samples / stock.steps
        return [
            1e3 * sum(each.seconds.get(phase, 0.0) for phase in phases) * step_samples / each.real_samples
            for each in self.setups[name].passes
        ]


def acts_on(feature: str) -> tuple[str, ...]:
    """The phases that a feature changes. An empty result means that it may change any."""
    if feature == OPTIMIZER:
        return (OPTIMIZER,)
    if feature not in BY_FEATURE:  # a background thread can slow any phase, and other batches change them all
        return ()
    phase = PHASE_OF.get(BY_FEATURE[feature].attribute)
    return (DECODER, LOSS) if phase == DECODER else (phase,) if phase else ()
