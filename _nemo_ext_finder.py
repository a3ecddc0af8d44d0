"""Makes `nemo.collections.ext` importable, which is the one name this package adds to NeMo.

`nemo_ext.pth` runs this at every interpreter start, so it lives outside the package and imports nothing
until that name is asked for, or NeMo is imported while `NEMO_EXT` is set.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

COLLECTION = "nemo.collections.ext"
_HOOKS = {
    "nemo.core": "expect_a_run",
    "nemo.collections.asr.modules": "hook_asr_modules",
    "nemo.collections.tts.models.easy_magpietts_inference": "hook_tts_model",
    "nemo.collections.tts.models.easy_magpietts": "hook_tts_model",
}


class CollectionFinder:
    """A `sys.meta_path` finder, and its loader, for that one module. It is first, so that it sees NeMo's import."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name == "nemo":
            _watch_nemo()
        if name != COLLECTION:
            return None
        from importlib.machinery import ModuleSpec

        return ModuleSpec(name, cls)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: "ModuleSpec") -> None:
        return None

    @staticmethod
    def exec_module(module: "ModuleType") -> None:
        from nemo_ext.collection import populate

        populate(module)


def install() -> None:
    if CollectionFinder not in sys.meta_path:
        sys.meta_path.insert(0, CollectionFinder)
    if "nemo" in sys.modules:
        _watch_nemo()


def _watch_nemo() -> None:
    """Hook NeMo's modules as they are imported, for scripts with no Trainer. Lightning's entry point covers others."""
    if not _HOOKS or os.environ.get("NEMO_EXT", "0") in ("", "0"):
        return
    try:
        from wrapt import register_post_import_hook
    except ImportError:  # NeMo needs it too, so NeMo is not installed and this import will fail.
        return
    while _HOOKS:
        module, hook = _HOOKS.popitem()
        register_post_import_hook(f"nemo_ext.switch.first_call:{hook}", module)
