"""Subjects and samples from torch's database of modules. A module's state is passed as operands."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from harness._inputs.case import Case, map_leaves
from harness._inputs.forms import shuffled
from harness._inputs.opinfo import torch_internals
from harness._inputs.subject import Subject
from harness._testing.compare import widen

if TYPE_CHECKING:
    from torch.testing._internal.common_modules import ModuleInfo, ModuleInput

MODULES: dict[str, ModuleInfo] = {info.name: info for info in torch_internals("common_modules").module_db}


def subject_of(name: str, dtype: torch.dtype) -> Subject:
    return Subject(name, MODULES[name].module_cls, dtype, structured=True)


def samples_of(name: str, dtype: torch.dtype, requires_grad: bool, limit: int) -> list[Case]:
    info = MODULES[name]
    inputs = [
        (sample, training)
        for training in ([True, False] if info.train_and_eval_differ and not requires_grad else [True])
        for sample in info.module_inputs_func(
            info, device="cpu", dtype=dtype, requires_grad=requires_grad, training=training
        )
        if sample.forward_input is not None
    ]
    return [
        _case(info, sample, training, dtype, requires_grad) for sample, training in shuffled(inputs)[:limit]
    ]


def _case(
    info: ModuleInfo, sample: ModuleInput, training: bool, dtype: torch.dtype, requires_grad: bool
) -> Case:
    made, given = sample.constructor_input, sample.forward_input
    module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
    if info.is_lazy:
        module(*given.args, **given.kwargs)
    for part in module.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
        elif isinstance(part, torch.nn.MultiheadAttention):
            part.dropout = 0.0
    # A fresh norm scales by one and shifts by zero, which would hide a kernel that forgets to.
    state = {
        key: (widen(value.detach()) + torch.rand(value.shape) / 8)
        .to(value.dtype)
        .requires_grad_(requires_grad)
        for key, value in module.named_parameters()
    }
    state |= {key: value.detach() for key, value in module.named_buffers()}
    arguments = map_leaves(_unpacked, (tuple(given.args), dict(given.kwargs)))
    return Case.of([*arguments, state], fn=functools.partial(_call, module))


def _unpacked(leaf: object) -> object:
    return (
        torch.nn.utils.rnn.pad_packed_sequence(leaf)[0]
        if isinstance(leaf, torch.nn.utils.rnn.PackedSequence)
        else leaf
    )


def _call(
    module: torch.nn.Module,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    state: dict[str, torch.Tensor],
) -> object:
    return torch.func.functional_call(module, state, args, kwargs)
