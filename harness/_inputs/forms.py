"""Making a sample awkward. A form yields its variants of one case, in a seeded order.

A variant need not be valid: one that CPU refuses is dropped.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from harness._inputs.case import Case, Slot, map_leaves
from harness._inputs.layouts import EXPANDED, WRITABLE, Layout, Shape, contiguous
from harness._inputs.operands import Operand
from harness._inputs.subject import Subject

Form = Callable[[Subject, Case], Iterator[Case]]
_T = TypeVar("_T")

_MAX_ELEMENTS = 20_000  # of a resized case
_MAX_CHANGED_ALONE = 4
_SPECIAL = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0)
_LARGE = {
    torch.int64: (2**24 + 1, 2**31 + 3, 2**32 + 1, 2**53 + 1, 2**53 + 2),
    torch.int32: (2**24 + 1, 2**24 + 2, 2**30 + 1),
}
_OTHER_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.bool)
_SCALARS = (3, -2, 2.5, 0.1, True, 2**32 + 1)


def shuffled(items: Sequence[_T]) -> list[_T]:
    return random.sample(items, len(items))


def _each_and_all(case: Case, form: str, changed: dict[int, Operand], **fields: Any) -> Iterator[Case]:
    """A kernel may look at one operand to choose its path for all, so each is also changed alone."""
    choices = [{index: changed[index]} for index in shuffled(list(changed))[:_MAX_CHANGED_ALONE]]
    for choice in [changed, *choices] if len(changed) > 1 else choices:
        yield case.with_operands(choice, form, **fields)


def _data(subject: Subject, case: Case) -> dict[int, Operand]:
    """The operands whose values are free to change."""
    if subject.structured:
        return {}
    return {
        index: operand
        for index, operand in enumerate(case.operands)
        if operand.dense and operand.values.dtype is subject.dtype and operand.size
        if not operand.on_host and not (index and subject.unique_indices and subject.dtype in _LARGE)
    }


def _laid_out(name: str, layout_of: Callable[[Shape], Layout | None]) -> Form:
    def form(subject: Subject, case: Case) -> Iterator[Case]:
        operands = dict(enumerate(case.operands))
        if name in EXPANDED:  # this repeats values, and what is expanded cannot be written
            operands = {i: operand for i, operand in _data(subject, case).items() if i not in case.targets}
        changed = {
            index: operand.with_layout(layout)
            for index, operand in operands.items()
            if operand.dense and operand.size and (layout := layout_of(operand.values.shape))
        }
        return _each_and_all(case, name, changed)

    return form


def _lazy(bit: str, applies: Callable[[torch.Tensor], bool]) -> Form:
    def form(subject: Subject, case: Case) -> Iterator[Case]:
        changed = {}
        for index, operand in enumerate(case.operands):
            if operand.dense and operand.size and applies(operand.values):
                # BLAS takes a conjugate only together with a transpose, so that is a path of its own.
                shape = operand.values.shape
                layout = (random.random() < 0.5 and WRITABLE["transposed"](shape)) or contiguous(shape)
                changed[index] = operand.with_layout(layout._replace(conj=bit == "conj", neg=bit == "neg"))
        return _each_and_all(case, f"{bit}_view", changed)

    return form


def _resampled(values: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """New values of another shape, from the range of the old, and so within the op's domain."""
    if values.is_complex():
        parts = torch.view_as_real(values.resolve_conj().to(torch.complex128))
        return torch.view_as_complex(_resampled(parts, [*shape, 2])).to(values.dtype)
    if values.is_floating_point():
        low, high = values.double().nan_to_num(0, 0, 0).aminmax()
        return (low + (high - low) * torch.rand(shape, dtype=torch.float64)).to(values.dtype)
    return values.long().flatten()[torch.randint(values.numel(), shape)].to(values.dtype)


