"""Which uses of host memory race with a copy. On CUDA, a race shows as a wrong value behind a stall."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tests.hardware import outcomes
from tests.hardware.probes import Questions, snippets
from tests.hardware.targets import Target

_SET_UP = """
pageable, pinned = torch.zeros(4, 4), torch.zeros(4, 4).pin_memory()
ones, out = torch.ones(4, 4, device=device), torch.full((4, 4), 7.0, device=device)
later = dict(non_blocking=True)
"""


def _ask(target: Target, lines: list[str]) -> Questions:
    def answer(line: str) -> str:
        def prepare() -> Callable[[], object]:
            return functools.partial(snippets.evaluate, line, snippets.scope(target, _SET_UP))

        prepare()()  # loading a kernel, or pinning new memory, would wait
        target.module.synchronize()
        program = prepare()
        target.module.synchronize()
        target.stall()
        return "safe" if program() else outcomes.RACES

    return ((line, functools.partial(answer, line)) for line in lines)


def source_refilled_after_an_upload(target: Target) -> Questions:
    uploads = """
        out = pinned.to(device)
        out = pinned.to(device, **later)
        out = pageable.to(device, **later)
        out = pinned[:2].to(device, **later)
        out = pinned[:, :2].to(device, **later)
        out = pinned.t().to(device, **later)
        out = pinned[0].expand(4, 4).to(device, **later)
        out = pinned.to(device, torch.float16, **later)
        out = pinned.to(device, torch.float64, **later)
        out = pinned.t().to(device, torch.float16, **later)
        out.copy_(pinned, **later)
        out.copy_(pinned.t(), **later)
        out.t().copy_(pinned, **later)
        out.t().copy_(pinned.t(), **later)
        out.copy_(pinned[0], **later)
        out = out[:, 0].copy_(pinned[0], **later)
        out = out.half().copy_(pinned, **later)
    """
    check = "pinned.fill_(1); pageable.fill_(1); not out.any().item()"
    yield from _ask(target, [f"{line.strip()}; {check}" for line in uploads.strip().splitlines()])


def target_read_after_a_download(target: Target) -> Questions:
    downloads = """
        got = pinned.copy_(ones)
        got = pinned.copy_(ones, **later)
        got = pageable.copy_(ones, **later)
        got = pinned[:2].copy_(ones[:2], **later)
        got = pinned[:, :2].copy_(ones[:, :2], **later)
        got = pinned[0].copy_(ones[:, 0], **later)
        got = pinned.copy_(ones.t(), **later)
        got = pinned.t().copy_(ones, **later)
        got = pinned.t().copy_(ones.t(), **later)
        got = pinned.copy_(ones[0], **later)
        got = pinned.copy_(ones.half(), **later)
        got = pinned[:, :2].copy_(ones[:, :2].half(), **later)
    """
    yield from _ask(target, [f"{line.strip()}; got.eq(1).all()" for line in downloads.strip().splitlines()])


def pending_download_uploaded_again(target: Target) -> Questions:
    uploads = """
        pinned.to(device)
        pinned.to(device, **later)
        pinned.t().to(device, **later)
        pinned[:, :2].to(device)
        pinned[:, :2].to(device, **later)
        pinned.to(device, torch.float16)
        pinned.to(device, torch.float16, **later)
        out.copy_(pinned.t(), **later)
        out.copy_(pinned[0], **later)
    """
    form = "pinned.copy_(ones, **later); {}.eq(1).all().item()"
    yield from _ask(target, [form.format(line.strip()) for line in uploads.strip().splitlines()])


def pinning(target: Target) -> Questions:
    lines = """
        ones.to("cpu", **later).is_pinned()
        ones.to("cpu", torch.float16, **later).is_pinned()
        ones.cpu().is_pinned()
        pinned[1:].is_pinned()
        pinned.clone().is_pinned()
        torch.empty_like(pinned).is_pinned()
        pinned.pin_memory() is pinned
        ones.is_pinned()
        ones.pin_memory()
    """
    yield from snippets.ask(target, _SET_UP, lines, snippets.value)
