"""The base of our modules, and their choice at each call between our code and stock's."""

import copy
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar, Self, TypeVar

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from nemo.utils import logging
from torch import Tensor, nn
from torch.autograd import forward_ad
from wrapt import FunctionWrapper

from nemo_ext.checks import check_names
from nemo_ext.errors import InputError
from nemo_ext.ops.backend import check_backend
from nemo_ext.ops.custom_op import is_exporting
from nemo_ext.replacements import Options
from nemo_ext.switch.first_call import swap_lock
from nemo_ext.switch.outcomes import inform
from nemo_ext.switch.watch import Watch, full_name, has_global_hooks

Module = TypeVar("Module", bound=nn.Module)

EXPORT = "an exported graph must run without this package"
NOTHING_TO_GAIN = "one utterance at a time has no padding to skip"
_MOST_COMPARISONS = 16


class Guard:
    """Decides whether a module may run our code. It decides again when the script changes what stock's code reads.

    Args:
        checks: the module in `switch.checks` that knows what this one serves, and compares it with stock.
        stock_class: the class that the switch replaced, and that the module is saved as. None if the user named ours.
    """

    def __init__(self, checks: Any, stock_class: type | None = None) -> None:
        self.checks, self.stock_class = checks, stock_class
        self.was_called = False
        self.refusal: str | None = None  # A reason to run stock's code for good.
        self.notes: dict[str, Any] = {}  # The module's state between calls. It is never saved.
        self.watch = Watch({})
        self._watched: tuple[Any, ...] = ()
        self._unsupported: str | None = None
        self._verdicts: dict[Hashable, str | None] = {}
        self._logged: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def unsupported_reason(self, module: Any, *companions: Any) -> str | None:
        """A reason that shows without running the module. `companions`, such as a joint's loss, are watched too."""
        if has_global_hooks():
            return "a global module hook is registered, which ours would not call"
        if self._watched != (module, *companions) or self.watch.has_changed():
            watch = self.checks.watch(module, *companions)
            self._unsupported = watch.customisation or self.checks.unsupported_reason(module, watch, *companions)
            self._watched, self.watch = (module, *companions), watch
        return self.refusal or self._unsupported

    def mismatch(self, device: torch.device, backward: bool) -> str | None:
        """How the module differs from stock's, if it does. Call `unsupported_reason` first.

        They are compared once for each structure, device and direction.
        For a class that the user named, only the plain torch definition is compared: kernels have their own probes.
        """
        module, signature = self._watched[0], self.watch.signature
        backend = getattr(module, "backend", "torch") if self.stock_class else "torch"
        backward, place = backward and self.stock_class is not None, None if backend == "torch" else (device, backend)
        for key in ((signature, place, True), (signature, place, backward)):
            if key in self._verdicts:
                return self._verdicts[key]
        if device.type == "meta":
            return None
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return "it cannot be compared with stock's while a CUDA graph is captured"
        if len(self._verdicts) >= _MOST_COMPARISONS:
            return "the script keeps changing its settings"
        if self.stock_class and not self._verdicts:
            inform(f"nemo_ext: comparing {type(module).__name__} with stock's; a first run also compiles kernels.")
        try:
            with swap_lock, _isolated(device), torch.set_grad_enabled(backward):
                self.checks.compare(*self._watched, watch=self.watch, device=device, backend=backend)
            verdict = None
        except (torch.OutOfMemoryError, MemoryError):
            return "memory ran out while it was compared with stock's"
        except Exception as error:  # Stock would run this job, so nothing here may stop it.
            if isinstance(error, InputError) and backend not in ("auto", "torch"):
                raise  # It was asked for by name.
            outcome = "differs from stock's" if isinstance(error, AssertionError) else "does not work here"
            verdict = f"it {outcome} ({summary(error)})"
        self._verdicts[key] = verdict
        return verdict

    def trust(self, module: Any, *companions: Any) -> None:
        """Skip the comparison of the plain torch definition, until the script changes something."""
        self._verdicts = {(self.checks.watch(module, *companions).signature, None, True): None}

    def log_once(self, message: str, level: int = logging.WARNING) -> None:
        if message not in self._logged:
            self._logged.add(message)
            inform(f"nemo_ext: {message}", level)


