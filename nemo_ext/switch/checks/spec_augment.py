"""Whether the fast SpecAugment masks what the installed stock one does."""

from typing import Any

import torch
from nemo.collections.asr.parts.submodules.spectr_augment import SpecAugment, SpecCutout

from nemo_ext.ops.backend import noise
from nemo_ext.ops.masks import KERNEL_SET
from nemo_ext.ops.masks.sampler import MaskSampler
from nemo_ext.switch.guard import shallow_copy, stock_twin
from nemo_ext.switch.watch import Watch, full_name, is_foreign

_BINS, _FRAMES = 80, 300
_LIVE = (
    *("freq_masks", "time_masks", "freq_width", "time_width", "mask_value", "adaptive_temporal_width"),
    *("rect_masks", "rect_time", "rect_freq", "_rng"),
)


def watch(module: Any) -> Watch:
    return Watch({"": module}, _LIVE)


def unsupported_reason(module: Any, watch: Watch) -> str | None:
    for name, kind in (("spec_augment", SpecAugment), ("spec_cutout", SpecCutout)):
        part = getattr(module, name)  # Stock has a lambda for a part that is off.
        if type(part) is not kind and (isinstance(part, torch.nn.Module) or is_foreign(part)):
            return f"{name} is a {full_name(type(part))}"
    if not module.draws_as_stock:
        return None
    if module.spec_augment_numba is not None:
        return "use_numba_spec_augment draws other masks than ours"
    # Ours would take these draws from Python's global generator, and so change everything else that draws from it.
    if isinstance(module.spec_cutout, SpecCutout):
        return "stock draws rect_masks from a generator of its own, which ours would not follow"
    if not getattr(module.spec_augment, "use_vectorized_code", True):
        return "stock draws legacy masks from a generator of its own, which ours would not follow"
    return None


def kernel_failure(module: Any, device: torch.device) -> str | None:
    return KERNEL_SET.failure(module.backend, device) if module.draws_as_stock else None


def compare(module: Any, *, watch: Watch, device: torch.device, backend: str) -> None:
    """One seed must mask the same cells, unless the user has asked for other masks than stock's."""
    if not module.draws_as_stock:
        return
    stock, settings = stock_twin(module), module.current_settings()
    features = noise(4, max(_BINS, settings.freq_width), _FRAMES, device=device)
    lengths = torch.tensor([_FRAMES, _FRAMES - 1, _FRAMES // 2, _FRAMES // 7], device=device)
    generator = torch.cuda.default_generators[features.device.index] if features.is_cuda else torch.default_generator
    generator.manual_seed(0)
    module = shallow_copy(module)
    module.sampler = MaskSampler(settings)  # at full strength
    actual = module.masked(features.clone(), lengths)
    generator.manual_seed(0)
    expected = type(stock).forward(stock, input_spec=features, length=lengths)
    is_same = torch.isclose(actual, expected, rtol=0, atol=0, equal_nan=True)
    if not is_same.all():
        raise AssertionError(f"{int((~is_same).sum()):,} of {is_same.numel():,} cells differ from stock's for one seed")
