"""Making one call on one device, and bringing back everything that it did."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from harness._inputs.case import Case, leaves
from harness._inputs.operands import CPU, Placed, awkward
from harness._inputs.subject import Subject

_GRADIENT_FORMS = ("contiguous", "sliced", "transposed", "expanded", "offset", "channels_last")


class View(NamedTuple):
    """How an output lies in the memory of an operand."""

    operand: int
    strides: tuple[int, ...]  # those of its dimensions longer than 1
    offset: int


class Observation(NamedTuple):
    outputs: list[Any]  # with tensors moved to CPU
    devices: list[torch.device | None]  # where each was
    views: list[View | None]
    memories: list[torch.Tensor | None]  # each operand's storage afterwards, on CPU


def observe(subject: Subject, case: Case, device: torch.device, *, backward: bool = False) -> Observation:
    placed = [operand.place(device) for operand in case.operands]
    args, kwargs = case.bind([each.tensor for each in placed], device)
    result = (case.fn or subject.fn)(*args, **kwargs)
    outputs = (
        _gradients(subject, case, placed, result) if backward else leaves(result)[: subject.portable_outputs]
    )
    return Observation(
        [_to_host(output) for output in outputs],
        [output.device if isinstance(output, torch.Tensor) else None for output in outputs],
        [None if backward else _view(output, placed) for output in outputs],
        [None if each.memory is None else each.memory.cpu() for each in placed],
    )


def _gradients(subject: Subject, case: Case, placed: list[Placed], result: object) -> list[torch.Tensor]:
    result = case.differentiable_part(result) if case.differentiable_part else result
    outputs = [each for each in leaves(result) if isinstance(each, torch.Tensor) and each.requires_grad]
    outputs = [output.to_dense() for output in outputs]
    inputs = [each.tensor for each in placed if each.tensor.requires_grad]
    # The incoming gradient is awkward too: that of a sum, for one, is expanded.
    forms = [form for form in _GRADIENT_FORMS if form not in subject.avoids]
    form = forms[(case.size + len(case.form)) % len(forms)]
    incoming = [_incoming(output.shape, output.dtype, form)(output.device).tensor for output in outputs]
    gradients = torch.autograd.grad(outputs, inputs, incoming, allow_unused=True)
    return [
        torch.zeros(each.shape, dtype=each.dtype).to(each.device) if gradient is None else gradient
        for each, gradient in zip(inputs, gradients, strict=True)
    ]


@functools.lru_cache(maxsize=8)
def _incoming(shape: torch.Size, dtype: torch.dtype, form: str) -> Callable[[torch.device], Placed]:
    wide = torch.complex64 if dtype.is_complex else torch.float32
    values = torch.randn(shape, dtype=wide, generator=torch.Generator(CPU).manual_seed(0))
    # Rounded to what every dtype holds, so that a run in a wider one gets the same gradient.
    values = (
        torch.view_as_complex(_coarse(torch.view_as_real(values))) if dtype.is_complex else _coarse(values)
    )
    return awkward(values.to(dtype), form).place


def _coarse(values: torch.Tensor) -> torch.Tensor:
    return (values * 32).round() / 32


def _to_host(output: object) -> object:
    if not isinstance(output, torch.Tensor):
        return output
    output = output.detach().cpu()
    return output if output.layout is torch.strided else output.to_dense()


def _view(output: object, placed: list[Placed]) -> View | None:
    if isinstance(output, torch.Tensor) and output.layout is torch.strided and output.numel():
        address = output.untyped_storage().data_ptr()
        for index, (tensor, memory) in enumerate(placed):
            if memory is not None and tensor.untyped_storage().data_ptr() == address:
                strides = tuple(
                    step for size, step in zip(output.shape, output.stride(), strict=True) if size > 1
                )
                return View(index, strides, int(output.storage_offset()))
    return None
