"""Modules that have moved, under the paths that users' pickles and installed entry points still hold."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "nemo_ext.callbacks.from_environment": "nemo_ext.switch.from_environment",  # The entry point.
    "nemo_ext.data.prefetcher": "nemo_ext.training.prefetch.prefetcher",  # A pickled `Prefetcher`.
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
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = import_module(MOVED[module.__name__])
