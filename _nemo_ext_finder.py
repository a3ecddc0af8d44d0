"""Makes `nemo.collections.ext` importable, which is the one name this package adds to NeMo.

`nemo_ext.pth` runs this at every interpreter start, so it lives outside the package and imports nothing
until that name is asked for, unless `NEMO_EXT` is set.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

COLLECTION = "nemo.collections.ext"


class CollectionFinder:
    """A `sys.meta_path` finder, and its loader, for that one module."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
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
        sys.meta_path.append(CollectionFinder)
        if os.environ.get("NEMO_EXT", "0") not in ("", "0"):
            _watch_for_nemo()


def _watch_for_nemo() -> None:
    """Lightning tells us of each Trainer, but nothing tells us of `transcribe`."""
    from wrapt import register_post_import_hook

    startup = "nemo_ext.callbacks.switch.startup"
    register_post_import_hook(f"{startup}:expect_a_run", "nemo.core")
    register_post_import_hook(f"{startup}:hook_transcription", "nemo.collections.asr.parts.mixins.transcription")
