"""The doctor's self-test: one short program for each part of the device."""

from __future__ import annotations

import copy
import io
import os
from collections.abc import Callable
from importlib import metadata

import torch
import torch.distributed as dist

import fakeaccel
from fakeaccel._cli import survey
from fakeaccel._identity import identity
from fakeaccel._machine.state import machine
from fakeaccel._registry import registry


def _last_device() -> torch.device:
    return torch.device(identity.name, machine.settings.device_count - 1)


def _expect(kind: type[Exception], mistake: Callable[[], object]) -> None:
    try:
        mistake()
    except kind:
        return
    raise AssertionError(f"the mistake did not raise {kind.__name__}")


def _training() -> None:
    model, batch = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.randn(3, 4)
    twin = copy.deepcopy(model).to(_last_device())
    for each, inputs in ((model, batch), (twin, batch.to(_last_device()))):
        each(inputs).sum().backward()
    torch.testing.assert_close(
        [p.grad for p in twin.parameters()], [p.grad for p in model.parameters()], check_device=False
    )


def _saving() -> None:
    tensor, file = torch.arange(4.0, device=_last_device()), io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file), tensor)


def _mismatch() -> None:
    _expect(fakeaccel.DeviceMismatchError, lambda: torch.ones(2, device=_last_device()) + torch.ones(2))


def _race() -> None:
    with fakeaccel.configure(races=True):
        with torch.Stream(_last_device()):
            tensor = torch.ones(2, device=_last_device())
        _expect(fakeaccel.StreamRaceError, tensor.sum)


def _rank(rank: int) -> torch.Tensor:
    device = torch.device(identity.name, int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(identity.backend, device_id=device)
    tensor = torch.tensor([rank + 1.0], device=device)
    dist.all_reduce(tensor)
    dist.destroy_process_group()
    return tensor.cpu()


def _ranks() -> None:
    torch.testing.assert_close(fakeaccel.spawn(_rank, nprocs=2), [torch.tensor([3.0])] * 2)


def _children() -> None:
    if not metadata.entry_points(group="torch.backends", name="fakeaccel"):
        raise AssertionError("torch cannot find fakeaccel's entry point: install the package with pip")
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        raise AssertionError("TORCH_DEVICE_BACKEND_AUTOLOAD is off, so each child must call install() itself")


def _patches() -> None:
    survey.try_patches()
    if gone := [each.name for each in registry.patches if each.gone]:
        raise AssertionError(f"a target has gone, as listed below, for {', '.join(gone)}")


TESTS: dict[str, Callable[[], None]] = {
    "a backward pass gives CPU's gradients": _training,
    "a saved tensor loads onto its device": _saving,
    "mixing devices is refused": _mismatch,
    "a race between streams is caught": _race,
    "two ranks agree on an all_reduce": _ranks,
    "child processes will have the device": _children,
    "every patch applies to this torch": _patches,
}