def _resized(name: str, *sizes: int) -> Form:
    """Every dimension of one size gets another, and so, at times, does every argument equal to it."""

    def form(subject: Subject, case: Case) -> Iterator[Case]:
        tensors = [operand.values for operand in case.operands]
        if subject.structured or not all(each.dense and each.size for each in case.operands):
            return
        present = sorted({size for values in tensors for size in values.shape if size > 1})
        for old, new in [(old, new) for new in sizes for old in shuffled(present)]:
            shapes = [[new if size == old else size for size in values.shape] for values in tensors]
            if sum(map(math.prod, shapes)) > _MAX_ELEMENTS or (subject.unique_indices and new):
                continue
            changed = {
                index: operand.with_values(_resampled(operand.values, shape))
                for index, (operand, shape) in enumerate(zip(case.operands, shapes, strict=True))
                if old in operand.values.shape
            }
            args = tuple(_resized_shape(arg, old, new) for arg in case.args)
            yield case.with_operands(changed, name, args=args)

    return form


def _resized_shape(arg: object, old: int, new: int) -> object:
    if isinstance(arg, (tuple, list)) and all(type(item) is int for item in arg) and old > 3:
        return tuple(new if item == old else item for item in arg)
    return arg


def _odd_unit_stride(subject: Subject, case: Case) -> Iterator[Case]:
    """Few samples have a dimension of size 1, so one is made."""
    lay_out = _laid_out("odd_unit_stride", WRITABLE["odd_unit_stride"])
    made = () if "size_one" in subject.avoids else _resized("size_one", 1)(subject, case)
    for shrunk in itertools.chain([case], made):
        yield from itertools.islice(lay_out(subject, shrunk), 1)


def _zero_dim(subject: Subject, case: Case) -> Iterator[Case]:
    changed = {
        index: operand.with_values(operand.values[(-1,) * operand.values.dim()]).with_layout(Layout((), 3))
        for index, operand in _data(subject, case).items()
        if operand.values.dim()
    }
    return _each_and_all(case, "zero_dim", changed)


def _with_some_replaced(operand: Operand, pool: Sequence[complex], share: float) -> Operand:
    """Some elements, one at the least, are replaced with values from the pool."""
    values = operand.values
    wide = torch.complex128 if values.is_complex() else torch.float64 if values.is_floating_point() else None
    flat = values.to(wide or torch.int64, copy=True).flatten()
    where = torch.randperm(len(flat))[: math.ceil(len(flat) * share)]
    flat[where] = torch.tensor(shuffled(pool), dtype=flat.dtype)[torch.arange(len(where)) % len(pool)]
    return operand.with_values(flat.view(values.shape).to(values.dtype))


def _special_values(subject: Subject, case: Case) -> Iterator[Case]:
    if not (subject.dtype.is_floating_point or subject.dtype.is_complex) or subject.dtype.itemsize == 1:
        return
    data = _data(subject, case)
    finite_only = subject.dtype.is_complex or not subject.portable_nan
    # In a reduction a NaN would hide all the rest, so each value also appears by itself.
    recipes = [((math.nan,), 0.02), ((math.inf,), 0.02), ((-math.inf,), 0.02), ((-math.inf,), 1.0)]
    for pool, share in [(_SPECIAL, 0.7)] + ([] if finite_only else shuffled(recipes)):
        changed = {index: _with_some_replaced(operand, pool, share) for index, operand in data.items()}
        variants = _each_and_all(case, "special_values", changed, finite_only=finite_only)
        yield from variants if pool is _SPECIAL else shuffled(list(variants))[:1]


def _ties(subject: Subject, case: Case) -> Iterator[Case]:
    """Equal elements, zeros, and halves that round either way."""
    if subject.dtype is torch.bool:
        return
    data = _data(subject, case)
    pools: list[Sequence[float]] = [(0, 1, 2)]
    if subject.dtype.is_floating_point and subject.hand_written:
        pools = [(0, 1, -1, 2), (0.5, 1.5, 2.5, -0.5, -2.5)]
    for pool in pools if data else ():
        changed = {index: _with_some_replaced(operand, pool, 1.0) for index, operand in data.items()}
        # Zeros divide, and what comes of that is a matter of special values.
        yield case.with_operands(changed, "equal_elements", finite_only=not subject.portable_nan)