class Swappable:
    """A subclass of a stock module that can take one over in place, and runs stock's code wherever ours would differ.

    A module that the switch swapped is *switched*: it is stock's in every respect, and is copied and saved as stock's.
    One that the user named, by `_target_` or `accelerate`, has the differences and the options that its page lists.
    """

    checks: Any
    OWN_ATTRIBUTES: ClassVar[tuple[str, ...]] = ("backend",)
    IS_ALWAYS_COMPARED: ClassVar[bool] = False  # Otherwise only while it is switched.
    backend = "auto"
    _guard: Guard | None
    _unchecked_stock_forward: Any

    @classmethod
    def check_options(cls, options: Options) -> None:
        """Raise InputError for a bad name or value."""
        check_names(cls.__name__, options, [name for name in cls.OWN_ATTRIBUTES if not name.startswith("_")])
        check_backend(options.get("backend", "auto"))

    @classmethod
    def take_over(cls, module: Any) -> Self:
        """Make a stock module a switched one of this class. Nothing that stock's code reads changes."""
        vars(module)["_guard"] = Guard(cls.checks, type(module))
        module.__class__ = cls
        return module

    @classmethod
    def replacing(cls, module: Any, options: Options) -> Self:
        """A second module with the weights of `module`, for running the two side by side."""
        twin = shallow_copy(module)
        if next(twin.parameters(), None) is None:  # `make_own` changes the children of a front end.
            twin._modules = {name: shallow_copy(child) for name, child in twin._modules.items()}
        if not isinstance(twin, Swappable):
            twin = cls.take_over(twin)
        twin.make_own()
        twin.set_options(options)
        return twin

    def set_options(self, options: Options) -> None:
        self.check_options(options)
        vars(self).update({name: options[name] for name in self.OWN_ATTRIBUTES if name in options})

    def running_options(self, configured: Options) -> Options:
        """The options that a script has changed on the module and not in the config."""
        own = (name for name in self.OWN_ATTRIBUTES if not name.startswith("_"))
        return {name: getattr(self, name) for name in own if getattr(self, name) != getattr(type(self), name)}

    def note(self) -> str:
        """A remark for this module's row of the log's table."""
        return ""

    def make_own(self) -> None:
        """Stop being switched, and become what the `_target_` line would have built."""
        vars(self)["_guard"] = Guard(self.checks)

    def go_back(self) -> None:
        """Undo `take_over`."""
        stock_class: Any = self.guard.stock_class
        for name in ("_guard", "_last_typecheck", *self.OWN_ATTRIBUTES):
            vars(self).pop(name, None)
        self.__class__ = stock_class

    @property
    def guard(self) -> Guard:
        if vars(self).get("_guard") is None:
            vars(self)["_guard"] = Guard(self.checks)
        return vars(self)["_guard"]

    @property
    def is_switched(self) -> bool:
        guard = self.__dict__.get("_guard")
        return guard is not None and guard.stock_class is not None

    def __prepare_scriptable__(self) -> Any:
        if self.is_switched:
            return stock_twin(self)
        return getattr(super(), "__prepare_scriptable__", lambda: self)()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.is_switched:
            return super().__reduce_ex__(protocol)
        stock = stock_twin(self)
        return object.__new__, (type(stock),), stock.__getstate__()

    def fallback_reason(self, example: Tensor, *companions: Any, has_no_gain: bool = False) -> str | None:
        """Why this call must run stock's code, if it must. The log gets each reason once."""
        if torch.compiler.is_compiling():
            return "the script compiles it" if self.compiles_as_stock() else None
        self.guard.was_called = True
        reason = self._call_reason(example, has_no_gain) or self.guard.unsupported_reason(self, *companions)
        if reason is None and (self.is_switched or self.IS_ALWAYS_COMPARED):
            reason = self.guard.mismatch(example.device, torch.is_grad_enabled())
        return self.report(reason or self.checks.kernel_failure(self, example.device))

    def stock_forward(self, **inputs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return super().forward(**inputs)  # type: ignore[misc]
        _note_compiling(self)
        return self._unchecked_stock_forward(**inputs)

    def compiles_as_stock(self) -> bool:
        """Whether a switched module is being compiled. The script then gets stock's graph, with no graph break."""
        if not torch.compiler.is_compiling():
            return False
        _note_compiling(self)
        return self.is_switched

    def report(self, reason: str | None) -> str | None:
        """Log a reason for running stock's code, once, and return it."""
        if reason and not torch.compiler.is_compiling():
            self.guard.was_called = True
            level = logging.INFO if reason == NOTHING_TO_GAIN else logging.WARNING
            self.guard.log_once(f"{type(self).__name__} runs stock's code, because {reason}.", level)
        return reason

    def _call_reason(self, example: Tensor, has_no_gain: bool) -> str | None:
        if reason := transform_reason():
            return reason
        if getattr(self, "_is_replica", False):
            return "DataParallel copies it at every step"
        if not self.is_switched:
            return None
        if is_exporting():
            return EXPORT
        if type(example) not in (Tensor, nn.Parameter):
            return f"its input is a {full_name(type(example))}"
        return NOTHING_TO_GAIN if has_no_gain else None


def summary(error: Exception) -> str:
    """One short line for the log."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def transform_reason() -> str | None:
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return "it is called under a torch.func transform or forward-mode differentiation" if is_transformed else None


def shallow_copy(module: Module) -> Module:
    """A module of the same class with the same children, tensors and hooks, in dictionaries of its own."""
    new = object.__new__(type(module))
    state = {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}
    vars(new).update({name: copy.copy(each) if isinstance(each, dict | set) else each for name, each in state.items()})
    return new


def isolated_copy(module: Module, dtype: torch.dtype | None = None) -> Module:
    """A copy that can run without the job noticing, in at least `dtype`.

    Its weights share the memory of the original's where they can. It has its own gradients and running statistics,
    joins no collective, and registers no tensor with NeMo's `AccessMixin`.
    """

    def detached(tensor: Tensor, copy: bool) -> Tensor:
        wide = torch.promote_types(tensor.dtype, dtype) if dtype and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(wide, copy=copy or tensor.is_inference())

    new = shallow_copy(module)
    for name, child in module._modules.items():
        new._modules[name] = None if child is None else isolated_copy(child, dtype)
    for name, weight in module._parameters.items():
        new._parameters[name] = None if weight is None else nn.Parameter(detached(weight, False), weight.requires_grad)
    for name, buffer in module._buffers.items():
        is_statistic = name not in module._non_persistent_buffers_set
        new._buffers[name] = None if buffer is None else detached(buffer, copy=is_statistic)
    if isinstance(new, nn.SyncBatchNorm):
        new.__class__ = nn.BatchNorm1d  # type: ignore[assignment]
    vars(new)["model_guid"] = __name__  # No model with this name has enabled access.
    return new


def stock_twin(module: Any) -> Any:
    """A shallow copy of one of our modules, of stock's class."""
    twin = shallow_copy(module)
    vars(twin)["_guard"] = Guard(module.checks, _stock_class(module))
    twin.go_back()
    return twin


def argument_names(kind: type) -> list[str]:
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]  # type: ignore[misc]
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def newer_arguments(stock_method: Callable[..., Any], given: Mapping[str, Any]) -> list[str]:
    """The names in `given`, which we do not know, whose values are not the installed NeMo's defaults."""
    known = inspect.signature(stock_method).parameters if given else {}
    return [
        name
        for name, value in given.items()
        if name not in known or type(value) is not type(known[name].default) or value != known[name].default
    ]


