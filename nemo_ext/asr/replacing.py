"""What a class in the table of replacements must be able to do, and swapping one into a model."""

from typing import Any, Self

from omegaconf import OmegaConf
from torch.nn import Module

from nemo_ext.replacements import Options, Replacement


class ReplacesStock:
    """Takes over from a module that is already built: stock's, or one of its own class."""

    @classmethod
    def running_options(cls, module: Any, configured: Options) -> Options:
        """The options that describe `module` as it runs, which a script may have changed without telling its config."""
        return configured

    @classmethod
    def replacing(cls, module: Any, options: Options) -> Self:
        """A module with `options`, and with the weights, device, dtype and mode of `module`, which stays usable."""
        raise NotImplementedError

    @classmethod
    def why_no_gain(cls, module: Any, model: Any) -> str | None:
        """Why ours would only run stock's code in the place of `module` in `model`, if it would."""
        return None

    def connect(self, model: Any) -> None:
        """Take from `model` what its constructor would have given this module."""

    def check_against(self, stock: Any) -> None:
        """Raise AssertionError if this and `stock` differ on a small input, on their device.

        Weights, gradients, statistics and modes are left as they were. The caller isolates the generators.
        """
        raise NotImplementedError


def build_replacement(model: Module, replacement: Replacement, changes: Options) -> Any:
    """Our module for the one in `model`, which is left as it is. `changes` are options to set on top of its own."""
    old, our_class = getattr(model, replacement.attribute), replacement.our_class()
    if isinstance(old, our_class) and not changes:
        return old
    options = our_class.running_options(old, _configured_options(old, model, replacement)) | changes
    new = our_class.replacing(old, options)
    new._cfg = OmegaConf.create({"_target_": replacement.target, **options})
    return new


def install(model: Module, replacement: Replacement, module: Any) -> None:
    setattr(model, replacement.attribute, module)
    module.connect(model)


def _configured_options(module: Module, model: Module, replacement: Replacement) -> Options:
    config: Any = getattr(module, "_cfg", None) or getattr(model, "cfg", {}).get(replacement.config_key) or {}
    if OmegaConf.is_config(config):
        config = OmegaConf.to_container(config, resolve=True)
    options = {**config, **(config.get("params") or {})}  # Old checkpoints have `cls` and `params`.
    return {name: value for name, value in options.items() if name not in ("_target_", "cls", "params")}
