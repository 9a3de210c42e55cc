"""One-line programs, each of which is its own question."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tests.hardware.probes import Questions
from tests.hardware.targets import Target


def scope(target: Target, set_up: str) -> dict[str, Any]:
    """The names that a line may use: those here, and those that `set_up` makes."""
    names: dict[str, Any] = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "aten": torch.ops.aten}
    names |= {"device": target.device, "module": target.module, "stall": target.stall}
    torch.manual_seed(0)
    exec(set_up, names)
    return names


def evaluate(line: str, names: dict[str, Any]) -> Any:
    """Run statements that are set apart by semicolons. If the last is an expression, give its value."""
    *statements, last = line.split("; ")
    exec("; ".join(statements), names)
    try:
        code = compile(last, "<probe>", "eval")
    except SyntaxError:
        code = compile(last, "<probe>", "exec")
    return eval(code, names)


def ask(
    target: Target, set_up: str, lines: str | Iterable[str], observe: Callable[[Callable[[], Any]], object]
) -> Questions:
    """A question for each line, which `observe` runs after a new `set_up`."""

    def answer(line: str) -> object:
        return observe(functools.partial(evaluate, line, scope(target, set_up)))

    for line in lines.strip().splitlines() if isinstance(lines, str) else lines:
        yield line.strip(), functools.partial(answer, line.strip())


def runs(call: Callable[[], Any]) -> None:
    call()


def value(call: Callable[[], Any]) -> object:
    result = call()
    return f"{result.dtype} {result.tolist()}" if isinstance(result, torch.Tensor) else result
