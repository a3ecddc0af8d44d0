"""Noticing what a script has changed in the modules whose code we replace, cheaply enough for every step."""

import functools
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from operator import getitem
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
PEFT_STATE = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")
_GLOBAL_HOOKS = [f"_global{name}" for name in HOOKS]
_PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor, type(None))
_STOCK_PACKAGES = ("nemo", "torch", "lightning", "nemo_ext", "builtins", "contextlib")
# Torch's own bookkeeping, and what NeMo writes as it runs.
_NO_SETTINGS = {*vars(nn.Module()), "_cfg", "_guard", "_registry", "_frozen_grad_map", "model_guid"}


class Watch:
    """A record of all that the `forward` of some modules reads: settings, children, tensors' types, hooks and code.

    Which names matter is read from the installed code, so a method or an attribute that `forward` never reaches
    changes nothing.

    Args:
        roots: by name. The one named "" is ours, so its hooks and the methods that wrap its `forward` do run.
        live: names to leave out: settings that our code reads afresh at each call, and children that it calls.
        serves_peft: whether peft's classes count as stock's.

    Attributes:
        parts: the roots and the modules under them, by their dotted names.
        customisation: what among them is neither NeMo's nor torch's, if anything is.
        signature: equal for two records of modules that compute the same function of their weights.
    """

    def __init__(self, roots: Mapping[str, nn.Module], live: Collection[str] = (), serves_peft: bool = False) -> None:
        self._packages = (*_STOCK_PACKAGES, "peft") if serves_peft else _STOCK_PACKAGES
        self._values, self._tensors, self._children = _Entries(), _Entries(), _Entries()
        self._tables: list[Any] = []
        self._code: dict[type, dict[str, Any]] = {}
        self._names = {"forward", "__call__"}
        for kind in {type(module) for root in roots.values() for module in root.modules()}:
            self._code[kind] = self._read_code(kind)
        self._foreign_code = {kind: _foreign_code(kind, code, self._packages) for kind, code in self._code.items()}
        self._names -= {*live, *_NO_SETTINGS}
        self.parts = {path: part for name, root in roots.items() for path, part in self._walk(name, root)}
        self._modules = list(self.parts.values())
        self._settings = {module: self._record(module) for module in self._modules}
        self.customisation = next(filter(None, (self._customisation(*each) for each in self.parts.items())), None)
        self.signature = hash(tuple(map(self.describe, roots.values())))
        self._attributes = list(map(vars, self._modules))
        self._state = self._read()
        self._state[0] = list(map(dict, self._state[0]))
        self._next_hook, self._hooks = RemovableHandle.next_id, self._read_hooks()

    def has_changed(self) -> bool:
        """A few passes in C over flat lists, with no Python for each module."""
        try:
            if self._read() != self._state:
                return True
        except (KeyError, RuntimeError, ValueError):  # An entry is gone, or is now an array.
            return True
        if self._next_hook == RemovableHandle.next_id and not self._hooks:  # Torch numbers every hook.
            return False
        self._next_hook = RemovableHandle.next_id
        return self._read_hooks() != self._hooks

    def describe(self, module: nn.Module) -> tuple[Any, ...]:
        """The structure of a watched module, without its weights."""
        children = (self.describe(child) for child in module._modules.values() if child in self._settings)
        return (self._settings[module], *children)

    def _read(self) -> list[list[Any]]:
        types = list(map(type, self._modules)), list(map(type, self._tensors.read()))
        return [list(self._children.read()), *types, list(map(len, self._tables)), list(self._values.read())]

    def _read_hooks(self) -> list[int]:
        """The hooks' ids. The tables are looked up afresh, since scripts clear hooks by replacing them."""
        first, second, third, fourth = HOOKS  # Spelt out, the test is faster than any loop over them.
        hooked = [own for own in self._attributes if own[first] or own[second] or own[third] or own[fourth]]
        return [number for own in hooked for name in HOOKS for number in own[name]]

    def _read_code(self, kind: type) -> dict[str, Any]:
        """The methods and global functions that a call of `kind` can reach, by their full names."""
        bases = [base for base in kind.__mro__ if base is not object]
        self._tables += [vars(base) for base in bases if base is not nn.Module]
        code: dict[str, Any] = {}
        seen: set[str] = set()
        waiting = ["forward", "__call__"]
        while waiting:
            name = waiting.pop()
            for base in bases if name not in seen else ():
                if name in vars(base):
                    method = code[f"{full_name(base)}.{name}"] = self._values.add(vars(base), name)
                    waiting += self._names_in(method, code) if base is not nn.Module else ()
            seen.add(name)
        self._names |= seen
        return code

    def _names_in(self, function: Any, code: dict[str, Any]) -> Iterator[str]:
        function = _unwrap(function)[-1]
        if not inspect.isfunction(function) or _package_of(function) == "nemo_ext":
            return
        for name in _identifiers(function.__code__):
            yield name
            key = f"{function.__module__}.{name}"
            if name in function.__globals__ and key not in code and _package_of(function) == "nemo":
                value = self._values.add(function.__globals__, name)
                if inspect.isfunction(value):
                    code[key] = value
                    yield from self._names_in(value, code) if _package_of(value) == "nemo" else ()

    def _walk(self, path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        yield path, module
        for name, child in module._modules.items():
            if child is not None and (
                name in self._names or isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
            ):
                yield from self._walk(f"{path}.{name}".lstrip("."), child)

    def _record(self, module: nn.Module) -> tuple[Any, ...]:
        own = vars(module)
        self._tables.append(own)
        if module._modules or isinstance(module, nn.ModuleDict):
            self._children.add(own, "_modules")
        tensors = [
            self._tensors.add(table, name) is None for table in (module._parameters, module._buffers) for name in table
        ]
        settings = [(name, _plain(self._values.add(own, name))) for name in own if name in self._names]
        return (*map(id, self._code[type(module)].values()), *tensors, *settings)

    def _customisation(self, path: str, module: nn.Module) -> str | None:
        kind, prefix = type(module), f"{path}." if path else ""
        if path and kind.__module__.partition(".")[0] not in self._packages:
            return f"{path} is a {full_name(kind)}"
        if path and has_hooks(module):
            return f"{path} has a hook, which ours would not call as stock does"
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if type(tensor) not in _PLAIN_TENSORS:
                return f"{prefix}{name} is a {full_name(type(tensor))}"
        for name in self._names.intersection(vars(module)):
            is_method = callable(getattr(kind, name, None))
            if is_method and (path or name != "forward") and not _wraps_only(vars(module)[name], getattr(kind, name)):
                return f"{prefix}{name} has been replaced"
        return self._foreign_code[kind]


class _Entries:
    """Entries of many dictionaries, which one `map` reads."""

    def __init__(self) -> None:
        self._tables: list[Any] = []
        self._keys: list[str] = []

    def add(self, table: Mapping[str, Any], key: str) -> Any:
        self._tables.append(table)
        self._keys.append(key)
        return table[key]

    def read(self) -> Iterable[Any]:
        return map(getitem, self._tables, self._keys)


def has_hooks(module: nn.Module, kinds: Iterable[str] = HOOKS) -> bool:
    """This package's own hooks only time and count, so they are left out."""
    return any(_package_of(_unwrap(hook)[0]) != "nemo_ext" for kind in kinds for hook in vars(module)[kind].values())


def has_global_hooks() -> bool:
    return any(getattr(torch_module, name) for name in _GLOBAL_HOOKS)


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_foreign(method: Any, packages: Collection[str] = _STOCK_PACKAGES) -> bool:
    """Whether any of it, or of its decorators, was written outside NeMo, torch and this package."""
    layers = _unwrap(method)
    layers += [layer._self_wrapper for layer in layers if hasattr(layer, "_self_wrapper")]  # wrapt's proxies
    return any(callable(layer) and _package_of(layer) not in packages for layer in layers)


def _foreign_code(kind: type, code: Mapping[str, Any], packages: Collection[str]) -> str | None:
    # The `forward` of a user's subclass of ours is what has called ours.
    own = [full_name(base) for base in kind.__mro__ if base.__module__.partition(".")[0] not in packages]
    callers = [f"{base}.{name}" for base in own for name in ("forward", "__call__")]
    replaced = (name for name, value in code.items() if name not in callers and is_foreign(value, packages))
    return next((f"{name} is not stock's code" for name in replaced), None)


def _wraps_only(value: Any, method: Any) -> bool:
    """Whether it is the class's method under a stock decorator, as NeMo's featurizer makes of its `forward`."""
    layers = _unwrap(value)
    return _package_of(layers[0]) == "nemo_ext" or (len(layers) > 1 and layers[-1] is method and not is_foreign(value))


def _unwrap(method: Any) -> list[Any]:
    """The outermost decorator first, and the function itself last."""
    if isinstance(method, functools.partial):
        return _unwrap(method.func)
    method = getattr(method, "fget", None) or getattr(method, "__func__", method)
    return [method, *_unwrap(method.__wrapped__)] if hasattr(method, "__wrapped__") else [method]


def _package_of(function: Any) -> str:
    """The package whose source holds it. `functools.wraps` copies `__module__`, but not the globals."""
    if isinstance(function, functools._lru_cache_wrapper):
        return "builtins"
    return str(getattr(function, "__globals__", {}).get("__name__") or type(function).__module__).partition(".")[0]


@functools.cache
def _identifiers(code: CodeType) -> frozenset[str]:
    """The names that `code` uses. Strings are included, because `getattr` takes them."""
    strings = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    nested = (_identifiers(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(strings, *nested)


def _plain(setting: Any) -> Any:
    return repr(setting) if isinstance(setting, int | float | str | tuple | list | None) else type(setting)
