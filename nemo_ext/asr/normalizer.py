"""A preprocessor for features that were computed beforehand."""

from typing import Any

from nemo.core.classes import NeuralModule
from nemo.core.neural_types import LengthsType, MelSpectrogramType, NeuralType, VoidType
from torch import Tensor
from torch.nn import functional

from nemo_ext.asr.common import NormalizingModule, light_typecheck
from nemo_ext.asr.preprocessor import STOCK_ARGUMENTS
from nemo_ext.asr.preprocessor_arguments import checked_arguments
from nemo_ext.checks import is_whole, require
from nemo_ext.errors import InputError
from nemo_ext.ops.arguments import checked_lengths, is_real
from nemo_ext.ops.backend import check_backend
from nemo_ext.ops.normalize import normalize as normalize_rows
from nemo_ext.ops.normalize.options import FIXED, NONE

# Features made elsewhere may have a window or a scale that our front end lacks.
_FREE_TEXT = {"window", "mel_norm", "log_zero_guard_type"}


class FusedNormalizer(NormalizingModule, NeuralModule):
    """The normalizing and padding end of the mel preprocessor, with its call signature.

    Args:
        normalize: `per_feature`, `all_features`, a mapping with `fixed_mean` and `fixed_std`, or null.
        features: values in a frame; needed only for flat input.
        pad_to: round the frame count up to a multiple of this.
        pad_value: what padding becomes.
        backend: `auto`, `numba`, `triton` or `torch`.
        **audio_options: the mel preprocessor's other arguments, so that only `_target_` has to change in a recipe.
            They describe how the features were made, and do nothing here.

    Example:
        features, lengths = FusedNormalizer(pad_to=16)(input_signal=log_mels, length=frames)
    """

    def __init__(
        self,
        normalize: Any = "per_feature",
        features: int | None = None,
        pad_to: int = 0,
        pad_value: float = 0.0,
        backend: str = "auto",
        **audio_options: Any,
    ) -> None:
        super().__init__()
        if unknown := sorted(set(audio_options) - set(STOCK_ARGUMENTS)):
            raise InputError(f"FusedNormalizer has no option {', '.join(unknown)}; check the spelling.")
        require(is_whole(pad_to), "pad_to", pad_to, "a whole number")
        require(is_real(pad_value), "pad_value", pad_value, "a number")
        given = audio_options | {"features": features}
        options = checked_arguments(
            {name: given[name] for name in given.keys() - _FREE_TEXT if given[name] is not None}
        )
        self.normalize, self.backend = normalize, check_backend(backend)
        self.features, self.pad_to, self.pad_value = options.get("features"), int(pad_to), float(pad_value)
        self._sample_rate = options.get("sample_rate", 16000)

    @property
    def input_types(self) -> dict[str, NeuralType]:
        return {"input_signal": NeuralType(None, VoidType()), "length": NeuralType(("B",), LengthsType())}

    @property
    def output_types(self) -> dict[str, NeuralType]:
        return {
            "processed_signal": NeuralType(("B", "D", "T"), MelSpectrogramType()),
            "processed_length": NeuralType(("B",), LengthsType()),
        }

    @light_typecheck
    def forward(self, input_signal: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Normalize `[batch, features, frames]`, with lengths in frames.

        NeMo's models let only two axes through as `input_signal`, so this also takes `[batch, frames * features]`:
        one frame after another, with lengths in values.
        """
        length = checked_lengths(length, input_signal)
        if input_signal.dim() == 2:
            if not self.features or input_signal.shape[1] % self.features:
                raise InputError(
                    f"rows of {input_signal.shape[1]} values are not whole frames of features={self.features}; "
                    "FusedNormalizer takes features, and FusedMelPreprocessor audio."
                )
            input_signal = input_signal.unflatten(1, (-1, self.features)).transpose(1, 2)
            length = length // self.features

        kind, fixed = self.normalize_kind, self.fixed_statistics
        if kind == NONE:
            # Mean 0 and deviation 1 change nothing but the padding.
            kind, fixed = FIXED, input_signal.new_ones((2, input_signal.shape[1])).float()
            fixed[0] = 0
        elif fixed is not None:
            fixed = fixed.to(input_signal.device)
        result, _ = normalize_rows(input_signal, length, kind, fixed, self.pad_value, self.backend)
        frames = result.shape[2]
        if self.pad_to > 1:
            result = functional.pad(result, (0, -frames % self.pad_to), value=self.pad_value)
        return result, length.clamp(min=0).clamp(max=frames)
