"""How operators outside the allow-list are rewritten into ones on it while a head is traced."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from postgame.policy import operators

aten = torch.ops.aten


@cache
def table() -> dict[Any, Callable[..., Any]]:
    """Torch's own decompositions for what is not allowed, and ours where those fall short."""
    defaults = torch.export.default_decompositions()
    foreign = {
        op: f for op, f in defaults.items() if operators.name_of(op) not in operators.ALLOWED
    }
    return foreign | {
        aten.batch_norm.default: _batch_norm,
        aten._native_batch_norm_legit_no_training.default: _batch_norm_at_rest,
        aten.instance_norm.default: _instance_norm,
        aten.scaled_dot_product_attention.default: _attention,
        aten.max_pool1d.default: _max_pool1d,
        aten._softmax.default: lambda x, dim, _: _softmax(x, dim),
    }


def _softmax(x: Tensor, dim: int) -> Tensor:
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
    *_: object,
) -> Tensor:
    """Plain arithmetic: the native kernel trusts the sizes of its statistics."""
    shape = (-1, *[1] * (x.ndim - 2))
    if training:
        axes = [0, *range(2, x.ndim)]
        mean, variance = x.mean(axes), x.var(axes, correction=0)
    scale = torch.rsqrt(variance + eps)
    y = (x - mean.reshape(shape)) * (scale if weight is None else scale * weight).reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def _batch_norm_at_rest(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """What export makes of batch norm in evaluation mode. Its last two results are empty."""
    x, weight, bias, mean, variance, momentum, eps = arguments
    y = _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)
    return y, x.new_zeros(0), x.new_zeros(0)


def _instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    *_: object,
) -> Tensor:
    if use_input_stats:
        return functional.group_norm(x, x.shape[1], weight, bias, eps)
    return _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The textbook formula, since torch would pick a kernel for the device that it traces on."""
    if enable_gqa:
        n_repeats = query.shape[-3] // key.shape[-3]
        key, value = key.repeat_interleave(n_repeats, -3), value.repeat_interleave(n_repeats, -3)
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = query @ key.transpose(-2, -1) * scale
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    weights = scores.softmax(-1)
    if attn_mask is not None:  # A query that may attend to nothing gets zeros.
        visible = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
        weights = weights.masked_fill(~visible.any(-1, keepdim=True), 0.0)
    return functional.dropout(weights, dropout_p, training=dropout_p > 0) @ value


def _max_pool1d(
    x: Tensor,
    kernel_size: list[int],
    stride: list[int] | None = None,
    padding: list[int] | None = None,
    dilation: list[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    window = [1, *kernel_size], [1, *(stride or kernel_size)]
    spacing = [0, *(padding or [0])], [1, *(dilation or [1])]
    return functional.max_pool2d(x.unsqueeze(-2), *window, *spacing, ceil_mode).squeeze(-2)
