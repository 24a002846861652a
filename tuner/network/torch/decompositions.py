"""What AOTAutograd breaks operators into as it traces: Core ATen, with a few changes.

An operator that has a converter stays whole. Some that Core ATen keeps are broken up, by PyTorch's
own rules, since their parts fuse as well and need no converter.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tuner.network.torch import operators  # noqa: F401 (for the converters)
from tuner.network.torch.registry import converter_of, name_of
from tuner.network.torch.tensors import inverse, memory_order

aten = torch.ops.aten

_ALSO = (
    "_batch_norm_no_update _batch_norm_with_update _batch_norm_with_update_functional "
    "_native_batch_norm_legit _native_batch_norm_legit_functional batch_norm_backward "
    "native_batch_norm native_group_norm addmv linalg_vector_norm "
    "upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d "
    "upsample_nearest3d upsample_trilinear3d bucketize dist "
    "narrow_copy permute_copy unbind_copy view_copy _efficientzerotensor"
)
# PyTorch's rules for them would draw other numbers than eager mode does.
_RANDOM = ("bernoulli", "rrelu_with_noise")


def _dropout(x: torch.Tensor, p: float, is_training: bool | None) -> Any:
    """The mask does not depend on `x`, so even if PyTorch draws it, it cuts no segment."""
    if is_training is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    order = memory_order(x)  # in which eager mode draws
    blank = torch.empty([x.shape[n] for n in order], dtype=torch.bool, device=x.device)
    mask = aten.bernoulli.p(blank, 1 - p).permute(inverse(order))
    return x * mask * (1 / (1 - p) if p < 1 else 0), mask


def _attention_backward(
    head: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    result: torch.Tensor,
    logarithms: torch.Tensor,
    dropout: float,
    is_causal: bool,
    *,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> Any:
    """The weights are computed again, so the forward graph is just a fused attention."""
    dtype, groups = query.dtype, key.shape[1]
    working = torch.promote_types(dtype, torch.float32)
    head, query, key, value, result = (x.to(working) for x in (head, query, key, value, result))
    each = query.shape[1] // groups
    key, value = (x.repeat_interleave(each, 1) if each > 1 else x for x in (key, value))
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = query @ key.mT * scale
    if is_causal:
        rows, columns = (torch.arange(n, device=query.device) for n in scores.shape[-2:])
        scores = torch.where(columns <= rows[:, None], scores, -math.inf)
    weights = (
        scores.softmax(-1) if attn_mask is None else aten._safe_softmax(scores + attn_mask, -1)
    )
    for_scores = weights * (head @ value.mT - (head * result).sum(-1, keepdim=True)) * scale
    for_key, for_value = for_scores.mT @ query, weights.mT @ head
    if each > 1:
        for_key, for_value = (x.unflatten(1, (groups, each)).sum(2) for x in (for_key, for_value))
    # PyTorch's own have the heads inside the positions, and later views count on that.
    gradients = for_scores @ key, for_key, for_value
    return tuple(x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2) for x in gradients)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    also = get_decompositions([getattr(aten, name) for name in _ALSO.split()])
    table = {
        operator: rule
        for operator, rule in {**core_aten_decompositions(), **also}.items()
        if not (converter_of(operator) or name_of(operator).startswith(_RANDOM))
    }
    table[aten.native_dropout.default] = _dropout
    table[aten._scaled_dot_product_flash_attention_for_cpu_backward.default] = _attention_backward
    return table
