"""The feature `timing`: which modules are timed, which of them go back to stock's, and the table that says so."""

from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from nemo_ext.ops.activation_budget import format_bytes, free_bytes
from nemo_ext.replacements import REPLACEMENTS
from nemo_ext.switch.choices import Choices
from nemo_ext.switch.guard import StandsIn
from nemo_ext.switch.outcomes import inform
from nemo_ext.switch.swap import keep_stock, places
from nemo_ext.switch.timing import contest
from nemo_ext.switch.timing.calls import Call, start_recording, stop_recording

STEPS = 2
_SLOWER = 0.95  # Above this, the difference may be noise.
_HEADROOM = 4  # A later batch may be twice as long, and attention and the joint grow with the square.


class Trial:
    """It records the switched modules' calls during the first steps, and then repeats the largest of each.

    No rank waits for another: one that goes back to stock's module still meets the others in the same collectives.
    """

    def __init__(self, model: Any, choices: Choices) -> None:
        self._choices, self._steps_left = choices, STEPS
        self.entrants = [
            (module, holder, place)
            for row in REPLACEMENTS
            for holder, place in places(model, row)
            if isinstance(module := getattr(holder, place.attribute, None), StandsIn) and module.is_switched
        ]
        for module, *_ in self.entrants:
            start_recording(module)

    def after_step(self) -> None:
        """Between two steps the activations are free, and the optimizer's state exists."""
        self._steps_left -= 1
        if self._steps_left:
            return
        lines = [f"nemo_ext, timed against stock on the larger of the first {STEPS} batches:"]
        for module, holder, place in self.entrants:
            stays, reason = self._judge(place.feature, module, stop_recording(module))
            lines.append(f"  {place.feature:<12}  {'stays' if stays else 'goes back':<9}  {reason}")
            if not stays:
                keep_stock(holder, place)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # The job's allocations have other sizes than stock's.
        inform("\n".join(lines))

    def close(self) -> None:
        for module, *_ in self.entrants:
            stop_recording(module)

    def _judge(self, feature: str, module: Any, call: Call | None) -> tuple[bool, str]:
        """Whether ours stays, and the figures behind that."""
        if call is None:
            return True, "not timed: no call so far ran our code with stock's result"
        if (fitting := contest.fitting_rows(feature, module, call)) is None:
            return True, "not timed: stock's may not fit in memory"
        with isolate_rng(include_cuda=call.example.is_cuda):
            try:
                result = contest.compare(feature, module, fitting)
            except torch.OutOfMemoryError:
                return True, "not timed: stock's does not fit in memory"
            except Exception as error:  # The job has run so far, so nothing here may stop it.
                return True, f"not timed: {type(error).__name__}: {' '.join(str(error).split()):.200}"
        rows, all_rows = len(fitting.example), len(call.example)
        has_budget = getattr(module, "activation_budget", None) is not None
        figures = _describe(
            result, f"on {rows} of {all_rows} rows" * (rows < all_rows), "without its budget" * has_budget
        )
        if result.speed_up >= _SLOWER:
            return True, figures
        excuse = self._why_it_stays(feature, result, call, all_rows / rows)
        return (True, f"{figures}; {excuse}") if excuse else (False, figures)

    def _why_it_stays(self, feature: str, result: contest.Result, call: Call, scale: float) -> str | None:
        """Although it is slower."""
        if feature in self._choices.required or self._choices.options.get(feature):
            return "it was asked for"
        if torch.are_deterministic_algorithms_enabled():
            return "a deterministic run may not depend on a timing"
        is_short = _HEADROOM * scale * result.stock.kept_bytes > free_bytes(call.example.device)
        return "the job needs the memory" if is_short and result.ours.kept_bytes < result.stock.kept_bytes else None


def _describe(result: contest.Result, *caveats: str) -> str:
    stock, ours, remark = result
    text = f"{result.speed_up:.2f}× as fast: {ours.seconds * 1e3:.1f} ms for stock's {stock.seconds * 1e3:.1f}"
    if stock.kept_bytes:
        text += f"; keeps {format_bytes(round(ours.kept_bytes))} for stock's {format_bytes(round(stock.kept_bytes))}"
    remarks = ", ".join(filter(None, (remark, *caveats)))
    return f"{text} ({remarks})" if remarks else text
