"""Making one call on one device, and bringing back everything that it did."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from harness._errors import Mismatch
from harness._inputs.case import Case, leaves
from harness._inputs.operands import CPU, Operand, Placed, awkward
from harness._inputs.subject import Subject
from harness._vendor.sides import host_side

GRADIENT_FORMS = ("contiguous", "sliced", "transposed", "expanded", "offset", "channels_last")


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
    targets: dict[int, torch.Tensor]  # the operands that were to be written, where `views` cannot tell


class Site(NamedTuple):
    """Where a call is made, and what can be asked there."""

    device: torch.device = CPU
    context: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    addresses: bool = True  # whether storages have them, so that aliasing shows
    gradient_forms: tuple[str, ...] = GRADIENT_FORMS


def observe(subject: Subject, case: Case, site: Site, *, backward: bool = False) -> Observation:
    # Inputs are built outside the device's context, and so are the operands that stay on CPU.
    for operand in case.operands:
        operand.source(case.bare)
    hosted = [operand.place(CPU, case.bare) if operand.on_host else None for operand in case.operands]
    with site.context():
        placed = [
            here or operand.place(site.device, case.bare)
            for here, operand in zip(hosted, case.operands, strict=True)
        ]
        args, kwargs = case.bind([each.tensor for each in placed], site.device)
        result = (case.fn or subject.fn)(*args, **kwargs)
        if backward:
            outputs = _gradients(subject, case, site, placed, result)
        else:
            outputs = leaves(result)[: subject.portable_outputs]
        pairs = list(zip(placed, hosted, strict=True))
        aliasing = site.addresses and not backward
        seen = Observation(
            [_to_host(output) for output in outputs],
            [output.device if isinstance(output, torch.Tensor) else None for output in outputs],
            [_view(output, placed) if aliasing else None for output in outputs],
            [each.memory if here or each.memory is None else each.memory.cpu() for each, here in pairs],
            {} if site.addresses else {index: _to_host(placed[index].tensor) for index in case.targets},
        )
        after = [each.tensor if here else _to_host(each.tensor) for each, here in pairs] if case.bare else []
    for index, values in enumerate(after):
        seen.memories[index] = _as_memory(case.operands[index], values)
    return seen


def _as_memory(operand: Operand, values: torch.Tensor) -> torch.Tensor | None:
    """The storage that a bare operand would have had, with the values that it ended with."""
    if not operand.dense or (values.shape, values.dtype) != (operand.values.shape, operand.values.dtype):
        return None
    memory = operand.memory.clone()
    operand.view(memory).copy_(values.detach())
    return memory


def differentiable_outputs(case: Case, result: object) -> list[torch.Tensor]:
    result = case.differentiable_part(result) if case.differentiable_part else result
    outputs = [each for each in leaves(result) if isinstance(each, torch.Tensor) and each.requires_grad]
    return [output if output.layout is torch.strided else output.to_dense() for output in outputs]


def incoming_gradients(
    subject: Subject, case: Case, site: Site, outputs: list[torch.Tensor]
) -> list[Operand]:
    """They are awkward too: that of a sum, for one, is expanded."""
    forms = [form for form in site.gradient_forms if form not in subject.avoids]
    form = forms[(case.size + len(case.form)) % len(forms)]
    described = [(output.shape, output.dtype) for output in outputs]
    with host_side():
        operands = [_incoming(shape, dtype, form) for shape, dtype in described]
        for operand in operands:
            operand.source(case.bare)
    return operands


def _gradients(
    subject: Subject, case: Case, site: Site, placed: list[Placed], result: object
) -> list[torch.Tensor]:
    if not (outputs := differentiable_outputs(case, result)):
        raise Mismatch("no gradient", "no output requires one")
    inputs = [
        each.tensor for each, operand in zip(placed, case.operands, strict=True) if operand.requires_grad
    ]
    incoming = [
        operand.place(output.device, case.bare).tensor
        for operand, output in zip(incoming_gradients(subject, case, site, outputs), outputs, strict=True)
    ]
    gradients = torch.autograd.grad(outputs, inputs, incoming, allow_unused=True)
    return [
        torch.zeros(each.shape, dtype=each.dtype, device=each.device) if gradient is None else gradient
        for each, gradient in zip(inputs, gradients, strict=True)
    ]


@functools.lru_cache(maxsize=8)
def _incoming(shape: torch.Size, dtype: torch.dtype, form: str) -> Operand:
    wide = torch.complex64 if dtype.is_complex else torch.float32
    values = torch.randn(shape, dtype=wide, generator=torch.Generator(CPU).manual_seed(0))
    # Rounded to what every dtype holds, so that a run in a wider one gets the same gradient.
    values = (
        torch.view_as_complex(_coarse(torch.view_as_real(values))) if dtype.is_complex else _coarse(values)
    )
    return awkward(values.to(dtype), form)


def _coarse(values: torch.Tensor) -> torch.Tensor:
    return (values * 32).round() / 32


def _to_host(output: Any) -> Any:
    if not isinstance(output, torch.Tensor):
        return output
    output = (output.detach() if output.requires_grad else output).cpu()
    return output if output.layout is torch.strided else output.to_dense()


def _view(output: object, placed: list[Placed]) -> View | None:
    if isinstance(output, torch.Tensor) and output.layout is torch.strided and output.numel():
        address = output.untyped_storage().data_ptr()
        for index, (tensor, _) in enumerate(placed):
            if tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() == address:
                strides = tuple(
                    step for size, step in zip(output.shape, output.stride(), strict=True) if size > 1
                )
                return View(index, strides, int(output.storage_offset()))
    return None