def _large_integers(subject: Subject, case: Case) -> Iterator[Case]:
    """Values that neither float32 nor int32 can hold, nor even float64."""
    if subject.dtype not in _LARGE or subject.counts:
        return
    data = _data(subject, case)
    if not subject.takes_scalars and not subject.promotes:
        data = {index: operand for index, operand in data.items() if index == 0}
    large = _LARGE[subject.dtype]
    for pool in ([*large, *(-value for value in large)], large[-2:]):
        changed = {index: _with_some_replaced(operand, pool, 0.8) for index, operand in data.items()}
        yield from _each_and_all(case, "large_integers", changed)


def _extreme_floats(subject: Subject, case: Case) -> Iterator[Case]:
    """Values for which a textbook formula overflows, underflows or cancels."""
    if subject.hand_written and subject.dtype.is_floating_point and 0 in (data := _data(subject, case)):
        values = data[0].values
        narrow = subject.dtype.itemsize < 4  # then whether a sum overflows depends on where it is kept
        for changed in [values * 32, *shuffled([values / 1024, values + (64 if narrow else 4096)])]:
            yield case.with_operands({0: data[0].with_values(changed)}, "extreme_values", finite_only=narrow)


def _mixed_dtypes(subject: Subject, case: Case) -> Iterator[Case]:
    data = _data(subject, case)
    if not subject.promotes or len(data) < 2:
        return
    for dtype in shuffled([other for other in _OTHER_DTYPES if other is not subject.dtype]):
        index = random.choice([index for index in data if index not in case.targets])
        values = data[index].values
        values = (values.real if values.is_complex() else values).double().nan_to_num(0, 0, 0).clamp(-99, 99)
        yield case.with_operands({index: data[index].with_values(values.to(dtype))}, "mixed_dtypes")


def _scalars(subject: Subject, case: Case) -> Iterator[Case]:
    """A number, or a 0-dim tensor, which promotes as weakly and may lie on CPU, at an offset."""
    if not (subject.takes_scalars and case.args[:2] == (Slot(0), Slot(1)) and case.operands[0].values.dim()):
        return
    numbers = _SCALARS[:-1] if subject.counts or subject.dtype.itemsize < 8 else _SCALARS
    if subject.dtype.is_complex:
        numbers = (*numbers, 1 - 2j)  # type: ignore[assignment]
    choices = [(number, kind) for number in numbers for kind in ("number", random.choice(["cpu", "device"]))]
    for number, kind in shuffled([*choices, (3, "cpu_first"), (2.5, "cpu_first")]):
        if kind == "number":
            args = map_leaves(lambda leaf, number=number: number if leaf == Slot(1) else leaf, case.args)  # type: ignore[misc]
            yield case.replace(args=args, form="python_scalar")
            continue
        values = torch.tensor(number, dtype=torch.float64 if number == 0.1 else None)
        scalar = Operand(values, Layout((), 3), on_host=kind != "device")
        if kind != "cpu_first":
            yield case.with_operands({1: scalar}, "scalar_tensor")
        elif not case.targets and case.operands[1].values.dim() and not case.operands[1].requires_grad:
            yield case.with_operands({0: scalar}, "scalar_tensor")


def _same_operand(subject: Subject, case: Case) -> Iterator[Case]:
    """`x * x`, and `x.mul_(x)`, which reads what it writes."""
    if subject.takes_scalars and case.args[:2] == (Slot(0), Slot(1)):
        yield case.replace(args=(Slot(0), Slot(0), *case.args[2:]), form="same_operand")


LAYOUT_FORMS: dict[str, Form] = {
    **{name: _laid_out(name, layout) for name, layout in {**WRITABLE, **EXPANDED}.items()},
    "odd_unit_stride": _odd_unit_stride,
    "conj_view": _lazy("conj", lambda values: values.is_complex() and values.itemsize > 4),
    "neg_view": _lazy("neg", lambda values: values.dtype in (torch.float32, torch.float64, torch.complex64)),
}
VALUE_FORMS: dict[str, Form] = {
    "zero_size": _resized("zero_size", 0),
    "size_one": _resized("size_one", 1),
    "block_size": _resized("block_size", 33, 31, 32),
    "zero_dim": _zero_dim,
    "special_values": _special_values,
    "equal_elements": _ties,
    "large_integers": _large_integers,
    "extreme_values": _extreme_floats,
    "mixed_dtypes": _mixed_dtypes,
    "scalars": _scalars,
    "same_operand": _same_operand,
}
