"""Neural types that are built once."""

from nemo.core.classes import NeuralModule
from nemo.core.neural_types import NeuralType


class CachedTypes(NeuralModule):
    """Stock builds its types anew on every call, which is a tenth of our time on a short utterance."""

    def cache_types(self) -> None:
        self._input_types, self._output_types = super().input_types, super().output_types

    @property
    def input_types(self) -> dict[str, NeuralType]:
        return self._input_types

    @property
    def output_types(self) -> dict[str, NeuralType]:
        return self._output_types
