"""Whether the fast SpecAugment masks what a given stock one does."""

import random
from contextlib import ExitStack
from typing import Any

import torch
from nemo.collections.asr.modules import SpectrogramAugmentation
from nemo.collections.asr.parts.submodules.spectr_augment import SpecAugment, SpecCutout
from torch import Tensor

from nemo_ext.ops.masks.sampler import MaskSampler
from nemo_ext.ops.probe_tools import noise
from nemo_ext.plumbing.attributes import overridden

_BINS, _FRAMES = 80, 300


def why_masks_would_change(stock: SpectrogramAugmentation, model: Any) -> str | None:
    """The deliberate difference from stock, if any, that `model`'s job would meet."""
    spans = stock.spec_augment
    if stock.spec_augment_numba is not None:
        return "use_numba_spec_augment draws other masks than ours"
    if strangers := [type(part).__name__ for part in stock.children() if type(part) not in (SpecAugment, SpecCutout)]:
        return f"it holds a {strangers[0]}, which is not NeMo's own"
    # Ours would take these draws from Python's global generator, and so move everything else that draws from it.
    if isinstance(stock.spec_cutout, SpecCutout):
        return "stock draws rect_masks from a generator of its own, which ours would not follow"
    if not isinstance(spans, SpecAugment):
        return None
    if not spans.use_vectorized_code:
        return "stock draws legacy masks from a generator of its own, which ours would not follow"
    return _why_input_matters(getattr(model, "preprocessor", None), spans.mask_value)


def _why_input_matters(preprocessor: Any, mask_value: float) -> str | None:
    """Stock also masks the padding and cuts off gradients. Neither shows on constants padded with `mask_value`."""
    if preprocessor is None:
        return None
    source = getattr(preprocessor, "featurizer", preprocessor)
    if getattr(source, "use_grads", False) or any(weight.requires_grad for weight in preprocessor.parameters()):
        return "stock stops the gradient to the preprocessor, and ours lets it pass"
    if getattr(source, "pad_value", None) != mask_value:
        return f"stock also masks the padding, which {type(preprocessor).__name__} does not fill with {mask_value}"
    return None


def check_same_masks(ours: SpectrogramAugmentation, stock: SpectrogramAugmentation, device: torch.device) -> None:
    """Raise AssertionError unless both mask the same cells within each row for one seed. No generator moves."""
    settings = ours.sampler.settings
    bins, frames = max(_BINS, settings.freq_width, settings.rect_freq), max(_FRAMES, settings.rect_time)
    features = noise(4, bins, frames, device=device)
    lengths = torch.tensor([frames, frames - 1, frames // 2, frames // 7], device=device)

    with ExitStack() as stack:
        stock_rng = random.Random(0)
        for part in stock.children():
            stack.enter_context(overridden(part, "_rng", stock_rng))
        stack.enter_context(overridden(ours, "sampler", MaskSampler(settings, random.Random(0))))
        actual, expected = (_seeded_call(module, features, lengths) for module in (ours, stock))

    is_valid = torch.arange(frames, device=device) < lengths.view(-1, 1, 1)
    is_same = torch.isclose(actual, expected.where(is_valid, features), rtol=0, atol=0, equal_nan=True)
    if not is_same.all():
        raise AssertionError(f"{int((~is_same).sum()):,} of {is_same.numel():,} cells differ from stock's for one seed")


def _seeded_call(module: SpectrogramAugmentation, features: Tensor, lengths: Tensor) -> Tensor:
    device = features.device
    with torch.random.fork_rng([device] if features.is_cuda else []):
        generator = torch.cuda.default_generators[device.index] if features.is_cuda else torch.default_generator
        generator.manual_seed(0)
        return module.forward(input_spec=features.clone(), length=lengths)
