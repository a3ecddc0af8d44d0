"""What a class in the table of replacements must be able to do."""

from typing import Any, Self

from nemo_ext.replacements import Options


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