def unknown_argument_reason(stock_method: Callable[..., Any], given: Mapping[str, Any]) -> str | None:
    if given and (unknown := newer_arguments(stock_method, given)):
        return f"it does not know the argument {', '.join(unknown)}"
    return None


def refuse_newer_arguments(kind: type, stock_class: type, given: Mapping[str, Any]) -> None:
    check_names(kind.__name__, given, argument_names(stock_class) + argument_names(kind))
    if unknown := newer_arguments(stock_class.__init__, given):  # type: ignore[misc]
        raise InputError(
            f"{kind.__name__} does not know this NeMo's {', '.join(unknown)}; leave it at its default, or use "
            f"{stock_class.__name__} with NEMO_EXT=1."
        )


def _stock_class(module: Swappable) -> type:
    return next(base for base in type(module).__mro__ if base.__module__.startswith("nemo."))


@torch.compiler.assume_constant_result
def _note_compiling(module: Swappable) -> None:
    """The compiler runs this once while tracing and leaves it out of the graph, so it causes no graph break."""
    module.guard.was_called = True
    # The compiler cannot follow `super()` into NeMo's `typecheck`.
    forward = next(vars(base)["forward"] for base in _stock_class(module).__mro__ if "forward" in vars(base))
    type(module)._unchecked_stock_forward = forward.__wrapped__ if isinstance(forward, FunctionWrapper) else forward
    if module.is_switched:
        module.guard.log_once(f"{type(module).__name__} runs stock's code, because the script compiles it.")


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Keeps a comparison from the job's generators, autocast and saved-tensor hooks, such as a checkpoint's."""
    generators = isolate_rng(include_cuda=torch.cuda.is_initialized())
    generators.__enter__()
    with (
        ExitStack() as undo,
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        undo.callback(generators.__exit__, None, None, None)  # As a `with`, it would not restore after an error.
        yield
