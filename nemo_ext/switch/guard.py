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
from nemo_ext.ops.custom_op import is_exporting
from nemo_ext.replacements import Options
from nemo_ext.switch.first_call import one_thread
from nemo_ext.switch.outcomes import inform
from nemo_ext.switch.watch import Watch, full_name, has_global_hooks

Module = TypeVar("Module", bound=nn.Module)

EXPORT = "an exported graph must run without this package"
NOTHING_TO_GAIN = "one utterance at a time has no padding to skip"
_MOST_COMPARISONS = 16


class Guard:
    """One module's standing decision, which holds until the script changes something that stock's code reads.

    Args:
        checks: the module in `switch.checks` that knows what this one serves, and compares it with stock.
        stock_class: what the switch swapped out, and the module is saved as. None if the user asked for our class.
    """

    def __init__(self, checks: Any, stock_class: type | None = None) -> None:
        self.checks, self.stock_class = checks, stock_class
        self.was_called = False
        self.refusal: str | None = None  # A reason that lasts.
        self.notes: dict[str, Any] = {}  # What the module keeps between calls, and no saved copy needs.
        self.watch = Watch({})
        self._watched: tuple[Any, ...] = ()
        self._unsupported: str | None = None
        self._verdicts: dict[Hashable, str | None] = {}
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def unsupported_reason(self, module: Any, *companions: Any) -> str | None:
        """What shows without running anything. `companions` are watched with the module, as a joint's loss is."""
        if has_global_hooks():
            return "a global module hook is registered, which ours would not call"
        if self._watched != (module, *companions) or self.watch.has_changed():
            watch = self.checks.watch(module, *companions)
            self._unsupported = watch.customisation or self.checks.unsupported_reason(module, watch, *companions)
            self._watched, self.watch = (module, *companions), watch
        return self.refusal or self._unsupported

    def mismatch(self, device: torch.device, backward: bool) -> str | None:
        """Compare with stock, once for each structure, device and direction. Call `unsupported_reason` first.

        For a class that the user named, only the plain definition is compared: its kernels have their own probes.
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
            with one_thread, _isolated(device), torch.set_grad_enabled(backward):
                self.checks.compare(*self._watched, watch=self.watch, device=device, backend=backend)
            verdict = None
        except (torch.OutOfMemoryError, MemoryError):
            return "memory ran out while it was compared with stock's, which says nothing against it"
        except Exception as error:  # Stock would run this job, so nothing here may stop it.
            if isinstance(error, InputError) and backend not in ("auto", "torch"):
                raise  # It was asked for by name.
            outcome = "differs from stock's" if isinstance(error, AssertionError) else "does not work here"
            verdict = f"it {outcome} ({summary(error)})"
        self._verdicts[key] = verdict
        return verdict

    def trust(self, module: Any, *companions: Any) -> None:
        """Spare it the comparison of its plain definition, until something changes."""
        self._verdicts = {(self.checks.watch(module, *companions).signature, None, True): None}

    def say_once(self, message: str, level: int = logging.WARNING) -> None:
        if message not in self._said:
            self._said.add(message)
            inform(f"nemo_ext: {message}", level)


class StandsIn:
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
        raise NotImplementedError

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
        if not isinstance(twin, StandsIn):
            twin = cls.take_over(twin)
        twin.make_own()
        twin.set_options(options)
        return twin

    def set_options(self, options: Options) -> None:
        self.check_options(options)
        vars(self).update({name: options[name] for name in self.OWN_ATTRIBUTES if name in options})

    def running_options(self, configured: Options) -> Options:
        """What a script has changed without telling the config."""
        own = (name for name in self.OWN_ATTRIBUTES if not name.startswith("_"))
        return {name: getattr(self, name) for name in own if getattr(self, name) != getattr(type(self), name)}

    def note(self) -> str:
        """For the log's table."""
        return ""

    def make_own(self) -> None:
        """Become what the `_target_` line would have built."""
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

    def fallback_reason(self, example: Tensor, *companions: Any, is_too_small: bool = False) -> str | None:
        """Why this call must run stock's code, if it must. The log gets each reason once."""
        if torch.compiler.is_compiling():
            return "the script compiles it" if self.yields_to_compiler() else None
        self.guard.was_called = True
        reason = self._call_reason(example, is_too_small) or self.guard.unsupported_reason(self, *companions)
        if reason is None and (self.is_switched or self.IS_ALWAYS_COMPARED):
            reason = self.guard.mismatch(example.device, torch.is_grad_enabled())
        return self.report(reason or self.checks.kernel_failure(self, example.device))

    def stock_forward(self, **inputs: Any) -> Any:
        if not torch.compiler.is_compiling():
            return super().forward(**inputs)  # type: ignore[misc]
        _note_compiling(self)
        return self._unchecked_stock_forward(**inputs)

    def yields_to_compiler(self) -> bool:
        """A script that compiles stock's module gets stock's graph, with no break in it."""
        if not torch.compiler.is_compiling():
            return False
        _note_compiling(self)
        return self.is_switched

    def report(self, reason: str | None) -> str | None:
        if reason and not torch.compiler.is_compiling():
            self.guard.was_called = True
            level = logging.INFO if reason == NOTHING_TO_GAIN else logging.WARNING
            self.guard.say_once(f"{type(self).__name__} runs stock's code, because {reason}.", level)
        return reason

    def _call_reason(self, example: Tensor, is_too_small: bool) -> str | None:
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
        return NOTHING_TO_GAIN if is_too_small else None


