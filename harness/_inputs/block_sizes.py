"""Samples that OpInfo lacks: sizes around the width of a block, where hand-written kernels go wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch

from harness._inputs.case import Case

Make = Callable[..., torch.Tensor]  # takes the sizes of a shape
Recipe = Callable[[Make, int], tuple[object, ...]]  # gives the arguments for one size

ALL_SIZES = (0, 1, 7, 16, 31, 32, 33, 65, 129, 257, 1025, 4099, 65_539)
KEY_SIZES = (0, 33, 4099)  # the last is enough to stall a sum that is kept in half precision

_MAX_SIDE = 257  # of most samples with several dimensions
_MAX_ROW = 4099


def _index(count: int, limit: int) -> torch.Tensor:
    """Indices that include the last, and repeat."""
    return (limit - 1 - torch.randint(max(limit, 1), (count,)) * (torch.arange(count) > 0)).clamp(min=0)


def _rows(make: Make, n: int) -> tuple[object, ...]:
    return make(3, n), 1


def _columns(make: Make, n: int) -> tuple[object, ...]:
    return make(n, 3), 0


def _products(arguments: Callable[[Make, int, int, int], tuple[object, ...]]) -> list[Recipe]:
    """Each of a matrix product's three sizes in turn."""
    return [
        lambda make, n: arguments(make, n, 3, 2),
        lambda make, n: arguments(make, 2, n, 3),
        lambda make, n: arguments(make, 3, 2, n),
    ]


_ALONG_A_DIM = "softmax log_softmax cumsum cumprod sort argsort median logsumexp"
_RECIPES: dict[str, list[Recipe]] = {
    **{name: [_rows, _columns] for name in _ALONG_A_DIM.split()},
    "mm": _products(lambda make, m, k, n: (make(m, k), make(k, n))),
    "matmul": _products(lambda make, m, k, n: (make(2, m, k), make(k, n))),
    "bmm": _products(lambda make, m, k, n: (make(2, m, k), make(2, k, n))),
    "addmm": _products(lambda make, m, k, n: (make(n), make(m, k), make(k, n))),
    "baddbmm": _products(lambda make, m, k, n: (make(2, m, n), make(2, m, k), make(2, k, n))),
    "linear": _products(lambda make, m, k, n: (make(m, k), make(n, k), make(n))),
    "mv": [lambda make, n: (make(3, n), make(n)), lambda make, n: (make(n, 3), make(3))],
    "dot": [lambda make, n: (make(n), make(n))],
    "topk": [lambda make, n: (make(3, n), (n + 1) // 2)],
    "cat": [lambda make, n: ([make(2, n), make(2, 0), make(2, 3)], 1), lambda make, n: ([make(n), make(n)],)],
    "stack": [lambda make, n: ([make(2) for _ in range(min(n, 33))],)],
    "flip": [lambda make, n: (make(2, n), (1,))],
    "where": [lambda make, n: (make(n), torch.rand(n) < 0.5, make(n))],
    "masked_fill": [lambda make, n: (make(n), torch.rand(n) < 0.5, 1)],
    "masked_select": [lambda make, n: (make(n), torch.rand(n) < 0.5)],
    "gather": [lambda make, n: (make(n), 0, _index(n, n))],
    "index_select": [
        lambda make, n: (make(n, 2), 0, _index(n, n)),
        lambda make, n: (make(4, n), 0, _index(3, 4)),
    ],
    "index_add": [lambda make, n: (make(n), 0, _index(n, n), make(n))],
    "scatter_add": [lambda make, n: (make(n), 0, _index(n, n), make(n))],
    "scatter": [lambda make, n: (make(n), 0, torch.randperm(n), make(n))],
    "layer_norm": [
        lambda make, n: (make(3, n), (n,), make(n), make(n)),
        lambda make, n: (make(n, 4), (4,), make(4), make(4)),
    ],
    "rms_norm": [lambda make, n: (make(3, n), (n,), make(n))],
    "group_norm": [lambda make, n: (make(2, 4, n), 2, make(4), make(4))],
    "mse_loss": [lambda make, n: (make(n), make(n))],
    "nll_loss": [lambda make, n: (make(n, 3), _index(n, 3))],
    "cross_entropy": [lambda make, n: (make(3, n), _index(3, n)), lambda make, n: (make(n, 3), _index(n, 3))],
    "conv1d": [lambda make, n: (make(2, 2, n), make(3, 2, 3), make(3))],
    "conv2d": [
        lambda make, n: (make(1, n, 3, 4), make(2, n, 2, 3), make(2)),
        lambda make, n: (make(2, 4, 5, n + 6), make(6, 2, 2, 3), make(6), (1, 2), (1, 0), (2, 1), 2),
    ],
    "max_pool2d": [lambda make, n: (make(2, 3, 4, n), 2), lambda make, n: (make(1, n, 4, 4), 2)],
    "avg_pool2d": [lambda make, n: (make(2, 3, 4, n), 2)],
    "scaled_dot_product_attention": [lambda make, n: (make(1, 2, 3, 8), make(1, 2, n, 8), make(1, 2, n, 8))],
}
_ONE_TENSOR = ("clone", "zero_", "nonzero")


def sized_samples(
    name: str, makers: list[Make], sizes: Sequence[int], elementwise: dict[str, object] | None
) -> Iterator[Case]:
    """`makers` give values in the op's domain: one for each operand of an elementwise op.

    `elementwise` holds the keyword arguments of such an op, and is None for any other.
    """
    for n in sizes:
        form = "block_size" if n else "zero_size"
        if elementwise is not None or name in _ONE_TENSOR:
            yield Case.of([make(n) for make in makers], elementwise, form=form)
        for recipe in _RECIPES.get(name.removeprefix("nn.functional."), []):
            if n <= (_MAX_ROW if recipe is _rows else _MAX_SIDE):
                yield Case.of(recipe(makers[0], n), form=form)


def outlier_samples(dtype: torch.dtype, sizes: Sequence[int], *, whole: bool, along: bool) -> Iterator[Case]:
    """For reductions. Random values would let a dropped element go unnoticed: here one decides the result."""
    sign = -1 if dtype.is_signed else 1
    for n in filter(None, sizes):
        level = 1 + (torch.rand(n, dtype=torch.float64) - 0.5) / 8 * dtype.is_floating_point
        rows = torch.stack([level, level, level, sign * level, 0 * level, level])
        rows[:, -1] = torch.tensor([4, 0, sign * 4, sign / 2, 1, 1])
        rows[-1, 0] = 4
        rows = rows.to(dtype)
        if along and n <= _MAX_ROW:
            yield Case.of([rows], {"dim": 1}, form="block_size")
        if along and n <= _MAX_SIDE:
            yield Case.of([rows.t().contiguous()], {"dim": 0}, form="block_size")
        for row in (rows if n in (33, _MAX_SIDE) else rows[:1]) if whole else ():
            yield Case.of([row.clone()], form="block_size")
