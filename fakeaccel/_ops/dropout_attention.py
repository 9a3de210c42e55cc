"""Attention with dropout as one kernel over CPU tensors. Only a seed is kept, from which backward redraws."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fakeaccel._machine.tensors import CPU, cpu_kernel

_bernoulli = cpu_kernel(torch.ops.aten.bernoulli_.float)  # batched gradients forbid the public one


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
    generator: torch.Generator,
) -> tuple[Any, ...]:
    seed = generator.initial_seed()
    q, k, v = _operands(query, key, value)
    weights = _weights(q, k, bias, is_causal, _scale(q, scale))
    output = (weights * _dropout(weights, dropout_p, seed)) @ v
    seed_tensor = torch.scalar_tensor(seed, dtype=torch.int64, device=CPU)
    return torch.empty_like(query).copy_(output), None, None, None, 0, 0, seed_tensor, None, None


def backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    *_, dropout_p, is_causal, seed, _offset = rest
    q, k, v = _operands(query, key, value)
    gradient, scale = gradient.to(q.dtype), _scale(q, scale)
    weights = _weights(q, k, bias, is_causal, scale)
    dropout = _dropout(weights, dropout_p, int(seed))

    of_weights = (gradient @ v.mT) * dropout
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * scale
    of_value = (weights * dropout).mT @ gradient
    return _fold(of_scores @ k, query), _fold(of_scores.mT @ q, key), _fold(of_value, value), None


def _operands(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """In float32 at the least, and with a key and a value for each head of the query."""
    dtype, heads = torch.promote_types(query.dtype, torch.float32), query.shape[1]
    return [each.to(dtype).repeat_interleave(heads // each.shape[1], 1) for each in (query, key, value)]


def _fold(gradient: Tensor, operand: Tensor) -> Tensor:
    """The reverse of `_operands`."""
    return torch.unflatten(gradient, 1, (operand.shape[1], -1)).sum(2).to(operand.dtype)


def _scale(query: Tensor, scale: float | None) -> float:
    return float(query.shape[-1] ** -0.5) if scale is None else scale


def _weights(query: Tensor, key: Tensor, bias: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = query @ key.mT * scale
    if bias is not None:
        scores += bias
    if is_causal:
        scores.masked_fill_(torch.ones_like(scores[0, 0], dtype=torch.bool).triu_(1), -torch.inf)
    return torch._safe_softmax(scores, -1)  # a row that is wholly masked gives zeros


def _dropout(weights: Tensor, p: float, seed: int) -> Tensor:
    kept: Tensor = _bernoulli(
        torch.empty_like(weights), 1 - p, generator=torch.Generator(CPU).manual_seed(seed)
    )
    return kept.div_(1 - p)
