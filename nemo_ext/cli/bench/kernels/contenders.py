"""The work that the kernel benchmarks time, done by stock NeMo and by us, through each module's own `forward`."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_ext.ops.log_mel import log_mel
from nemo_ext.ops.log_mel.reference import LogMelOptions
from nemo_ext.ops.masks import apply_masks, warp
from nemo_ext.ops.masks.sampler import MaskSampler
from nemo_ext.ops.masks.settings import MaskSettings
from nemo_ext.ops.normalize import normalize_batch
from nemo_ext.ops.normalize.options import NONE, PER_FEATURE

Step = Callable[[Tensor, Tensor], Any]

ASR_RECIPE: dict[str, Any] = {"sample_rate": 16000, "window_size": 0.025, "n_fft": 512, "features": 80, "pad_to": 0}
MASK_RECIPE: dict[str, Any] = {"freq_masks": 2, "time_masks": 10, "freq_width": 27, "time_width": 0.05}


def tts_recipe(n_fft: int) -> dict[str, Any]:
    """FastPitch's front end: `n_fft` 1024 at 22.05 kHz, or 2048 at 44.1 kHz."""
    return {
        "sample_rate": 22050 * n_fft // 1024,
        "features": 80,
        "n_fft": n_fft,
        "window_size": None,
        "window_stride": None,
        "n_window_size": n_fft,
        "n_window_stride": n_fft // 4,
        "pad_to": 1,
        "normalize": None,
        "preemph": None,
        "dither": 0.0,
        "log_zero_guard_value": 1e-5,
        "mag_power": 1.0,
    }


@dataclass(frozen=True)
class Pair:
    """The same work done both ways. `compilable` is the part of the baseline that `torch.compile` accepts."""

    baseline: Step
    ours: Step
    compilable: Step | None = None


def noise_batch(
    device: torch.device, *, rows: int = 32, seconds: float = 16, shortest: float | None = None, rate: int = 16000
) -> tuple[Tensor, Tensor]:
    """Audio and lengths. No contender's time depends on what is said."""
    audio = 0.1 * torch.randn(rows, int(seconds * rate), generator=torch.Generator().manual_seed(0))
    lengths = (torch.linspace(shortest or seconds, seconds, rows, dtype=torch.float64) * rate).long()
    return audio.masked_fill_(torch.arange(audio.shape[1]) >= lengths[:, None], 0).to(device), lengths.to(device)


class AgainstStock:
    """Builds each `Pair`, with stock NeMo's module as the baseline."""

    name = "stock NeMo"

    def __init__(self, device: torch.device, backend: str) -> None:
        self.device, self.backend = device, backend

    def front_end(self, recipe: dict[str, Any], training: bool) -> Pair:
        from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor

        from nemo_ext.asr.preprocessor import FusedMelPreprocessor

        stock = AudioToMelSpectrogramPreprocessor(**recipe).to(self.device).train(training)
        ours = FusedMelPreprocessor(**recipe, backend=self.backend).to(self.device).train(training)
        return Pair(
            lambda audio, lengths: stock(input_signal=audio, length=lengths),
            lambda audio, lengths: ours(input_signal=audio, length=lengths),
            stock.featurizer,
        )

    def normalizer(self) -> Pair:
        from nemo.collections.asr.parts.preprocessing import features as stock

        return Pair(
            lambda features, lengths: stock.normalize_batch(features, lengths, "per_feature"),
            lambda features, lengths: normalize_batch(features, lengths, "per_feature", backend=self.backend),
        )

    def spec_augment(self, *, stock_legacy: bool, our_legacy: bool, **extras: Any) -> Pair:
        from nemo.collections.asr.modules import SpectrogramAugmentation

        from nemo_ext.asr.spec_augment import FastSpecAugment

        stock = SpectrogramAugmentation(**MASK_RECIPE, use_vectorized_spec_augment=not stock_legacy)
        ours = FastSpecAugment(**MASK_RECIPE, **extras, legacy_mode=our_legacy, backend=self.backend)
        return Pair(
            lambda features, lengths: stock(input_spec=features, length=lengths),
            lambda features, lengths: ours(input_spec=features, length=lengths),
        )


class AgainstReference(AgainstStock):
    """For a machine that has torch but no NeMo. Our torch path is leaner than stock, so these ratios are lower."""

    name = "nemo_ext's plain-torch reference path, because NeMo is not installed"

    def front_end(self, recipe: dict[str, Any], training: bool) -> Pair:
        from nemo_ext.ops.log_mel import reference

        n_fft, is_asr = recipe["n_fft"], recipe is ASR_RECIPE
        options = LogMelOptions(dither=1e-5 * training, normalize=PER_FEATURE)
        if not is_asr:
            options = LogMelOptions(n_fft, n_fft // 4, n_fft // 2, preemph=0.0, power=1.0, guard=1e-5, normalize=NONE)
        window = torch.hann_window(400 if is_asr else n_fft, periodic=False, device=self.device)
        filters = triangular_filters(recipe["features"], n_fft, recipe["sample_rate"]).to(self.device)

        def baseline(audio: Tensor, lengths: Tensor) -> Any:
            return reference.log_mel(audio, lengths, window, filters, None, None, options, torch.float32)

        return Pair(
            baseline,
            lambda audio, lengths: log_mel(audio, lengths, window, filters, options, backend=self.backend),
            baseline,
        )

    def normalizer(self) -> Pair:
        return Pair(
            lambda features, lengths: normalize_batch(features, lengths, "per_feature", backend="torch"),
            lambda features, lengths: normalize_batch(features, lengths, "per_feature", backend=self.backend),
        )

    def spec_augment(self, *, stock_legacy: bool, our_legacy: bool, **extras: Any) -> Pair:
        def step(legacy_mode: bool, backend: str, **options: Any) -> Step:
            sampler = MaskSampler(MaskSettings(**MASK_RECIPE, **options, legacy_mode=legacy_mode))

            def augment(features: Tensor, lengths: Tensor) -> Tensor:
                masks, warps = sampler.draw(lengths, features.shape[1], features.shape[2], backend)
                if warps is not None:
                    features = warp(features, lengths, warps, backend)
                return apply_masks(features, lengths, masks, backend=backend)

            return augment

        return Pair(step(stock_legacy, "torch"), step(our_legacy, self.backend, **extras))


def contenders(device: torch.device, backend: str) -> AgainstStock:
    return (AgainstStock if importlib.util.find_spec("nemo") else AgainstReference)(device, backend)


def triangular_filters(mels: int, n_fft: int, sample_rate: int) -> Tensor:
    """A mel filterbank made without librosa, `[1, mels, n_fft // 2 + 1]`."""
    scale = torch.linspace(0, sample_rate / 2, n_fft // 2 + 1).div(700).log1p()
    centres = torch.linspace(0, float(scale[-1]), mels + 2)
    return (1 - (scale - centres[1:-1, None]).abs() / centres[1]).clamp(min=0).unsqueeze(0)
