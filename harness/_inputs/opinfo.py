"""Subjects and samples from torch's database of ops. Importing this imports torch's test internals."""

from __future__ import annotations

import contextlib
import importlib
import itertools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from harness._inputs import op_facts
from harness._inputs.block_sizes import ALL_SIZES, KEY_SIZES, Make, outlier_samples, sized_samples
from harness._inputs.case import DEVICE, Case
from harness._inputs.operands import Operand
from harness._inputs.subject import Subject
from harness._inputs.unique_forms import CANONICAL, repeats_an_index
from harness._vendor.tolerances import EXACT, Tolerance

if TYPE_CHECKING:
    from torch.testing._internal.opinfo.core import OpInfo

_MAX_SAMPLES = 1500  # that are generated for one test to choose from
_MAX_ELEMENTS = 100_000  # of a sample that is kept


def torch_internals(name: str) -> ModuleType:
    # Importing these would freeze `torch.backends`' flags for the rest of the process.
    keep_flags = getattr(torch.backends, "__allow_nonbracketed_mutation", contextlib.nullcontext)
    with keep_flags():
        return importlib.import_module(f"torch.testing._internal.{name}")


_database = torch_internals("common_methods_invocations")
_core = torch_internals("opinfo.core")

OPS: dict[str, OpInfo] = {op.full_name: op for op in _database.op_db}


def subject_of(name: str, dtype: torch.dtype, *, in_place: bool = False) -> Subject:
    op = OPS[name]
    elementwise = _elementwise(op)
    hand_written = op_facts.hand_written(name)
    return Subject(
        name,
        _unseeded(op.inplace_variant if in_place else op.op),
        dtype,
        floor=EXACT if hand_written else _torch_tolerance(op, dtype),
        canonical=CANONICAL.get(name),
        portable_outputs=1 if op_facts.returns_extras(name, dtype.itemsize < 4) else None,
        avoids=op_facts.forms_to_avoid(name),
        pointwise=elementwise and hand_written,
        uninitialised=op_facts.uninitialised(name),
        sees_memory=name.startswith("as_strided"),
        structured=op_facts.structured(name),
        counts=op_facts.counts(name),
        unique_indices=op_facts.unique_indices(name),
        picks_one=op_facts.picks_one(name),
        portable_nan=op_facts.portable_nan(name) or (elementwise and not op_facts.counts(name)),
        promotes=op_facts.promotes(name),
        takes_scalars=op_facts.takes_scalars(name),
        hand_written=hand_written,
    )


def samples_of(name: str, dtype: torch.dtype, requires_grad: bool, limit: int = _MAX_SAMPLES) -> list[Case]:
    op = OPS[name]
    np.random.seed(0)
    cases = []
    # Not `op.sample_inputs`, which reseeds every device and walks the stack.
    for sample in itertools.islice(op.sample_inputs_func(op, "cpu", dtype, requires_grad), limit):
        if name == "to" and str(getattr(sample.args[0], "device", sample.args[0])).startswith("cuda"):
            continue  # torch adds these wherever CUDA is available, and then CPU's side would use it
        case = Case.of(
            (sample.input, *sample.args), sample.kwargs, differentiable_part=sample.output_process_fn_grad
        )
        if not case.operands and (op.is_factory_function or "dtype" in case.kwargs):
            case = case.replace(kwargs={**case.kwargs, "device": DEVICE})
        if (index := op_facts.ON_HOST.get(name, len(case.operands))) < len(case.operands):
            case = case.with_operands({index: Operand(case.operands[index].values, on_host=True)}, case.form)
        if name == "byte" and (dtype.is_floating_point or dtype.is_complex):  # negative floats are undefined
            case = case.with_operands(
                {0: case.operands[0].with_values(sample.input.detach().abs().to(dtype))}, "plain"
            )
        if case.size <= _MAX_ELEMENTS and not repeats_an_index(
            name, (sample.input, *sample.args), sample.kwargs
        ):
            cases.append(case)
    return cases


def block_samples(name: str, dtype: torch.dtype, requires_grad: bool, thorough: bool) -> Iterator[Case]:
    op, sizes = OPS[name], ALL_SIZES if thorough else KEY_SIZES
    makers = [_maker(dtype, requires_grad, **limits) for limits in _domains(op, dtype)]
    yield from sized_samples(name, makers, sizes, _fixed_kwargs(op, dtype) if _elementwise(op) else None)
    extremum = name.startswith(("max.reduction", "min.reduction"))
    if not requires_grad and (extremum or name == "aminmax" or isinstance(op, _core.ReductionOpInfo)):
        yield from outlier_samples(
            dtype, sizes, whole=not name.endswith("with_dim"), along=not name.endswith("no_dim")
        )


def _elementwise(op: OpInfo) -> bool:
    return isinstance(op, (_core.UnaryUfuncInfo, _core.BinaryUfuncInfo))


def _fixed_kwargs(op: OpInfo, dtype: torch.dtype) -> dict[str, Any]:
    return dict(op.sample_kwargs("cpu", dtype, torch.ones(1, dtype=dtype))[0])


def _domains(op: OpInfo, dtype: torch.dtype) -> list[dict[str, Any]]:
    if isinstance(op, _core.BinaryUfuncInfo):
        return [op.lhs_make_tensor_kwargs, op.rhs_make_tensor_kwargs]
    if isinstance(op, _core.UnaryUfuncInfo) and dtype.is_floating_point:
        low, high = op.domain
        return [{"low": None if low is None else low + 0.01, "high": None if high is None else high - 0.01}]
    return [{"low": 0.9, "high": 1.1}] if op.name == "cumprod" and dtype.is_floating_point else [{}]


def _maker(dtype: torch.dtype, requires_grad: bool, **limits: Any) -> Make:
    return lambda *shape: torch.testing.make_tensor(
        shape, dtype=dtype, device="cpu", requires_grad=requires_grad, **limits
    )


def _unseeded(fn: Callable[..., object]) -> Callable[..., object]:
    """`fn`, without the fixed seed that OpInfo gives a random op. The harness needs to see that it draws.

    torch's own tests may share this process, so the seeding is off only during the call.
    """

    def call(*args: object, **kwargs: object) -> object:
        # Not `mock.patch`, which takes longer than a small op.
        names = vars(_database)
        seeded, names["wrapper_set_seed"] = names["wrapper_set_seed"], _just_call
        try:
            return fn(*args, **kwargs)
        finally:
            names["wrapper_set_seed"] = seeded

    call.__wrapped__ = fn  # type: ignore[attr-defined]
    return call


def _just_call(fn: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return fn(*args, **kwargs)


def _torch_tolerance(op: OpInfo, dtype: torch.dtype) -> Tolerance:
    """The loosest that torch's own tests allow this op, on any device."""
    loosest = EXACT
    for entry in op.decorators:
        for decorator in getattr(entry, "decorators", [entry]):
            if (
                type(decorator).__name__ in ("toleranceOverride", "precisionOverride")
                and dtype in decorator.d
            ):
                given = decorator.d[dtype]
                loosest = loosest.or_looser(
                    Tolerance(getattr(given, "rtol", 0.0), getattr(given, "atol", given))
                )
    return loosest
