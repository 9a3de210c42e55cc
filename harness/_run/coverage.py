"""How a device provides each of torch's ops.

The dispatcher knows that of a backend which registers kernels. A backend of tensor subclasses or modes tells
it nothing, so there each op is called once.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch
from torch._ops import OpOverload

from harness._errors import headline
from harness._inputs.case import DEVICE, Case
from harness._inputs.common_models import CallLog, ops_by_model, without_cpu_shortcuts
from harness._ranks.watchdog import START_LIMIT, watchdog
from harness._report.results import OpSupport
from harness._vendor.device import DeviceHarness
from harness._vendor.preflight import device_works
from harness._vendor.sides import device_side

_IMPLICIT = "CompositeImplicitAutograd"
_NON_FUNCTIONAL = "CompositeExplicitAutogradNonFunctional"
_COMPOSITE = (_IMPLICIT, "CompositeExplicitAutograd", _NON_FUNCTIONAL)
_NOT_FOR_DEVICES = re.compile(
    r"mkldnn|_mkl|nnpack|cudnn|miopen|_mps|fbgemm|_for_cpu|_test_|_foobar|quantiz|^_?q_|int_repr|sparse|nested"
)
# Outside torch's own devices, the first is a composite that only calls the second.
_HANDED_ON = {
    "convolution": "convolution_overrideable",
    "convolution_backward": "convolution_backward_overrideable",
    "copy_": "_copy_from",
}
_IN_TREE = ("cpu", "cuda", "mps")
_ALWAYS = ("empty.memory_format", "empty_strided", "copy_", "_to_copy")  # any model needs them to get there


def survey(
    harness: DeviceHarness, tell: Callable[..., None], thorough: bool, fatal: Mapping[str, str]
) -> None:
    """`fatal` has the ops that ended an earlier process. Unless `thorough`, only common ops are called."""
    warnings.simplefilter("ignore")
    calls: dict[OpOverload, Case] = {}
    used = {model: {_name(op) for op in ops} | {*_ALWAYS} for model, ops in ops_by_model(calls).items()}
    key = torch._C._dispatch_key_for_device(harness.device_type)
    with device_side(harness):
        plain = type(torch.empty(1, device=harness.device)) is torch.Tensor
    by_calling = not (plain and _has(key, "empty.memory_format"))
    if by_calling and thorough:
        _sample_the_rest(calls)
    samples = {_name(op): (op, case) for op, case in calls.items()}

    rows = []
    for name in _names():
        models = ", ".join(model for model, ops in used.items() if name in ops)
        if not by_calling:
            support, note = _registered(harness.device_type, key, name)
        elif name in fatal:
            support, note = "missing", f"a call ended the process: {fatal[name]}"
        elif _has(_IMPLICIT, name) and name not in samples:
            support, note = "composite", ""
        elif name in samples:
            tell(trying=name)
            support, note = _called(harness, *samples[name])
        else:
            support, note = "untried", ""
        rows.append(OpSupport(name, support, models, note))
    tell(rows=rows)


def _name(op: OpOverload) -> str:
    return str(op.name()).removeprefix("aten::")


def _has(key: str, name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)


@functools.cache
def _names() -> list[str]:
    """The ops that CPU can run on dense tensors."""
    every = (name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    return sorted(
        name
        for name in every
        if not _NOT_FOR_DEVICES.search(name)
        and not name.endswith(("_overrideable", "_overrideable.out"))
        and any(_has(key, name) for key in ("CPU", *_COMPOSITE))
    )


def _registered(device_type: str, key: str, name: str) -> tuple[str, str]:
    if _has(key, name) or _has(f"Autograd{key}", name):
        return "native", ""
    if name in _HANDED_ON and device_type not in _IN_TREE:
        other = _HANDED_ON[name]
        if _has(key, other):
            return "native", f"as {other}"
        # The other has a stub that raises, which a fallback does not replace.
        return "missing", f"it needs {other}"
    if _has(_NON_FUNCTIONAL, name) and _has("CPU", name) and (out := _out_variant(name)):
        support, _ = _registered(device_type, key, out)
        return "composite" if support == "native" else support, f"through {out}"
    if any(_has(each, name) for each in _COMPOSITE):
        return "composite", ""
    return "fallback" if torch._C._dispatch_has_backend_fallback(
        getattr(torch._C.DispatchKey, key)
    ) else "missing", ""


def _out_variant(name: str) -> str | None:
    """A structured op only allocates its result, and calls this."""

    def inputs(op: OpOverload) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in op._schema.arguments if not each.is_out]

    base, _, overload = name.partition(".")
    wanted = inputs(getattr(getattr(torch.ops.aten, base), overload or "default"))
    packet = getattr(torch.ops.aten, base.removesuffix("_"), None)
    for op in (getattr(packet, each) for each in packet.overloads()) if packet else ():
        if (
            any(each.is_out for each in op._schema.arguments)
            and inputs(op) == wanted
            and _name(op) in _names()
        ):
            return _name(op)
    return None


def _called(harness: DeviceHarness, op: OpOverload, case: Case) -> tuple[str, str]:
    watchdog.restart()
    if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
        case = case.replace(kwargs={**case.kwargs, "device": DEVICE})
    values = [operand.values.detach().clone() for operand in case.operands]
    try:
        with device_side(harness):
            args, kwargs = case.bind([each.to(harness.device) for each in values], harness.device)
            op(*args, **kwargs)
            harness.synchronize()
    except (Exception, SystemExit) as error:
        if not device_works(harness):
            raise SystemExit(1) from error  # only a new process can go on
        return "missing", headline(error)[:200]
    return "native", ""


def _sample_the_rest(calls: dict[OpOverload, Case]) -> None:
    """Add a call of each op that torch's samples reach, in any variant and backward."""
    watchdog.restart(START_LIMIT)
    with without_cpu_shortcuts():
        for call in _opinfo_calls():
            with contextlib.suppress(Exception), CallLog(calls):
                call()


def _opinfo_calls() -> Iterator[Callable[[], object]]:
    from harness._inputs.opinfo import OPS

    for op in OPS.values():
        dtypes = [dtype for dtype in (torch.float32, torch.int64) if dtype in op.supported_dtypes("cpu")]
        for dtype in dtypes[:1]:
            grad = dtype.is_floating_point and op.supports_autograd
            for sample in itertools.islice(op.sample_inputs_func(op, "cpu", dtype, grad), 6):
                yield functools.partial(_with_backward, op.op, sample.input, sample.args, sample.kwargs)
                if op.inplace_variant is not None and isinstance(sample.input, torch.Tensor):
                    target = sample.input.detach().clone()
                    yield functools.partial(op.inplace_variant, target, *sample.args, **sample.kwargs)


def _with_backward(
    fn: Callable[..., object], first: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> None:
    result = fn(first, *args, **kwargs)
    if (
        isinstance(output := result[0] if isinstance(result, tuple) else result, torch.Tensor)
        and output.requires_grad
    ):
        output.backward(torch.ones_like(output))
