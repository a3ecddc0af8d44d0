"""The fast SpecAugment module."""

import dataclasses
import inspect
import random
import warnings
from typing import Any, Self

import torch
from nemo.collections.asr.modules import SpectrogramAugmentation
from nemo.collections.asr.parts.submodules.spectr_augment import SpecAugment, SpecCutout
from torch import Tensor

from nemo_ext.asr.common import NotScriptable, light_typecheck
from nemo_ext.checks import check_names, require
from nemo_ext.errors import InputError
from nemo_ext.ops.arguments import check_loose_flag, checked_lengths, is_real, outside_reason, own_generator, plain
from nemo_ext.ops.backend import check_backend
from nemo_ext.ops.masks import apply_masks, row_means, warp
from nemo_ext.ops.masks.sampler import MaskSampler
from nemo_ext.ops.masks.settings import MaskSettings
from nemo_ext.replacements import Options
from nemo_ext.switch.checks import spec_augment as spec_augment_checks
from nemo_ext.switch.guard import Swappable, argument_names, refuse_newer_arguments, unknown_argument_reason
from nemo_ext.switch.timing.calls import record
from nemo_ext.switch.watch import is_foreign

# Each argument that one of stock's submodules holds: its name, the submodule, and its attribute there.
_IN_CHILDREN = [
    *((name, "spec_augment", name) for name in ("freq_masks", "time_masks", "freq_width", "time_width", "mask_value")),
    *((name, "spec_cutout", name) for name in ("rect_masks", "rect_time", "rect_freq")),
    ("use_vectorized_spec_augment", "spec_augment", "use_vectorized_code"),
]
_SETTINGS = [field.name for field in dataclasses.fields(MaskSettings)]
_ON_THE_MODULE = ("mask_value", "backend", "inplace")
_FLAGS = ("use_vectorized_spec_augment", "use_numba_spec_augment", "legacy_mode", "inplace")


