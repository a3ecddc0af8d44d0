"""Modules that have moved, under the paths that users' pickles and installed entry points still hold."""

import inspect
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old path, with today's module. None is for a part of a pickled callback whose attributes have changed too:
# its classes and functions open as `_StandIn`s.
MOVED = {
    "nemo_ext.callbacks.bucketing.bookmark": None,
    "nemo_ext.callbacks.bucketing.loss_weights": None,
    "nemo_ext.callbacks.exact_evaluation": None,
    "nemo_ext.callbacks.fast_front_end": "nemo_ext.switch.callbacks",
    "nemo_ext.callbacks.from_environment": "nemo_ext.switch.from_environment",  # The entry point.
    "nemo_ext.callbacks.length_bucketing": None,
    "nemo_ext.callbacks.offload_auxiliary_models": None,
    "nemo_ext.callbacks.prefetch": None,
    "nemo_ext.callbacks.spec_augment_schedule": "nemo_ext.training.spec_augment_schedule",
    "nemo_ext.callbacks.switch.callback": None,
    "nemo_ext.callbacks.switch.choices": None,
    "nemo_ext.callbacks.switch.unused": None,
    "nemo_ext.data.prefetcher": "nemo_ext.training.prefetch.prefetcher",
    "nemo_ext.offload.manager": None,
}


class MovedModuleFinder:
    """A `sys.meta_path` finder and loader for the old paths. Their parent packages import as empty ones."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_package = name.startswith("nemo_ext.") and any(old.startswith(f"{name}.") for old in MOVED)
        if not (is_package or name in MOVED):
            return None
        return ModuleSpec(name, cls, is_package=is_package)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        if today := MOVED.get(module.__name__):
            sys.modules[module.__name__] = import_module(today)
        elif module.__name__ in MOVED:
            vars(module)["__getattr__"] = _stand_in_for


class _StandIn:
    """An old class, while it is unpickled. A callback becomes today's, built anew from its options.

    The rest of a callback's state belonged to one run, so any other class only holds its attributes until then.
    """

    def __init__(self, *_: Any, **__: Any) -> None:  # Unpickling does not call this.
        raise TypeError(f"{type(self).__name__} is at this path only for old pickles; import from nemo_ext itself.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        callback_class = getattr(import_module("nemo_ext"), type(self).__name__, None)
        if callback_class is None:
            vars(self).update(state)
            return
        options = {name: state[name] for name in inspect.signature(callback_class).parameters if name in state}
        options |= state.get("_switches", {})  # OffloadAuxiliaryModels
        options |= state["_choices"].named if "_choices" in state else {}  # Accelerate
        self.__class__ = callback_class
        callback_class.__init__(self, **options)


def _stand_in_for(name: str) -> type:
    if name.startswith("__"):  # `inspect` and `warnings` look for attributes such as `__file__` in every module.
        raise AttributeError(name)
    return type(name, (_StandIn,), {})
