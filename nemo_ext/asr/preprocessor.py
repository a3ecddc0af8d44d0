"""The fused log-mel preprocessor."""

import inspect
import random
import warnings
from typing import Any

import torch
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor
from nemo.collections.asr.parts.preprocessing.features import FilterbankFeatures
from torch import Tensor

from nemo_ext.asr.common import NotScriptable, light_typecheck
from nemo_ext.asr.featurizer import FusedFilterbankFeatures, log_mel_options
from nemo_ext.asr.preprocessor_arguments import TAPERED_WINDOWS, arguments_for_stock
from nemo_ext.errors import InputError
from nemo_ext.ops.arguments import outside_reason, own_generator, plain
from nemo_ext.ops.log_mel import log_mel
from nemo_ext.ops.normalize.options import FIXED, fixed_statistics, kind_of
from nemo_ext.ops.stock_draws import must_draw_as_stock
from nemo_ext.replacements import Options
from nemo_ext.switch.checks import front_end
from nemo_ext.switch.guard import Swappable, refuse_newer_arguments, unknown_argument_reason
from nemo_ext.switch.timing.calls import record

STOCK_ARGUMENTS = tuple(inspect.signature(AudioToMelSpectrogramPreprocessor.__init__).parameters)[1:]


class FusedMelPreprocessor(Swappable, NotScriptable, AudioToMelSpectrogramPreprocessor):
    """`AudioToMelSpectrogramPreprocessor` in one fused pass, with the same arguments, state dict and results.

    Args:
        rng: for narrowband augmentation: a `random.Random`, a seed, or None to follow `seed_everything`.
        backend: `auto`, `numba`, `triton` or `torch`. One that is named and cannot run is an error.

    Example:
        features, frames = FusedMelPreprocessor(features=80)(input_signal=audio, length=samples)
    """

    checks = front_end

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
        **newer: Any,
    ) -> None:
        refuse_newer_arguments(FusedMelPreprocessor, AudioToMelSpectrogramPreprocessor, newer)
        given = {name: value for name, value in locals().items() if name in STOCK_ARGUMENTS}
        arguments = arguments_for_stock(given)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Empty filters")  # `_check_buffers` warns, and names the options
            super().__init__(**arguments)
        stock = self.featurizer
        if window in TAPERED_WINDOWS:
            # Stock builds it in the default dtype, which bf16-true changes.
            stock.window = self.torch_windows[window](self.win_length, periodic=False, dtype=torch.float32)
        stock.pad_to = plain(pad_to)
        FusedFilterbankFeatures.convert(stock, own_generator(rng))
        self.set_options({"backend": backend})
        self._check_buffers(arguments["features"] * arguments["frame_splicing"])

    def set_options(self, options: Options) -> None:
        super().set_options(options)
        if not self.is_switched and "backend" in options:
            self.featurizer.backend = options["backend"]

    def make_own(self) -> None:
        super().make_own()
        if type(self.featurizer) is FilterbankFeatures:
            seed = (getattr(self, "_cfg", None) or {}).get("rng")
            FusedFilterbankFeatures.convert(self.featurizer, own_generator(seed)).backend = self.backend

    def note(self) -> str:
        is_fixed = kind_of(self.running_featurizer.normalize) == FIXED
        return "a saved file will need nemo_ext, for the fixed statistics in normalize" if is_fixed else ""

    @property
    def running_featurizer(self) -> Any:
        """Stock's featurizer keeps a `forward` bound to itself, so a deep copy of it runs the original."""
        bound = getattr(vars(self.featurizer).get("forward"), "__wrapped__", None)
        return getattr(bound, "__self__", self.featurizer)

    def normalization(self, device: torch.device) -> tuple[int, Tensor | None]:
        """The kind of normalization that stock's featurizer is set to, and its fixed statistics."""
        setting, notes = self.running_featurizer.normalize, self.guard.notes
        if (kind := kind_of(setting)) != FIXED:
            return kind, None
        if notes.get("setting") is not setting or notes["statistics"].device != device:
            with torch.inference_mode(False):
                notes.update(statistics=fixed_statistics(setting, device), setting=setting)
        return kind, notes["statistics"]

    def fused_features(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Features from the settings and buffers of stock's featurizer, even if a cast has rounded the buffers."""
        stock, (kind, fixed) = self.running_featurizer, self.normalization(audio.device)
        window, filters = (each.to(audio.device, torch.float32) for each in (stock.window, stock.fb))
        options, dtype = log_mel_options(stock, kind), self.dtype_sentinel_tensor.dtype
        if options.dither and must_draw_as_stock(audio.device, self.backend):
            margin, (rows, samples) = stock.stft_pad_amount or 0, audio.shape
            noise = torch.randn(rows, samples + 2 * margin, dtype=torch.float32, device="cpu")
            audio = noise.narrow(1, margin, samples).mul_(options.dither).add_(audio.detach())
            options = options._replace(dither=0.0)
        return log_mel(audio, lengths, window, filters, options, fixed=fixed, dtype=dtype, backend=self.backend)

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
    def forward(self, input_signal: Tensor, length: Tensor, **newer: Any) -> tuple[Tensor, Tensor]:
        """`[batch, samples]` and its lengths to `[batch, mels, frames]`, in the module's dtype, and its lengths."""
        if self._needs_stock(input_signal, length, newer):
            return self.stock_forward(input_signal=input_signal, length=length, **newer)
        if self.is_switched:
            record(self, {"input_signal": input_signal, "length": length})
            return self.fused_features(input_signal, length)
        return self.featurizer(input_signal, length, dtype=self.dtype_sentinel_tensor.dtype)

    def _needs_stock(self, audio: Tensor, lengths: Tensor, newer: Options) -> bool:
        if reason := unknown_argument_reason(AudioToMelSpectrogramPreprocessor.forward, newer):
            return bool(self.report(reason))
        if not isinstance(self.featurizer, FusedFilterbankFeatures) and not self.is_switched:
            return bool(self.report("its featurizer has been replaced"))
        if not self.is_switched:
            return bool(self.fallback_reason(audio))
        if self.fallback_reason(audio, has_no_gain=len(audio) == 1 and not torch.is_grad_enabled()):
            return True
        stock = self.running_featurizer
        is_plain = audio.dim() == 2 and audio.is_floating_point() and lengths.shape == audio.shape[:1]
        is_served = is_plain and stock.pad_to != "max" and stock.fb.device == audio.device
        reason = None if is_served else "of its input's shape, dtype or device, or pad_to='max'"
        return bool(self.report(reason or outside_reason(lengths, audio.shape[1])))
