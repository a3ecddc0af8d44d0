"""The fast SpecAugment module."""

import inspect
import random
import warnings
from typing import Any, Self

import torch
from nemo.collections.asr.modules import SpectrogramAugmentation
from torch import Tensor

from nemo_ext.asr.neural_types import light_typecheck
from nemo_ext.asr.not_scriptable import NotScriptable
from nemo_ext.asr.packed_sequences import padded_rows
from nemo_ext.asr.replacing import ReplacesStock
from nemo_ext.asr.spec_augment_parity import check_same_masks, why_masks_would_change
from nemo_ext.checks import require
from nemo_ext.ops.backend import check_backend
from nemo_ext.ops.lengths import checked_lengths
from nemo_ext.ops.masks import apply_masks, row_means, warp
from nemo_ext.ops.masks.sampler import MaskSampler
from nemo_ext.ops.masks.settings import MaskSettings
from nemo_ext.ops.option_values import check_switch, is_fill, plain
from nemo_ext.ops.python_rng import own_generator
from nemo_ext.replacements import Options

# Stock's submodule, its attribute, and the argument that set it.
_STOCK_MASK_SETTINGS = [
    *(("spec_augment", name, name) for name in ("freq_masks", "time_masks", "freq_width", "time_width", "mask_value")),
    *(("spec_cutout", name, name) for name in ("rect_masks", "rect_time", "rect_freq")),
    ("spec_augment", "use_vectorized_code", "use_vectorized_spec_augment"),
]


class FastSpecAugment(ReplacesStock, NotScriptable, SpectrogramAugmentation):
    """`SpectrogramAugmentation` in one pass. By default it masks the same cells, within each row's length.

    Symbols are those of Park et al. (2019, 2020): `freq_masks` is m_F, `freq_width` F, `time_masks` m_T, and
    `time_width` T, or p_S if it is a float.

    Args:
        rng: for cutout and legacy mode: a `random.Random`, a seed, or None to follow `seed_everything`.
        mask_value: a number, or `mean` for the mean of each utterance.
        legacy_mode: draw as NeMo's old per-example loop does; the same as `use_vectorized_spec_augment=False`.
        inplace: write into the input, unless autograd needs it.
        backend: `auto`, `numba`, `triton` or `torch`.
        sampling: `balanced` draws widths from 0 to the limit, fits them to the row, and favours no bin or frame.
        max_masked_share: the most of a row that balanced sampling may mask; 0.8 if unset.
        time_mask_rate: p_M, time masks for each frame of a row, up to `time_masks`.
        probability: the chance that an utterance is augmented at all.
        time_warp: W, the most frames by which time warp moves a point.

    Example:
        masked = FastSpecAugment(freq_masks=2, time_masks=10, time_width=0.05)(input_spec=features, length=frames)
    """

    def __init__(
        self,
        freq_masks: int = 0,
        time_masks: int = 0,
        freq_width: int = 10,
        time_width: int | float = 10,
        rect_masks: int = 0,
        rect_time: int = 5,
        rect_freq: int = 20,
        rng: random.Random | int | None = None,
        mask_value: float | str = 0.0,
        use_vectorized_spec_augment: bool = True,
        use_numba_spec_augment: bool = False,
        *,
        legacy_mode: bool = False,
        inplace: bool = False,
        backend: str = "auto",
        sampling: str = "stock",
        max_masked_share: float | None = None,
        time_mask_rate: float | None = None,
        probability: float = 1.0,
        time_warp: int = 0,
    ) -> None:
        super().__init__()
        del self.spec_cutout, self.spec_augment  # lambdas, which cannot be pickled
        check_switch("use_vectorized_spec_augment", use_vectorized_spec_augment)
        check_switch("use_numba_spec_augment", use_numba_spec_augment)
        check_switch("legacy_mode", legacy_mode)
        check_switch("inplace", inplace)
        if use_numba_spec_augment:
            warnings.warn("use_numba_spec_augment has no effect on FastSpecAugment; remove it.", stacklevel=2)
        require(mask_value == "mean" or is_fill(mask_value), "mask_value", mask_value, "a number or 'mean'")
        settings = MaskSettings(
            freq_masks=freq_masks,
            time_masks=time_masks,
            freq_width=freq_width,
            time_width=time_width,
            rect_masks=rect_masks,
            rect_time=rect_time,
            rect_freq=rect_freq,
            legacy_mode=bool(legacy_mode) or not use_vectorized_spec_augment,
            sampling=sampling,
            max_masked_share=max_masked_share,
            time_mask_rate=time_mask_rate,
            probability=probability,
            time_warp=time_warp,
        )
        self.sampler = MaskSampler(settings, own_generator(rng))
        self.mask_value, self.inplace, self.backend = plain(mask_value), bool(inplace), check_backend(backend)

    @classmethod
    def running_options(cls, module: SpectrogramAugmentation, configured: Options) -> Options:
        if isinstance(module, cls):
            return configured
        options, defaults = dict(configured), inspect.signature(SpectrogramAugmentation.__init__).parameters
        for part, attribute, name in _STOCK_MASK_SETTINGS:
            written = options.get(name, defaults[name].default)
            running = getattr(getattr(module, part), attribute, 0 if name.endswith("_masks") else written)
            if running != written:
                options[name] = plain(running)
        return options

    @classmethod
    def replacing(cls, module: SpectrogramAugmentation, options: Options) -> Self:
        return cls(**options).train(module.training)

    @classmethod
    def why_no_gain(cls, module: SpectrogramAugmentation, model: Any) -> str | None:
        return None if isinstance(module, cls) else why_masks_would_change(module, model)

    def check_against(self, stock: SpectrogramAugmentation, device: torch.device | None = None) -> None:
        """Neither module holds a tensor, so `device` is by default the current GPU if this process uses one."""
        uses_gpu = torch.cuda.is_initialized() and self.backend != "numba"
        check_same_masks(self, stock, device or torch.device("cuda" if uses_gpu else "cpu"))

    @light_typecheck
    def forward(self, input_spec: Tensor, length: Tensor) -> Tensor:
        """Augment `[batch, bins, frames]`, given the valid frames of each row."""
        length, settings = checked_lengths(length, input_spec), self.sampler.settings
        if input_spec.numel() == 0 or not (sum(settings.box_counts) or settings.time_warp):
            return input_spec
        masks, warps = self.sampler.draw(length, input_spec.shape[1], input_spec.shape[2], self.backend)
        fill = row_means(input_spec, length, self.backend) if self.mask_value == "mean" else float(self.mask_value)
        inplace = self.inplace
        if warps is not None:
            input_spec, inplace = warp(input_spec, length, warps, self.backend), True  # the warped copy is ours
        return apply_masks(input_spec, length, masks, fill=fill, inplace=inplace, backend=self.backend)

    def forward_packed(self, input_spec: Any) -> Any:
        """What a later NeMo calls on rows laid end to end. Inherited, it would look for stock's submodules."""
        width = input_spec.padded_length or input_spec.max_seqlen
        padded, is_valid = padded_rows(input_spec.data, input_spec.lengths, width)
        masked = self.forward(input_spec=padded.transpose(1, 2), length=input_spec.lengths)
        return input_spec.with_data(masked.transpose(1, 2)[is_valid])
