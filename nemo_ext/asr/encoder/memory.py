"""What a pass will keep for backward, from the batch's layout, so that `recompute: auto` can decide beforehand."""

import torch
from nemo.collections.asr.modules import ConformerEncoder

from nemo_ext.ops.activation_budget import ActivationBudget, LayerBytes
from nemo_ext.ops.packed import Variant
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.reference import Kernels
from nemo_ext.switch.callers import stack

_STATISTIC_BYTES = torch.float64.itemsize
# In frames of the residual stream: a linear adapter's input, its norm's result, its own output and its dropout's mask.
_FRAMES_PER_ADAPTER = 4


def blocks_to_recompute(
    encoder: ConformerEncoder, budget: ActivationBudget, layout: Layout, kernels: Kernels, sizes: Variant
) -> int:
    """How many blocks to recompute, from the first. Subsampling is the first block, and each layer is one more."""
    layers = len(encoder.layers)
    if not (budget.recompute and torch.is_grad_enabled()):
        return 0
    if budget.recompute != "auto":
        return layers + 1
    stream = sizes.precision.stream.itemsize
    adapters = sum(len(layer._modules.get("adapter_layer", ())) for layer in encoder.layers)
    padded_frames = len(layout.lengths) * layout.padded_length
    frames_of_stream = layout.frames * (2 + _FRAMES_PER_ADAPTER * adapters) + 2 * padded_frames
    subsampling, projection = _subsampling_bytes(encoder, layout, sizes)
    # Counted from the sizes, since a walk over the parameters would cost the host a millisecond.
    trained = sum(layer.feed_forward1.linear1.weight.requires_grad for layer in encoder.layers)
    gradients = trained * (8 * sizes.width + 4 * sizes.hidden) * sizes.width * stream
    count = budget.layers_to_recompute(
        [subsampling] + [_layer_bytes(layout, kernels, sizes)] * layers,
        layout.starts.device,
        other_kept=projection + frames_of_stream * sizes.width * stream + layout.starts.untyped_storage().nbytes(),
        reserve=gradients,
    )
    # A checkpoint repeats the pass when the free memory has changed, and needs it to save the same tensors.
    return 0 if count and budget.limit is None and _is_checkpointed() else count


def _is_checkpointed() -> bool:
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame in stack())


def _layer_bytes(layout: Layout, kernels: Kernels, sizes: Variant) -> LayerBytes:
    stream, products, attention = (dtype.itemsize for dtype in sizes.precision)
    frames, width = layout.frames, sizes.width
    always = frames * width * stream + 2 * (2 * width + 1) * _STATISTIC_BYTES  # the input, and batch norm's statistics
    kept = 4 * frames * width * stream
    kept += (frames * (2 * sizes.hidden + 2 * width) + kernels.conv_frames(layout, sizes.left) * width) * products
    kept += (4 * frames + layout.offsets) * width * attention + kernels.attention_bytes(layout, sizes.heads)
    return LayerBytes(always + kept, always)


def _subsampling_bytes(encoder: ConformerEncoder, layout: Layout, sizes: Variant) -> tuple[LayerBytes, int]:
    """What the convolutions keep, and what the projection after them keeps even if they are recomputed."""
    cell, strides = sizes.precision.products.itemsize, layout.strides
    times = sum(len(piece.sources) for piece in layout.pieces)
    image, kept = times * sizes.mels * cell, 0
    for stage in range(2, strides.stages + 1):
        # A stage's result is kept as the input of a pointwise convolution, and that one's as the next stage's.
        copies = (encoder.pre_encode._subsampling == "dw_striding") + (stage < strides.stages)
        kept += copies * (times >> stage) * strides.lengths(sizes.mels, stage) * sizes.channels * cell
    inputs = strides.lengths(sizes.mels) * sizes.channels
    return LayerBytes(image + kept, image), (layout.frames + sizes.width) * inputs * cell if layout.pieces else 0