class FastSpecAugment(Swappable, NotScriptable, SpectrogramAugmentation):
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

    checks = spec_augment_checks
    OWN_ATTRIBUTES = ("backend", "inplace", "sampler", "_is_asked_to_differ")
    inplace = False
    _is_asked_to_differ = False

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
        **newer: Any,
    ) -> None:
        options = {name: value for name, value in locals().items() if name in argument_names(FastSpecAugment)}
        refuse_newer_arguments(FastSpecAugment, SpectrogramAugmentation, newer)
        super().__init__()
        self.sampler = MaskSampler(MaskSettings())
        self.make_own()
        self.set_options(options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "spec_augment"):  # Formats 1 and 2 kept the settings in the sampler alone.
            settings = vars(self.sampler.settings) | {"mask_value": state["mask_value"]}
            self.make_own()
            self.set_options(settings)

    @classmethod
    def check_options(cls, options: Options) -> None:
        check_names(cls.__name__, options, argument_names(FastSpecAugment))
        for name in _FLAGS:
            check_loose_flag(name, options.get(name))
        fill = options.get("mask_value", 0.0)
        require(fill == "mean" or is_real(fill), "mask_value", fill, "a number or 'mean'")
        check_backend(options.get("backend", "auto"))
        own_generator(options.get("rng"))
        # The module may supply the time masks and the sampling that other options need.
        needed: Options = {"time_masks": 1} | ({"sampling": "balanced"} if options.get("max_masked_share") else {})
        MaskSettings(**needed | {name: options[name] for name in _SETTINGS if name in options})

    @classmethod
    def take_over(cls, module: Any) -> Self:
        module.sampler = MaskSampler(MaskSettings())
        return super().take_over(module)

    def make_own(self) -> None:
        """Stock has a lambda for a part that is off, which cannot be pickled or given masks later."""
        super().make_own()
        for name, kind in (("spec_cutout", SpecCutout), ("spec_augment", SpecAugment)):
            if not isinstance(part := getattr(self, name, None), torch.nn.Module) and not is_foreign(part):
                setattr(self, name, kind().train(self.training))

    def set_options(self, options: Options) -> None:
        super().set_options(options)
        if options.get("use_numba_spec_augment"):
            warnings.warn("use_numba_spec_augment has no effect on FastSpecAugment; remove it.", stacklevel=3)
        if options.keys() <= {"backend", "inplace"}:
            return
        given = {name: plain(value) for name, value in options.items()}
        if "legacy_mode" in given:
            is_vectorized = given.get("use_vectorized_spec_augment", True)
            given["use_vectorized_spec_augment"] = is_vectorized and not given["legacy_mode"]
        self.sampler.settings = _settings(self.sampler.settings, self._in_children() | given)
        self._is_asked_to_differ = True
        if "rng" in options:
            self.sampler.rng = own_generator(options["rng"])
        for name, child, attribute in _IN_CHILDREN:
            if name in given:
                if not isinstance(getattr(self, child), torch.nn.Module):
                    setattr(self, child, (SpecAugment if child == "spec_augment" else SpecCutout)())
                setattr(getattr(self, child), attribute, given[name])

    def running_options(self, configured: Options) -> Options:
        defaults = inspect.signature(FastSpecAugment.__init__).parameters
        running = vars(self.current_settings()) | {name: getattr(self, name) for name in _ON_THE_MODULE}
        written = {name: configured.get(name, defaults[name].default) for name in running}
        written["legacy_mode"] = written["legacy_mode"] or not configured.get("use_vectorized_spec_augment", True)
        return {name: value for name, value in running.items() if value != written[name]}

    @property
    def mask_value(self) -> float | str:
        return getattr(self.spec_augment, "mask_value", 0.0)

    @mask_value.setter
    def mask_value(self, value: float | str) -> None:
        self.set_options({"mask_value": value})

    @property
    def draws_as_stock(self) -> bool:
        """Whether it is switched, with no option that asks for other masks than stock's."""
        return self.is_switched and not self._is_asked_to_differ

    def current_settings(self) -> MaskSettings:
        """Stock's submodules hold stock's arguments, where a script may change them at any time."""
        settings, running = self.sampler.settings, self._in_children()
        running["legacy_mode"] = not running.pop("use_vectorized_spec_augment", not settings.legacy_mode)
        running.pop("mask_value", None)
        for name, value in running.items():
            known = getattr(settings, name)
            if known != value or isinstance(known, float) != isinstance(value, float):  # 1 frame is not a share of 1.0.
                return self._update_settings(running)
        return settings

    @light_typecheck
    def forward(self, input_spec: Tensor, length: Tensor, **newer: Any) -> Tensor:
        """Augment `[batch, bins, frames]`, given the valid frames of each row."""
        if self.fallback_reason(input_spec) or self.report(self._input_reason(input_spec, length, newer)):
            return self.stock_forward(input_spec=input_spec, length=length, **newer)
        if self.draws_as_stock:
            record(self, {"input_spec": input_spec, "length": length})
        return self.masked(input_spec, length)

    def masked(self, features: Tensor, length: Tensor) -> Tensor:
        length, settings = checked_lengths(length, features), self.current_settings()
        if features.numel() == 0 or not (sum(settings.box_counts) or settings.time_warp):
            return features
        masks, warps = self.sampler.draw(length, features.shape[1], features.shape[2], self.backend)
        fill = row_means(features, length, self.backend) if self.mask_value == "mean" else float(self.mask_value)
        inplace = self.inplace
        if warps is not None:
            features, inplace = warp(features, length, warps, self.backend), True  # the warped copy is ours
        if self.draws_as_stock:  # Stock masks the padding too.
            length = torch.full_like(length, features.shape[2])
        return apply_masks(features, length, masks, fill=fill, inplace=inplace, backend=self.backend)

    def _input_reason(self, features: Tensor, length: Tensor, newer: Options) -> str | None:
        if (reason := unknown_argument_reason(SpectrogramAugmentation.forward, newer)) or not self.draws_as_stock:
            return reason
        try:
            self.current_settings()
        except InputError as error:
            return str(error).partition(";")[0]
        if features.requires_grad:
            return "stock stops the gradient to its input, and ours lets it pass"
        return outside_reason(length, features.shape[-1])

    def _in_children(self) -> Options:
        children = {"spec_augment": self.spec_augment, "spec_cutout": self.spec_cutout}
        off = {"freq_masks": 0, "time_masks": 0, "rect_masks": 0}
        return off | {
            name: getattr(children[child], attribute)
            for name, child, attribute in _IN_CHILDREN
            if hasattr(children[child], attribute)
        }

    @torch.compiler.disable
    def _update_settings(self, running: Options) -> MaskSettings:
        self.sampler.settings = _settings(self.sampler.settings, running)
        return self.sampler.settings

    def forward_packed(self, *args: Any, **kwargs: Any) -> Any:
        """NeMo calls this after release 3.0. Stock's code ignores our options, so the log must say that it ran."""
        self.report("NeMo passed it packed features")
        return super().forward_packed(*args, **kwargs)


def _settings(settings: MaskSettings, options: Options) -> MaskSettings:
    changes = {name: options[name] for name in _SETTINGS if name in options}
    if "use_vectorized_spec_augment" in options:
        changes["legacy_mode"] = not options["use_vectorized_spec_augment"]
    if changes.get("time_masks") == 0 and "time_mask_rate" not in options:
        changes["time_mask_rate"] = None  # A script has turned the time masks off.
    return dataclasses.replace(settings, **changes)
