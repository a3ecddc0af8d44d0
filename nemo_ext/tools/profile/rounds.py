"""Swapping a model's modules, and running the set-ups in turn."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from nemo_ext.measuring.memory import peak_extra_bytes
from nemo_ext.ops.normalize.options import ALL_FEATURES, PER_FEATURE, kind_of
from nemo_ext.replacements import BY_FEATURE, Replacement
from nemo_ext.switch.guard import Guard
from nemo_ext.switch.swap import keep_stock, swap_module
from nemo_ext.tools.profile.results import STOCK, Setup
from nemo_ext.tools.profile.step_clock import PHASE_OF, TimedSteps

_RAW_BOUND = 2e-3


class Swaps:
    """Each module that the switch would swap, turned on and off in place, so that one model serves every set-up."""

    def __init__(self, model: Any, rows: Iterable[Replacement]) -> None:
        self.model = model
        self.ours: dict[str, Guard] = {}  # A guard remembers that its module has been compared with stock's.
        self.unfit: dict[str, str] = {}
        order = {attribute: index for index, attribute in enumerate(PHASE_OF)}  # in which a step runs them
        for row in sorted(rows, key=lambda row: order.get(row.attribute, len(order))):
            if reason := swap_module(model, row, {}, backward=None):
                self.unfit[row.feature] = reason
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
        """A note on how far our front end is from stock's on the user's own audio. It spoils it for further use."""
        if "front_end" not in self.ours:
            return []
        stock = self.model.preprocessor.to(device, torch.float32).eval()
        ours = BY_FEATURE["front_end"].our_class().replacing(stock, {})
        audio = audio | {"input_signal": audio["input_signal"].float()}
        largest = {}
        for name, setting in {"normalized": stock.featurizer.normalize, "raw": None}.items():
            if name == "raw" or kind_of(setting) in (PER_FEATURE, ALL_FEATURES):
                stock.featurizer.normalize = ours.featurizer.normalize = setting
                expected = stock(**audio)[0]
                largest[name] = float((ours(**audio)[0][..., : expected.shape[2]] - expected).abs().max())
        figures = ", ".join(f"{difference:.1e} {name}" for name, difference in reversed(largest.items()))
        note = f"Largest feature difference from stock, on one batch without dither: {figures}."
        if largest.get("normalized", 0) > _RAW_BOUND >= largest["raw"]:
            note += (
                " Normalizing magnifies stock's rounding in bands that barely vary, as in upsampled telephone speech."
            )
        return [note]


def run_rounds(
    features: list[str],
    *,
    rehearse: Callable[[list[str], Setup], object],
    run: Callable[[list[str]], TimedSteps],
    rounds: int,
    device: torch.device,
) -> dict[str, Setup]:
    """Stock, then each feature on top of those before it. Both callables take the features that are on.

    `rehearse` is not timed, because measuring its memory empties the allocator.
    """
    turned_on = {name: features[:count] for count, name in enumerate([STOCK, *features])}
    setups = {name: Setup() for name in turned_on}
    with tqdm(total=(rounds + 1) * len(setups), desc="Profiling", unit="run", leave=False) as progress:
        for name, setup in setups.items():
            setup.peak_bytes = peak_extra_bytes(functools.partial(rehearse, turned_on[name], setup), device)
            progress.update()
        run([])  # refills the allocator, which the first timed pass would otherwise pay for
        for index in range(rounds):
            # Back and forth, so that a machine that drifts favours none.
            for name in reversed(setups) if index % 2 else setups:
                setups[name].passes.append(run(turned_on[name]))
                progress.update()
    return setups
