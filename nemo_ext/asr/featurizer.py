"""The `featurizer` inside `FusedMelPreprocessor`.

Nothing derived from the window or the filterbank is cached, so loaded and edited values always take effect.
"""

import random
from typing import Any, Self

import torch
from nemo.collections.asr.parts.preprocessing.features import FilterbankFeatures
from torch import Tensor

from nemo_ext.asr.common import NormalizingModule
from nemo_ext.attributes import overridden
from nemo_ext.ops.arguments import checked_lengths, generator_or_global
from nemo_ext.ops.log_mel import as_float32, log_mel
from nemo_ext.ops.log_mel.reference import LogMelOptions, spectrogram
from nemo_ext.switch.checks import front_end
from nemo_ext.switch.guard import Swappable
from nemo_ext.switch.watch import is_foreign


class FusedFilterbankFeatures(Swappable, NormalizingModule, FilterbankFeatures):
    """Stock's featurizer, with its attributes and its two buffers, running on the fused op."""

    window: Tensor
    fb: Tensor
    sample_rate: int
    n_fft: int
    hop_length: int
    stft_pad_amount: int | None
    preemph: float | None
    dither: float
    mag_power: float
    log_zero_guard_value: float | str
    frame_splicing: int
    nb_augmentation_prob: float
    pad_value: float
    pad_to: int | str
    _rng: random.Random | None

    checks = front_end

    @classmethod
    def convert(cls, stock: Any, rng: random.Random | None) -> Self:
        """Make `stock` one of these, in place, keeping its window and filterbank."""
        # Stock stores a `forward` bound to itself, which breaks pickling and makes a deep copy run the original.
        if not is_foreign(vars(stock).get("forward")):
            vars(stock).pop("forward", None)
        normalize = vars(stock).pop("normalize")
        stock.__class__ = cls
        window = torch.ones(stock.win_length, device=stock.fb.device) if stock.window is None else stock.window
        stock.window, stock.fb, stock.max_length = window.float(), stock.fb.float(), int(stock.max_length)
        stock.normalize, stock._rng = normalize, rng
        return stock

    def forward(
        self, x: Tensor, seq_len: Tensor, linear_spec: bool = False, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """`[batch, samples]` to `[batch, mels, frames]`, or with `linear_spec` to `[batch, bins, frames]`."""
        if self.fallback_reason(x):
            with torch.no_grad(), overridden(self, "_rng", generator_or_global(self._rng)):
                features, lengths = super().forward(as_float32(x), seq_len, linear_spec)
            return features.to(dtype), lengths
        window, options = self.window.float(), log_mel_options(self, self.normalize_kind)
        bin_limits = self._draw_narrowband(x) if self.training and self.nb_augmentation_prob > 0 else None
        if linear_spec:
            return spectrogram(as_float32(x.detach()), checked_lengths(seq_len, x), window, bin_limits, options)
        return log_mel(
            x,
            seq_len,
            window,
            self.fb.float(),
            options,
            fixed=self.fixed_statistics,
            bin_limits=bin_limits,
            dtype=dtype,
            backend=self.backend,
        )

    @torch.compiler.disable
    def _draw_narrowband(self, audio: Tensor) -> Tensor:
        rng, full = generator_or_global(self._rng), self.n_fft // 2 + 1
        limits = [self._nb_max_fft_bin if rng.random() < self.nb_augmentation_prob else full for _ in range(len(audio))]
        return torch.tensor(limits, dtype=torch.int64, device="cpu").to(audio.device, non_blocking=True)


def log_mel_options(featurizer: FilterbankFeatures, normalize_kind: int) -> LogMelOptions:
    """Read on every call: `transcribe` and streaming change `dither` and `pad_to` as they go."""
    exact_pad, guard, pads_to_max = (
        featurizer.stft_pad_amount,
        featurizer.log_zero_guard_value,
        featurizer.pad_to == "max",
    )
    return LogMelOptions(
        n_fft=featurizer.n_fft,
        hop=featurizer.hop_length,
        pad=featurizer.n_fft // 2 if exact_pad is None else exact_pad,
        dropped_tail=0 if featurizer.preemph is None else exact_pad or 0,
        preemph=float(featurizer.preemph or 0),
        dither=float(featurizer.dither or 0) if featurizer.training else 0.0,
        power=float(featurizer.mag_power),
        log=bool(featurizer.log),
        clamp=featurizer.log_zero_guard_type == "clamp",
        guard=getattr(torch.finfo(torch.float32), guard) if isinstance(guard, str) else float(guard),
        splicing=max(featurizer.frame_splicing, 1),
        normalize=normalize_kind,
        pad_value=float(featurizer.pad_value),
        pad_to=1 if pads_to_max else max(int(featurizer.pad_to), 1),
        min_frames=featurizer.max_length if pads_to_max else 0,
    )
