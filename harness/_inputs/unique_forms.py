"""Ops that have many right answers, each with a way to reduce all of those to one."""

from __future__ import annotations

from typing import Any

import torch

from harness._inputs.subject import Canonical
from harness._testing.compare import widen

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def _argument(args: Args, kwargs: Kwargs, position: int, name: str, default: Any) -> Any:
    found = args[position] if position < len(args) else kwargs.get(name)
    return default if found is None else found


def _picked(source: torch.Tensor, indices: torch.Tensor, dim: int) -> torch.Tensor:
    """The elements that the indices point at, which are the same whichever of equal ones was picked."""
    if not (source.dim() and source.numel() and indices.numel()):
        return indices
    if indices.dim() < source.dim():
        return _picked(source, indices.unsqueeze(dim), dim).squeeze(dim)
    valid = (indices >= 0) & (indices < source.shape[dim])
    return widen(source).gather(dim, indices * valid).where(valid, -12345)


def _values_and_indices(dim_position: int) -> Canonical:
    def canonical(args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if len(outputs) < 2:
            return outputs
        return [outputs[0], _picked(args[0], outputs[1], _argument(args, kwargs, dim_position, "dim", -1))]

    return canonical


def _mode(args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Any of the commonest values will do."""
    source, dim, (values, indices) = widen(args[0]), _argument(args, kwargs, 1, "dim", -1), outputs
    if not (source.dim() and source.numel()):
        return outputs
    if values.dim() < source.dim():
        values, indices = values.unsqueeze(dim), indices.unsqueeze(dim)
    return [(source == widen(values)).sum(dim), _picked(source, indices, dim) == widen(values)]


def _permutation(args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    if kwargs.get("stable"):
        return outputs
    dim, indices = _argument(args, kwargs, 1, "dim", -1), outputs[-1]
    return [*outputs[:-1], _picked(args[0], indices, dim), indices.sort(dim).values]


def _topk(args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    dim = _argument(args, kwargs, 2, "dim", -1)
    results = [outputs[0], _picked(args[0], outputs[1], dim)]
    if not _argument(args, kwargs, 4, "sorted", True):
        results = [each.sort(dim).values for each in results]
    return [*results, outputs[1].sort(dim).values.diff(dim=dim) == 0] if outputs[1].dim() else results


def _unique(args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    if kwargs.get("sorted", True) and not widen(outputs[0]).isnan().any():
        return outputs
    return [widen(outputs[0]).flatten().sort().values]


def _rebuilt(left: torch.Tensor, middle: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    rank = middle.shape[-1]
    return (left[..., :rank] * middle.unsqueeze(-2)) @ right[..., :rank, :]


def _svd(args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [outputs[1], _rebuilt(outputs[0], outputs[1], outputs[2].mH)]


def _sorted_eigenvalues(args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [part.sort().values for part in (outputs[0].real, outputs[0].imag)]


def _eig(args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    values, vectors = outputs
    scaled = args[0].to(vectors.dtype) @ vectors - vectors * values.unsqueeze(-2)
    residual = scaled.abs() / (1 + values.abs().sum(-1)[..., None, None])
    return [*_sorted_eigenvalues(args, kwargs, outputs), residual, vectors.norm(dim=-2)]


def _qr(args: Args, kwargs: Kwargs, outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    q, r = outputs
    return [r.abs(), q @ r, q.mH @ q] if q.dim() == r.dim() else [r.abs()]


CANONICAL: dict[str, Canonical] = {
    "sort": _permutation,
    "argsort": _permutation,
    "topk": _topk,
    "kthvalue": _values_and_indices(2),
    "median": _values_and_indices(1),
    "nanmedian": _values_and_indices(1),
    "mode": _mode,
    "unique": _unique,
    "svd": _svd,
    "linalg.svd": lambda args, kwargs, outputs: [outputs[1], _rebuilt(*outputs)],
    "linalg.eigh": lambda args, kwargs, outputs: [
        outputs[0],
        _rebuilt(outputs[1], outputs[0], outputs[1].mH),
    ],
    "linalg.eig": _eig,
    "linalg.eigvals": _sorted_eigenvalues,
    "qr": _qr,
    "linalg.qr": _qr,
}


def repeats_an_index(name: str, args: Args, kwargs: Kwargs) -> bool:
    """Whether the call writes one element twice, so that either value may be left there."""
    if name == "scatter" and args[2].dim():
        return bool((args[2].sort(args[1]).values.diff(dim=args[1]) == 0).any())
    if name == "index_copy":
        index = args[2]
    elif name in ("put", "index_put") and not _argument(args, kwargs, 3, "accumulate", False):
        index = args[1] % max(args[0].numel(), 1) if name == "put" else args[1][0]
    else:
        return False
    return bool(index.dtype is not torch.bool and len(index.unique()) < index.numel())
