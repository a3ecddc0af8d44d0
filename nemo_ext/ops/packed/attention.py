"""Self-attention in plain torch on padded groups of rows, with or without Transformer-XL's relative positions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from nemo_ext.ops.packed.groups import Group, Grouping
from nemo_ext.ops.packed.kernels import Relative, kept_scale
from nemo_ext.ops.packed.layout import scattered


def attend_in_groups(qkv: Tensor, relative: Relative | None, grouping: Grouping, dropout: float) -> Tensor:
    return _Attend.apply(qkv, *(relative or (None, None)), grouping, dropout)


def attend_with_sdpa(qkv: Tensor, relative: Relative | None, grouping: Grouping, dropout: float) -> Tensor:
    """The same through torch's `scaled_dot_product_attention`, which keeps the padded groups for backward."""
    if not grouping.groups:  # No frames, but every weight still gets its gradient.
        return qkv[:, : qkv.shape[1] // 3] + sum(term.sum() for term in relative or ())
    parts = _unpacked(qkv, grouping).unbind(0)
    if relative is not None:
        parts = (*(parts[0] + relative.biases[:, None]), *parts[1:])
    slots, contexts = torch.stack(parts).flatten(1, 2).index_select(1, grouping.sources), []
    for group in grouping.groups:
        *_, queries, keys, values = in_group = group.of(slots).unflatten(1, (group.heads, group.rows))
        mask = None if group.mask is None else group.mask[None]
        if relative is not None:
            by_offset = in_group[0].flatten(1, 2) @ _offsets(relative.positions, group).mT
            by_key = _by_key(by_offset * keys.shape[-1] ** -0.5, group)
            mask = by_key.contiguous() if mask is None else by_key + mask
        contexts.append(F.scaled_dot_product_attention(queries, keys, values, mask, dropout).flatten(0, 2))
    return torch.cat(contexts).index_select(0, grouping.places).view(len(qkv), -1)


class _Attend(torch.autograd.Function):
    """Keeps the packed inputs and the softmax. The scores by offset, twice its size, are not needed again."""

    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        positions: Tensor | None,
        biases: Tensor | None,
        grouping: Grouping,
        dropout: float,
    ) -> Tensor:
        slots = _grouped(qkv, biases, grouping)
        context, kept = torch.empty_like(slots[0]), []
        for group in grouping.groups:
            in_group = group.of(slots)
            weights = _scores(in_group, positions, group).softmax(-1)
            dropped, is_kept = torch.native_dropout(weights, dropout, True) if dropout else (weights, None)
            torch.bmm(dropped, in_group[-1], out=group.of(context))
            if any(ctx.needs_input_grad):
                kept += [weights, is_kept]
        ctx.grouping, ctx.dropout = grouping, dropout
        ctx.save_for_backward(qkv, positions, biases, *kept)
        return context.index_select(0, grouping.places).view(len(qkv), qkv.shape[1] // 3)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        qkv, positions, biases, *kept = ctx.saved_tensors
        grouping, dropout = ctx.grouping, ctx.dropout
        slots = _grouped(qkv, biases, grouping)
        head_width = slots.shape[2]
        scale = head_width**-0.5
        of_context = scattered(gradient.reshape(-1, head_width), grouping.places, slots.shape[1])
        of_slots = torch.empty_like(slots)
        of_positions = None if positions is None else torch.zeros_like(positions)
        for group, weights, is_kept in zip(grouping.groups, kept[::2], kept[1::2], strict=True):
            *_, queries, keys, values = in_group = group.of(slots)
            *_, of_queries, of_keys, of_values = of_group = group.of(of_slots)
            dropped, of_weights = weights, group.of(of_context) @ values.mT
            if is_kept is not None:
                dropped = torch.ops.aten.native_dropout_backward(weights, is_kept, kept_scale(dropout))
                of_weights = torch.ops.aten.native_dropout_backward(of_weights, is_kept, kept_scale(dropout))
            torch.bmm(dropped.mT, group.of(of_context), out=of_values)
            of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            of_queries.baddbmm_(of_scores, keys, beta=0, alpha=scale)
            of_keys.baddbmm_(of_scores.mT, queries, beta=0, alpha=scale)
            if of_positions is not None:
                of_offsets = _by_offset(of_scores, group)
                by_head = (group.heads, -1, head_width)
                of_group[0].view(by_head).baddbmm_(of_offsets, _offsets(positions, group), beta=0, alpha=scale)
                _offsets(of_positions, group).baddbmm_(of_offsets.mT, in_group[0].view(by_head), alpha=scale)
        of_parts = of_slots.index_select(1, grouping.places).unflatten(1, (len(qkv), grouping.heads))
        of_biases = None
        if biases is not None:
            of_biases = of_parts[:2].sum(1)
            of_parts[1].add_(of_parts[0])
        return of_parts[-3:].transpose(0, 1).reshape(qkv.shape), of_positions, of_biases, None, None


def _unpacked(qkv: Tensor, grouping: Grouping) -> Tensor:
    """As `[3, frames, heads, head width]`."""
    return qkv.unflatten(1, (3, grouping.heads, -1)).transpose(0, 1)


def _grouped(qkv: Tensor, biases: Tensor | None, grouping: Grouping) -> Tensor:
    """`[parts, slots, head width]`: the queries, once for each bias, then the keys and the values."""
    parts = _unpacked(qkv, grouping)
    if biases is not None:
        unbiased, parts = parts, qkv.new_empty(4, *parts.shape[1:])
        torch.add(unbiased[0], biases[:, None], out=parts[:2])
        parts[2:] = unbiased[1:]
    return parts.flatten(1, 2).index_select(1, grouping.sources)


def _scores(in_group: Tensor, positions: Tensor | None, group: Group) -> Tensor:
    """Scaled and masked, `[heads * rows, queries, keys]`."""
    *_, queries, keys, _ = in_group
    scale = keys.shape[2] ** -0.5
    scores = keys.new_empty(group.heads, group.rows, group.length, group.length)
    if positions is not None:
        by_key = _by_key(in_group[0].view(group.heads, -1, keys.shape[2]) @ _offsets(positions, group).mT, group)
        scores = scores.copy_(by_key) if group.mask is None else torch.add(by_key, group.mask, out=scores)
    elif group.mask is not None:
        scores.copy_(group.mask)
    is_blank = positions is None and group.mask is None
    return scores.flatten(0, 1).baddbmm_(queries, keys.mT, beta=0 if is_blank else scale, alpha=scale)


def _offsets(positions: Tensor, group: Group) -> Tensor:
    """The positions that this group's frames can be apart, `[heads, 2 * length - 1, head width]`."""
    needed = positions.narrow(0, len(positions) // 2 - group.length + 1, 2 * group.length - 1)
    return needed.unflatten(1, (group.heads, -1)).transpose(0, 1)


def _by_key(by_offset: Tensor, group: Group) -> Tensor:
    """The relative shift as a view: each query's line of `[heads, rows * length, offsets]` starts one cell earlier."""
    length, offsets = group.length, 2 * group.length - 1
    strides = (group.rows * length * offsets, length * offsets, offsets - 1, 1)
    return by_offset.as_strided((group.heads, group.rows, length, length), strides, length - 1)


def _by_offset(by_key: Tensor, group: Group) -> Tensor:
    """The inverse of `_by_key`, with zeros at the offsets that have no key."""
    by_offset = by_key.new_zeros(group.heads, group.rows * group.length, 2 * group.length - 1)
    _by_key(by_offset, group).copy_(by_key.unflatten(0, (group.heads, group.rows)))
    return by_offset
