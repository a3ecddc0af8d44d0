"""The fused log-mel preprocessor."""

import inspect
import random
import warnings
from typing import Any, Self

import torch
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor
from torch import Tensor

from nemo_ext.asr.featurizer import FusedFilterbankFeatures
from nemo_ext.asr.neural_types import light_typecheck
from nemo_ext.asr.not_scriptable import NotScriptable
from nemo_ext.asr.preprocessor_arguments import TAPERED_WINDOWS, arguments_for_stock
from nemo_ext.asr.preprocessor_parity import check_same_features, why_features_would_change
from nemo_ext.asr.replacing import ReplacesStock
from nemo_ext.errors import InputError
from nemo_ext.ops.option_values import plain
from nemo_ext.ops.python_rng import own_generator
from nemo_ext.replacements import Options

STOCK_ARGUMENTS = tuple(inspect.signature(AudioToMelSpectrogramPreprocessor.__init__).parameters)[1:]


class FusedMelPreprocessor(ReplacesStock, NotScriptable, AudioToMelSpectrogramPreprocessor):
    """`AudioToMelSpectrogramPreprocessor` in one fused pass, with the same arguments, state dict and results.

    Args:
        rng: for narrowband augmentation: a `random.Random`, a seed, or None to follow `seed_everything`.
        backend: `auto`, `numba`, `triton` or `torch`. One that is named and cannot run is an error.

    Example:
        features, frames = FusedMelPreprocessor(features=80)(input_signal=audio, length=samples)
    """

    def __init__(
        self,
        sample_rate: int = 16000,
        window_size: float | None = 0.02,
        window_stride: float | None = 0.01,
        n_window_size: int | None = None,
        n_window_stride: int | None = None,
        window: str | None = "hann",
        normalize: Any = "per_feature",
        n_fft: int | None = None,
        preemph: float | None = 0.97,
        features: int = 64,
        lowfreq: float = 0,
        highfreq: float | None = None,
        log: bool = True,
        log_zero_guard_type: str = "add",
        log_zero_guard_value: float | str = 2**-24,
        dither: float = 1e-5,
        pad_to: int | str = 16,
        frame_splicing: int = 1,
        exact_pad: bool = False,
        pad_value: float = 0,
        mag_power: float = 2.0,
        rng: random.Random | int | None = None,
        nb_augmentation_prob: float = 0.0,
        nb_max_freq: float = 4000,
        mel_norm: str | float | None = "slaney",
        use_torchaudio: bool = False,
        stft_exact_pad: bool = False,
        stft_conv: bool = False,
        backend: str = "auto",
    ) -> None:
        given = {name: value for name, value in locals().items() if name in STOCK_ARGUMENTS}
        arguments = arguments_for_stock(given)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Empty filters")  # ours, below, names the recipe's options
            super().__init__(**arguments)
        stock = self.featurizer
        if window in TAPERED_WINDOWS:
            # Stock builds it in the default dtype, which bf16-true changes.
            stock.window = self.torch_windows[window](self.win_length, periodic=False, dtype=torch.float32)
        stock.pad_to = plain(pad_to)
        self.featurizer: FusedFilterbankFeatures = FusedFilterbankFeatures(stock, backend, own_generator(rng))
        self._check_buffers(arguments["features"] * arguments["frame_splicing"])

    @classmethod
    def replacing(cls, module: AudioToMelSpectrogramPreprocessor, options: Options) -> Self:
        new = cls(**options)
        new.featurizer = FusedFilterbankFeatures(module.featurizer, new.featurizer.backend, new.featurizer._rng)
        new.dtype_sentinel_tensor = module.dtype_sentinel_tensor
        return new.train(module.training)

    @classmethod
    def why_no_gain(cls, module: AudioToMelSpectrogramPreprocessor, model: Any) -> str | None:
        return None if isinstance(module, cls) else why_features_would_change(module, model)

    def check_against(self, stock: AudioToMelSpectrogramPreprocessor) -> None:
        check_same_features(self, stock)

    def _check_buffers(self, features: int) -> None:
        fixed, filters = self.featurizer.fixed_statistics, self.featurizer.fb
        if fixed is not None and fixed.shape[1] % features:
            raise InputError(f"normalize: give fixed_mean and fixed_std {features} values each, not {fixed.shape[1]}.")
        if not filters.is_meta and (empty := int((filters == 0).all(dim=2).sum())):
            warnings.warn(
                f"{empty} of {filters.shape[1]} mel filters are empty, so their features are constant; "
                "lower features or highfreq, or raise n_fft.",
                stacklevel=3,
            )

    @light_typecheck
    def forward(self, input_signal: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """`[batch, samples]` and its lengths to `[batch, mels, frames]`, in the module's dtype, and its lengths."""
        return self.featurizer(input_signal, length, dtype=self.dtype_sentinel_tensor.dtype)
