"""Swapping a model's modules, and running the set-ups in turn."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from nemo_ext.asr.featurizer import log_mel_options
from nemo_ext.cli.measuring.memory import peak_extra_bytes
from nemo_ext.cli.measuring.timing import keep_allocator_warm, take_turns
from nemo_ext.cli.profile.results import STOCK, Setup
from nemo_ext.cli.profile.step_clock import PHASE_OF, TimedSteps
from nemo_ext.ops.log_mel import reference
from nemo_ext.replacements import BY_FEATURE, Replacement
from nemo_ext.switch.guard import Guard
from nemo_ext.switch.swap import keep_stock, swap_module

_ROUNDING_FACTOR = 10  # times stock's own largest rounding error, which varies from batch to batch


class Swaps:
    """Each module that the switch would swap, turned on and off in place, so that one model serves every set-up."""

    def __init__(self, model: Any, rows: Iterable[Replacement]) -> None:
        self.model = model
        self.ours: dict[str, Guard] = {}  # A guard remembers that its module has been compared with stock's.
        self.unsupported: dict[str, str] = {}
        order = {attribute: index for index, attribute in enumerate(PHASE_OF)}  # in which a step runs them
        for row in sorted(rows, key=lambda row: order.get(row.attribute, len(order))):
            if reason := swap_module(model, row, {}, backward=None):
                self.unsupported[row.feature] = reason
            else:
                self.ours[row.feature] = getattr(model, row.attribute).guard
                keep_stock(model, row)

    @contextmanager
    def using(self, features: Iterable[str]) -> Iterator[None]:
        with ExitStack() as undo:
            for feature in self.ours.keys() & set(features):
                row = BY_FEATURE[feature]
                row.our_class().take_over(getattr(self.model, row.attribute))._guard = self.ours[feature]
                undo.callback(keep_stock, self.model, row)
            yield

    def feature_difference(self, audio: dict[str, Tensor], device: torch.device) -> list[str]:
        """A note on how far our front end is from stock's on the user's own audio, beside stock's own error."""
        if "front_end" not in self.ours:
            return []
        stock = self.model.preprocessor.to(device, torch.float32).eval()
        ours = BY_FEATURE["front_end"].our_class().replacing(stock, {})
        signal, length, featurizer = audio["input_signal"].float(), audio["length"], ours.featurizer
        options = log_mel_options(featurizer, featurizer.normalize_kind)
        wide = signal.double(), length, featurizer.window.double(), featurizer.fb.double()
        exact = reference.log_mel(*wide, None, None, options, torch.float64)[0]
        expected, actual = (module(input_signal=signal, length=length)[0] for module in (stock, ours))
        difference, rounding = (
            float((each[..., : expected.shape[2]] - expected).abs().max()) for each in (actual, exact)
        )
        verdict = "rounding" if difference <= _ROUNDING_FACTOR * rounding else "more than rounding; please report it"
        return [
            f"On one batch without dither, our features are at most {difference:.1e} from stock's, and stock's are "
            f"{rounding:.1e} from the same in float64. So the difference is {verdict}."
        ]


def run_rounds(
    features: list[str],
    *,
    rehearse: Callable[[list[str], Setup], object],
    run: Callable[[list[str]], TimedSteps],
    rounds: int,
    device: torch.device,
) -> dict[str, Setup]:
    """Stock, then each feature on top of those before it. Both callables take the features that are on.

    `rehearse` is a first pass of each set-up, for its memory. It is not timed, since the allocator is not yet warm.
    """
    turned_on = {name: features[:count] for count, name in enumerate([STOCK, *features])}
    setups = {name: Setup() for name in turned_on}
    with tqdm(total=(rounds + 1) * len(setups), desc="Profiling", unit="run", leave=False) as progress:
        for name, setup in setups.items():
            setup.peak_bytes = peak_extra_bytes(functools.partial(rehearse, turned_on[name], setup), device)
            progress.update()
        keep_allocator_warm()
        run([])  # fills the allocator, which the first timed pass would otherwise pay for

        def timed(name: str) -> TimedSteps:
            passes = run(turned_on[name])
            progress.update()
            return passes

        # Back and forth, so that a machine that drifts favours none.
        contenders = {name: functools.partial(timed, name) for name in setups}
        for name, passes in take_turns(contenders, rounds=rounds, back_and_forth=True).items():
            setups[name].passes = passes
    return setups
