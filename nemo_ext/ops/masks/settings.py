"""SpecAugment's settings, validated once."""

from dataclasses import dataclass

from nemo_ext.checks import check_share, check_whole
from nemo_ext.errors import InputError
from nemo_ext.ops.arguments import plain

_DEFAULT_MAX_MASKED_SHARE = 0.8
_LARGEST_COUNT = 2**24 - 1  # the draws are float32


@dataclass(frozen=True)
class MaskSettings:
    """The arguments of `FastSpecAugment` that decide where masks fall; see there."""

    freq_masks: int = 0
    time_masks: int = 0
    freq_width: int = 10
    time_width: int | float = 10
    rect_masks: int = 0
    rect_time: int = 5
    rect_freq: int = 20
    legacy_mode: bool = False
    sampling: str = "stock"
    max_masked_share: float | None = None
    time_mask_rate: float | None = None
    probability: float = 1.0
    time_warp: int = 0

    def __post_init__(self) -> None:
        vars(self).update({name: plain(value) for name, value in vars(self).items()})
        for name in ("freq_masks", "time_masks", "freq_width", "rect_masks", "rect_time", "rect_freq", "time_warp"):
            check_whole(name, getattr(self, name), most=_LARGEST_COUNT)
        if isinstance(self.time_width, float):
            check_share("time_width", self.time_width, ", or a whole number of frames")
        else:
            check_whole("time_width", self.time_width, most=_LARGEST_COUNT)
        check_share("probability", self.probability)
        if self.sampling not in ("stock", "balanced"):
            raise InputError(f"sampling={self.sampling!r} is unknown; use 'stock' or 'balanced'.")
        if self.sampling == "balanced" and self.legacy_mode:
            raise InputError("sampling='balanced' and legacy mode are two ways of drawing masks; choose one.")
        if self.max_masked_share is not None:
            check_share("max_masked_share", self.max_masked_share)
            if self.sampling != "balanced":
                raise InputError("max_masked_share needs sampling='balanced'.")
        if self.time_mask_rate is not None:
            check_share("time_mask_rate", self.time_mask_rate, ", in masks a frame")
            if self.time_masks == 0:
                raise InputError("time_mask_rate needs time_masks above 0, as the most masks that a row may get.")

    def narrows(self, strength: float) -> bool:
        """Whether some masks end up narrower than they were drawn."""
        return strength < 1 or self.probability < 1 or self.time_mask_rate is not None

    @property
    def cap(self) -> float:
        """The most of a row that balanced masks may cover."""
        return float(_DEFAULT_MAX_MASKED_SHARE if self.max_masked_share is None else self.max_masked_share)

    @property
    def box_counts(self) -> tuple[int, int, int]:
        """How many boxes time masks, frequency masks and cutout take. A mask that wraps around needs several."""
        pieces = 2 if self.sampling == "balanced" else 1
        return pieces * self.time_masks, pieces * self.freq_masks, pieces**2 * self.rect_masks
