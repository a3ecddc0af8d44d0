"""Splitting the time of real steps among the parts of a model."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from nemo_ext.attributes import overridden
from nemo_ext.training.prefetch.transfer import map_tensors

DATA_WAIT, FRONT_END, AUGMENTATION, ENCODER = "data wait", "front end", "augmentation", "encoder"
DECODER, LOSS, WER, OPTIMIZER, OTHER = "decoder and joint", "loss", "WER decoding", "optimizer", "other"
DECODING = "decoding"
TRAINING_PHASES = (DATA_WAIT, FRONT_END, AUGMENTATION, ENCODER, DECODER, LOSS, WER, OPTIMIZER, OTHER)
INFERENCE_PHASES = (FRONT_END, ENCODER, DECODING, OTHER)

# The phase of each module that a model may have, by its attribute.
PHASE_OF = {
    "preprocessor": FRONT_END,
    "spec_augmentation": AUGMENTATION,
    **dict.fromkeys(("encoder", "transf_encoder"), ENCODER),
    **dict.fromkeys(("decoder", "joint", "ctc_decoder", "transf_decoder", "log_softmax"), DECODER),
    **dict.fromkeys(("loss", "ctc_loss"), LOSS),
}
_SCORERS = (("wer", "update"), ("ctc_wer", "update"), ("metric", "eval"))


@dataclass
class TimedSteps:
    """One run of steps. Samples are counted where they enter the preprocessor, whatever the batch's type."""

    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    steps: int = 0
    real_samples: int = 0
    padded_samples: int = 0


class StepClock:
    """Charges every moment to the phase then running. On a GPU it waits for the stream at each change of phase."""

    def __init__(self, device: torch.device) -> None:
        self.result = TimedSteps()
        self._device = device
        self._phase: str | None = None
        self._since = 0.0

    def enter(self, phase: str | None) -> None:
        """None stops the clock."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        now = perf_counter()
        if self._phase is not None:
            self.result.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def drop_current(self) -> None:
        """Stop, without charging the phase that is running."""
        self._phase = None

    @contextmanager
    def watching(self, model: Module, *, inference: bool = False) -> Iterator[None]:
        """In training, a module's phase holds its backward pass too."""
        with ExitStack() as undo:
            for attribute, phase in PHASE_OF.items():
                module = getattr(model, attribute, None)
                if isinstance(module, Module) and (not inference or phase in INFERENCE_PHASES):
                    self._watch(module, phase, undo)
            undo.enter_context(
                model.get_submodule("preprocessor").register_forward_pre_hook(self._count, with_kwargs=True)
            )
            if inference:
                self._time_method(model, "_transcribe_output_processing", DECODING, undo)
            else:
                for attribute, method in _SCORERS:
                    self._time_method(getattr(model, attribute, None), method, WER, undo)
            yield

    def _watch(self, module: Module, phase: str, undo: ExitStack) -> None:
        callers: list[str | None] = []

        def before(_: Module, args: Any, kwargs: Any) -> None:
            callers.append(caller := self._phase)
            if caller != WER:  # WER decoding calls the decoder too, and that time stays with it.
                # The caller may have made these inputs itself, as a fused joint makes those of its loss.
                self._enter_in_backward(caller, (args, kwargs))
                self.enter(phase)

        def after(_: Module, args: Any, output: Any) -> None:
            self._enter_in_backward(phase, output)
            self.enter(callers.pop())

        undo.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        undo.enter_context(module.register_forward_hook(after))

    def _enter_in_backward(self, phase: str | None, tensors: Any) -> None:
        """Enter `phase` when a gradient reaches `tensors`. Autograd next runs the work that made them."""

        def hook(tensor: Tensor) -> Tensor:
            # Hook each tensor once. The first hook is that of the module that made it.
            node: Any = tensor.grad_fn
            if node is not None and self not in node.metadata:
                node.metadata[self] = phase
                tensor.register_hook(lambda _: self.enter(phase))
            return tensor

        map_tensors(tensors, hook)

    def _time_method(self, owner: object, name: str, phase: str, undo: ExitStack) -> None:
        method: Callable[..., Any] | None = getattr(owner, name, None)
        if method is None:
            return

        @functools.wraps(method)
        def timed(*args: Any, **kwargs: Any) -> Any:
            caller = self._phase
            self.enter(phase)
            result = method(*args, **kwargs)
            self.enter(caller)
            return result

        undo.enter_context(overridden(owner, name, timed))

    def _count(self, module: Module, args: Any, inputs: dict[str, Tensor]) -> None:
        self.result.steps += 1
        self.result.real_samples += int(inputs["length"].sum())
        self.result.padded_samples += inputs["input_signal"].numel()