def summary(error: Exception) -> str:
    """One short line for the log."""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def transform_reason() -> str | None:
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return "it is called under a torch.func transform or forward-mode differentiation" if is_transformed else None


def shallow_copy(module: Module) -> Module:
    """A module of the same class with the same children, tensors and hooks, in tables of its own."""
    new = object.__new__(type(module))
    state = {name: value for name, value in vars(module).items() if name != "_compiled_call_impl"}
    vars(new).update({name: copy.copy(each) if isinstance(each, dict | set) else each for name, each in state.items()})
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
    """Of arguments that we do not know, those that are not at the installed NeMo's default."""
    known = inspect.signature(stock_method).parameters if given else {}
    return [
        name
        for name, value in given.items()
        if name not in known or type(value) is not type(known[name].default) or value != known[name].default
    ]


def refuse_newer_arguments(kind: type, stock_class: type, given: Mapping[str, Any]) -> None:
    check_names(kind.__name__, given, argument_names(stock_class) + argument_names(kind))
    if unknown := newer_arguments(stock_class.__init__, given):  # type: ignore[misc]
        raise InputError(
            f"{kind.__name__} does not know this NeMo's {', '.join(unknown)}; leave it at its default, or use "
            f"{stock_class.__name__} with NEMO_EXT=1."
        )


def _stock_class(module: StandsIn) -> type:
    return next(base for base in type(module).__mro__ if base.__module__.startswith("nemo."))


@torch.compiler.assume_constant_result
def _note_compiling(module: StandsIn) -> None:
    """The compiler calls this as it traces, so the graph does not break."""
    module.guard.was_called = True
    # It cannot follow `super()` into NeMo's `typecheck`.
    forward = next(vars(base)["forward"] for base in _stock_class(module).__mro__ if "forward" in vars(base))
    type(module)._unchecked_stock_forward = forward.__wrapped__ if isinstance(forward, FunctionWrapper) else forward
    if module.is_switched:
        module.guard.say_once(f"{type(module).__name__} runs stock's code, because the script compiles it.")


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Apart from the job's generators, its autocast, and a checkpoint that counts the tensors saved for backward."""
    generators = isolate_rng(include_cuda=torch.cuda.is_initialized())
    generators.__enter__()
    with (
        ExitStack() as undo,
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
    ):
        undo.callback(generators.__exit__, None, None, None)  # By itself it restores nothing after an error.
        yield
