"""The base of every callback that YAML may name."""

from lightning.pytorch import Callback
from nemo.core.classes.common import Serialization


class YamlCallback(Callback, Serialization):
    """NeMo's allow-list takes a callback under `nemo.collections` only if it is also a `Serialization`."""
