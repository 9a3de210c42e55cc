"""The script for one case of an op or a module: one function, which runs on CPU and then on the device."""

from __future__ import annotations

import textwrap

import torch

from harness._inputs import unique_forms
from harness._inputs.case import leaves
from harness._inputs.check import CaseCheck
from harness._inputs.form_log import FailedCase
from harness._inputs.observe import differentiable_outputs, incoming_gradients
from harness._inputs.operands import CPU, Operand
from harness._run.repro import definitions
from harness._run.repro.literals import imports_for, path_of, source_of, tensor_source
from harness._run.repro.recorder import Recorder
from harness._testing import compare


def body(check: CaseCheck, failure: FailedCase | None) -> str:
    """Without a `failure`, or for one that is an exception, the script only makes the call."""
    inputs: list[str] = []
    lines: list[str] = []
    for index, operand in enumerate(check.case.operands):
        _place(f"t{index}", operand, check.case.bare, inputs, lines)
    with torch.random.fork_rng(devices=[]):  # the test that is under way must keep its inputs
        lines += _call(check, inputs)
    wrong = failure is not None and failure.__cause__ is None and check.looking_at is not None
    seen, comparison = _comparison(check, failure) if failure and wrong else ("outputs", "")
    function = "def run(device):\n" + textwrap.indent("\n".join([*lines, f"return {seen}"]), "    ")
    ending = comparison or (
        'run("cpu")\nwith backend.on_device():\n'
        "    print([each.cpu() if torch.is_tensor(each) else each for each in run(device)])"
    )
    source = "\n\n\n".join(filter(None, ["\n".join(inputs), function, ending]))
    return imports_for(source) + source


def _place(name: str, operand: Operand, bare: bool, inputs: list[str], lines: list[str]) -> None:
    source = operand.source(bare)
    inputs.append(f"{name}_data = {tensor_source(source)}")
    copy = f"{name}_data.clone()" if operand.on_host else f"{name}_data.to(device, copy=True)"
    if bare or not operand.dense:
        lines.append(f"{name} = {copy}{'.requires_grad_()' * operand.requires_grad}")
        return
    strides, offset, conj, neg = operand.layout
    view = f"{name}_memory.as_strided({[*operand.values.shape]}, {[*strides]}, {offset}){'.conj()' * conj}"
    view = f"torch._neg_view({view})" if neg else view
    lines += [
        f"{name}_memory = {copy}",
        f"{name} = {view}{'.detach().requires_grad_()' * operand.requires_grad}",
    ]


def _call(check: CaseCheck, inputs: list[str]) -> list[str]:
    """A module, or one of OpInfo's lambdas, has no name in torch, so the calls that it makes are recorded."""
    case, subject, recorder = check.case, check.subject, Recorder(None)
    tensors = [operand.place(CPU, case.bare).tensor for operand in case.operands]
    for index, tensor in enumerate(tensors):
        recorder.name(tensor, f"t{index}")
    args, kwargs = case.bind(tensors, CPU)
    fn = case.fn or subject.fn
    direct = getattr(fn, "__wrapped__", fn)
    if path_of(direct):  # what it calls in turn may depend on the device
        result = recorder.record(direct, args, kwargs)
    else:
        with recorder:
            result = fn(*args, **kwargs)
    if not check.backward:
        source, last = recorder.last
        if last is result and not any(map(torch.is_tensor, leaves(result))):  # such as `equal`, or `item`
            ending = [f"outputs = [{source}]"]
        else:
            ending = [f"outputs = {recorder.source(leaves(result)[: subject.portable_outputs])}"]
    else:
        with recorder:
            outputs = differentiable_outputs(case, result)
        ending = []
        for index, operand in enumerate(incoming_gradients(subject, case, check.host, outputs)):
            _place(f"g{index}", operand, case.bare, inputs, ending)
        wanted = ", ".join(f"t{index}" for index, each in enumerate(case.operands) if each.requires_grad)
        incoming = ", ".join(f"g{index}" for index in range(len(outputs)))
        ending.append(
            f"outputs = torch.autograd.grad({recorder.source(outputs)}, [{wanted}], [{incoming}], "
            "materialize_grads=True)"
        )
    return [*recorder.everything(), *ending]


