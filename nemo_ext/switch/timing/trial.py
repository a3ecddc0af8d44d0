"""The feature `timing`: which modules are timed, which of them go back to stock's, and the table that says so."""

from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from nemo_ext.ops.activation_budget import format_bytes, free_bytes
from nemo_ext.replacements import REPLACEMENTS
from nemo_ext.switch.choices import Choices
from nemo_ext.switch.guard import Swappable, summary
from nemo_ext.switch.outcomes import inform
from nemo_ext.switch.swap import keep_stock, places
from nemo_ext.switch.timing import measure
from nemo_ext.switch.timing.calls import Call, start_recording, stop_recording

STEPS = 2
_SLOWER = 0.95  # A module counts as slower only below this speed-up, which allows for noise.
_HEADROOM = 4  # A later batch may be twice as long, and attention and the joint grow with the square.


class Trial:
    """Records the switched modules' calls in the first training steps, and then times the largest of each.

    No rank waits for another: one that goes back to stock's module still meets the others in the same collectives.
    """

    def __init__(self, model: Any, choices: Choices) -> None:
        self._model, self._choices, self._steps_left = model, choices, STEPS
        self.places = {
            module: (holder, place)
            for row in REPLACEMENTS
            for holder, place in places(model, row)
            if isinstance(module := getattr(holder, place.attribute, None), Swappable) and module.is_switched
        }
        self._largest: dict[Any, Call | None] = dict.fromkeys(self.places)

    def before_step(self) -> None:
        """Nothing is recorded between steps, because validation's calls have no backward pass to time."""
        for module, call in self._largest.items():
            start_recording(module, call)

    def after_step(self) -> None:
        """The timing runs here, while the step's activations are free."""
        self._largest = {module: stop_recording(module) for module in self._largest}
        self._steps_left -= 1
        if self._steps_left:
            return
        lines = [f"nemo_ext, timed against stock on the larger of the first {STEPS} batches:"]
        for module, (holder, place) in self.places.items():
            with isolate_rng(include_cuda=torch.cuda.is_initialized()):
                try:
                    stays, reason = self._decide(place.feature, module, self._largest.pop(module))
                except torch.OutOfMemoryError:
                    stays, reason = True, "not timed: stock's does not fit in memory"
                except Exception as error:  # The job has run so far, so nothing here may stop it.
                    stays, reason = True, f"not timed: {summary(error)}"
            lines.append(f"  {place.feature:<12}  {'stays' if stays else 'goes back':<9}  {reason}")
            if not stays:
                keep_stock(holder, place)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()  # Stock's blocks have sizes that the job would not reuse.
        inform("\n".join(lines))

    def close(self) -> None:
        for module in self.places:
            stop_recording(module)

    def _decide(self, feature: str, module: Any, call: Call | None) -> tuple[bool, str]:
        """Whether our module stays, and the figures behind that."""
        if call is None:
            return True, "not timed: no call so far ran our code with stock's result"
        # A hook that was added after the call would see the timed calls too.
        companions = [call.attributes["loss"]] if feature == "joint" else []
        if reason := module.guard.unsupported_reason(module, *companions):
            return True, f"not timed: {reason}"
        if (fitting := measure.fitting_rows(feature, module, call)) is None:
            return True, "not timed: stock's may not fit in memory"
        result = measure.compare(feature, module, fitting)
        rows, all_rows = len(fitting.example), len(call.example)
        caveats = [f"on {rows} of {all_rows} rows"] if rows < all_rows else []
        if getattr(module, "activation_budget", None) is not None:
            caveats.append("without its budget")
        figures = _describe(result, *caveats)
        if result.speed_up >= _SLOWER:
            return True, figures
        reason = self._reason_to_keep_slower(feature, result, call, all_rows / rows)
        return (True, f"{figures}; {reason}") if reason else (False, figures)

    def _reason_to_keep_slower(self, feature: str, result: measure.Result, call: Call, scale: float) -> str | None:
        """`scale` is the whole call's size over that of the part that was timed."""
        if feature in self._choices.required or self._choices.options.get(feature):
            return "it was asked for"
        if torch.are_deterministic_algorithms_enabled():
            return "a deterministic run may not depend on a timing"
        free = free_bytes(call.example.device) - _missing_optimizer_bytes(self._model)
        stock_may_not_fit = _HEADROOM * scale * result.stock.kept_bytes > free
        saves_memory = result.ours.kept_bytes < result.stock.kept_bytes
        return "the job needs the memory" if stock_may_not_fit and saves_memory else None


def _missing_optimizer_bytes(model: Any) -> int:
    """Adam's two moments for weights that have had no update yet, as under gradient accumulation or `GradScaler`."""
    updated = {weight for optimizer in model.trainer.optimizers for weight in optimizer.state}
    return 2 * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad and weight not in updated)


def _describe(result: measure.Result, *caveats: str) -> str:
    stock, ours, remark = result
    text = f"{result.speed_up:.2f}× as fast: {ours.seconds * 1e3:.1f} ms for stock's {stock.seconds * 1e3:.1f}"
    if stock.kept_bytes:
        text += f"; keeps {format_bytes(round(ours.kept_bytes))} for stock's {format_bytes(round(stock.kept_bytes))}"
    remarks = ", ".join(filter(None, (remark, *caveats)))
    return f"{text} ({remarks})" if remarks else text
