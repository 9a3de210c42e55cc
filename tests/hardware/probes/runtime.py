"""When the device starts, and what its streams, events and statistics look like."""

from __future__ import annotations

import functools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from tests.hardware import outcomes
from tests.hardware.probes import Questions, snippets
from tests.hardware.targets import Target


def _in_child(target: Target, line: str) -> outcomes.Outcome:
    def answer(pipe: Any) -> None:
        pipe.send(outcomes.attempt(lambda: snippets.evaluate(line, snippets.scope(target, ""))))

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=answer, args=(theirs,))
    child.start()
    theirs.close()
    outcome: outcomes.Outcome = ours.recv()
    child.join()
    return outcome


def lazy_start(target: Target) -> dict[str, outcomes.Outcome]:
    """Whether the device has started after each call, as the first in its process."""
    lines = """
        pass
        module.is_available()
        module.device_count()
        module.manual_seed(0)
        module.empty_cache()
        module.memory_allocated()
        module.memory_stats()
        module.current_device()
        module.set_device(0)
        module.get_device_name()
        module.current_stream()
        module.Event()
        module.Stream()
        module.synchronize()
        module.get_rng_state()
        torch.accelerator.is_available()
        torch.accelerator.current_accelerator()
        torch.accelerator.current_device_index()
        torch.accelerator.set_device_index(0)
        torch.Generator(device)
        torch.autocast(device)
        torch.ones(1).pin_memory()
        torch.ones(1, requires_grad=True).sum().backward()
        torch.empty(0, device=device)
    """
    stripped = [line.strip() for line in lines.strip().splitlines()]
    return {line: _in_child(target, f"{line}; module.is_initialized()") for line in stripped}


def forked_child(target: Target) -> outcomes.Outcome:
    torch.ones(1, device=target.device)
    return _in_child(target, "torch.ones(1, device=device).item()")


def statistics(target: Target) -> dict[str, str]:
    torch.ones(1, device=target.device)
    sources = {"module": target.module, "accelerator": torch.accelerator}
    keys = {name: " ".join(sorted(source.memory_stats())) for name, source in sources.items()}
    return {f"{name}.memory_stats()": text for name, text in keys.items()}


def streams(target: Target) -> Questions:
    lines = """
        len({module.Stream().stream_id for _ in range(100)})
        module.Stream(priority=-100).priority
        module.Event().query()
        module.current_stream() == module.default_stream()
        len(module.get_rng_state())
        torch.rand(4, device=device); module.get_rng_state()[8].item()
    """
    yield from snippets.ask(target, "", lines, snippets.value)


def backward_from_another_thread(target: Target) -> str:
    """The stream on which backward runs, if another thread starts it from another stream."""
    seen = []
    forward, other = target.module.Stream(), target.module.Stream()
    with target.module.stream(forward):
        doubled = torch.ones(4, device=target.device, requires_grad=True) * 2
        doubled.register_hook(lambda _: seen.append(target.module.current_stream()))
        loss = doubled.sum()

    def backward() -> None:
        other.wait_stream(forward)
        with target.module.stream(other):
            loss.backward()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(backward).result()
    return "the forward's" if seen == [forward] else "another"


def races(target: Target) -> Questions:
    set_up = """
main, side = module.current_stream(), module.Stream()
x = torch.zeros(256, device=device)
x.fill_(0).sum().item()

def read_of_a_side_stream(order):
    with module.stream(side):
        stall()
        x.fill_(1)
    order()
    return x.sum().item() == 256

def reuse_of_freed_memory(protect):
    with module.stream(side):
        batch, spare = torch.ones(256, device=device), torch.ones(256, device=device)
    main.wait_stream(side)
    stall()
    total = batch.sum()
    protect(batch)
    del batch
    with module.stream(side):
        torch.zeros(256, device=device)
    return total.item() == 256
"""

    def answer(line: str) -> str:
        return "safe" if snippets.evaluate(line, snippets.scope(target, set_up)) else outcomes.RACES

    for line in (
        "read_of_a_side_stream(lambda: main.wait_stream(side))",
        "read_of_a_side_stream(lambda: None)",
        "reuse_of_freed_memory(lambda batch: batch.record_stream(main))",
        "reuse_of_freed_memory(lambda batch: None)",
    ):
        yield line, functools.partial(answer, line)