def _comparison(check: CaseCheck, failure: FailedCase) -> tuple[str, str]:
    """What `run` returns, and the lines that compare it."""
    assert check.looking_at is not None
    kind, index = check.looking_at
    output, bare = f"outputs[{index}]", check.case.bare
    rtol, atol = failure.compared[2] if failure.compared else (0, 0)
    both = 'expected = run("cpu")\nwith backend.on_device():\n    actual = run(device)\n'
    close = f"torch.testing.assert_close(actual, expected, rtol={rtol:g}, atol={atol:g}, equal_nan=True)"
    equal = 'assert actual == expected, f"got {actual}, and CPU gives {expected}"'

    if failure.symptom == "wrong result":
        return "[torch.Tensor if torch.is_tensor(each) else type(each) for each in outputs]", both + equal
    if failure.symptom == "wrong device":
        return (
            f"{output}.device",
            "with backend.on_device():\n    actual, expected = run(device), device\n"
            + equal.replace("CPU gives", "it should be"),
        )
    if failure.symptom == "wrong aliasing":
        operands = ", ".join(f"t{number}" for number, each in enumerate(check.case.operands) if each.dense)
        address = "untyped_storage().data_ptr()"
        shared = f"[{output}.{address} == each.{address} for each in [{operands}]]"
        return (
            f"{{'shares': {shared}, 'strides': {output}.stride(), 'offset': {output}.storage_offset()}}",
            both + equal,
        )
    if kind == "operand":
        if failure.symptom == "stray write":
            operand = check.case.operands[index]
            geometry = [*operand.values.shape], [*operand.layout.strides], operand.layout.offset
            mask = "outside = torch.ones(len(expected), dtype=torch.bool)\n"
            mask += f"outside.as_strided{geometry}.fill_(False)\n"
            return (
                f"t{index}_memory.cpu()",
                f"{both}{mask}actual, expected = actual[outside], expected[outside]\n{close}",
            )
        return f"t{index}{'.detach()' if bare else '_memory'}.cpu()", both + close
    if kind == "target":
        twice = "with backend.on_device():\n    actual, expected = run(device)\n"
        return f"t{index}.cpu(), outputs[{check.case.targets.index(index)}].cpu()", twice + close
    if kind == "repeat":
        seed = (
            f"torch.{check.site.device.type}.manual_seed_all"
            if check.site.device != CPU
            else "torch.manual_seed"
        )
        twice = "".join(
            f"    {seed}({check.case.size})\n    {name} = run(device)\n" for name in ("expected", "actual")
        )
        return f"{output}.detach().cpu()", f"with backend.on_device():\n{twice}{close}"
    if failure.compared is None:  # a number, and no tensor
        return output, both + equal
    if kind == "result" and index >= check.result_count:
        return f"t{check.updated[index - check.result_count]}.detach().cpu()", both + close
    if kind == "result" and check.subject.canonical and not check.backward:
        return "[each.detach().cpu() for each in outputs]", both + _reduced(check, index) + close
    dense = (
        ""
        if failure.symptom != "wrong values" or all(each.dense for each in check.case.operands)
        else ".to_dense()"
    )
    return f"{output}.detach().cpu(){dense}", both + close


def _reduced(check: CaseCheck, index: int) -> str:
    """Lines that bring each of an op's right answers to one form."""
    before = [operand.effective_values() for operand in check.case.operands]
    arguments = source_of(check.case.bind(before, CPU), lambda value: None)
    function = definitions.table_entry(unique_forms, "CANONICAL", check.subject.name, also=compare)
    return (
        f"\n# Several answers are right, so each side's is reduced to what they have in common.\n{function}\n"
        f"arguments = {arguments}\n"
        f"actual, expected = (reduced(*arguments, each)[{index}] for each in (actual, expected))\n"
    )
