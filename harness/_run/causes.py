"""Finding the likely cause of a failure, so that one broken kernel does not read as a thousand bugs."""

from __future__ import annotations

import contextlib
import functools
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from harness._errors import GAP_CLOSED, Mismatch, ReferenceFailed, headline, without_addresses
from harness._inputs.case import leaves, map_leaves
from harness._inputs.check import CaseCheck
from harness._inputs.form_log import FailedCase
from harness._inputs.operands import CPU
from harness._ranks.watchdog import watchdog
from harness._testing.compare import far_apart, identical
from harness._testing.entry import Entry
from harness._testing.execute import execute
from harness._vendor.device import DeviceHarness
from harness._vendor.sides import device_side, has_context
from harness._vendor.support import support_of
from harness._vendor.tolerances import dtype_name

_COPIES = ("_to_copy", "copy", "clone")
_UNSPECIFIED = re.compile(
    r"(new_)?empty|resize|set$|as_strided_|record_stream|_?pin|is_pinned|_conj$|_neg_view"
)


def likely_cause(harness: DeviceHarness, entry: Entry, error: BaseException) -> str:
    """A description that is the same for every failure with this cause."""
    if isinstance(error, Mismatch) and error.symptom == GAP_CLOSED:
        return "known gaps that now pass"
    if isinstance(error, ReferenceFailed):
        return evident_cause(entry, error)
    for dtype in (torch.float32, entry.params.get("dtype")):
        if isinstance(dtype, torch.dtype) and (cause := _broken_transfer(harness, dtype)):
            return cause

    replay: Callable[[], object] | None = None
    if isinstance(error, FailedCase) and isinstance(error.check, CaseCheck):
        replay = error.check.replay
    elif entry.suite._replayable and not entry.ranks:
        replay = functools.partial(execute, harness, entry)
    # Kernels are checked on copies of whole storages, and from within the device's own calls.
    unable = has_context(harness) or any(map(support_of(harness).why_not, ("storages", "strided_views")))
    if replay is None or unable:
        return evident_cause(entry, error)
    return _first_wrong_kernel(harness, replay) or evident_cause(entry, error)


def evident_cause(entry: Entry, error: BaseException) -> str:
    """What the failure itself says of its cause, without the device's help."""
    raised = error.__cause__ if isinstance(error, FailedCase) else error
    if raised is not None and not isinstance(raised, AssertionError):
        sentence = without_addresses(headline(raised).split(". ")[0])
        return re.sub(r"(?<![\w.])(?!0x)-?\d+(\.\d+)?", "N", sentence)[:160]
    symptom = error.symptom if isinstance(error, Mismatch) else "a failed assertion"
    if isinstance(error, FailedCase):
        return f"{entry.params['op']}: {without_addresses(symptom)}"
    return f"{'/'.join(entry.id.split('/')[:2])}: {without_addresses(symptom).partition(':')[0]}"


@functools.cache
def _broken_transfer(harness: DeviceHarness, dtype: torch.dtype) -> str | None:
    """What is wrong with plain copies to the device and back, which every test depends on."""
    what = "plain tensors" if dtype is torch.float32 else f"{dtype_name(dtype)} tensors"
    try:
        for size in (1, 33, 120, 1025):
            values = (torch.arange(1, size + 1) % 100 / 3).to(dtype)
            with device_side(harness):
                back = values.to(harness.device).cpu()
            if back.dtype != dtype or not identical(back, values):
                return f"copy: {what} change on their way to the device and back"
    except Exception as error:
        return f"copy: {what} cannot go to the device and back ({without_addresses(headline(error))[:100]})"
    return None


def _first_wrong_kernel(harness: DeviceHarness, replay: Callable[[], object]) -> str | None:
    checker = _KernelChecker(harness)
    with contextlib.suppress(Exception, SystemExit), checker:
        replay()
    return checker.cause


def _comparable(func: OpOverload, name: str, call: object) -> bool:
    if torch.Tag.nondeterministic_seeded in func.tags or _UNSPECIFIED.match(name):
        return False
    # A mode runs below the layer that resolves these bits, so it cannot read such a tensor.
    return not any(
        isinstance(leaf, torch.Tensor) and (leaf.is_conj() or leaf.is_neg()) for leaf in leaves(call)
    )


class _KernelChecker(TorchDispatchMode):
    """Runs each of the device's kernels on CPU as well, and remembers the first that disagrees."""

    def __init__(self, harness: DeviceHarness) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = harness.device
        self.tolerances = support_of(harness).tolerances
        self.cause: str | None = None
        self.deadline = time.monotonic() + watchdog.limit / 2  # past the limit, this process would be ended

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if time.monotonic() > self.deadline:
            raise TimeoutError
        call, name = (tuple(args), kwargs or {}), func.overloadpacket.__name__.rstrip("_")
        if self.cause or not any(map(self._on_device, leaves(call))) or not _comparable(func, name, call):
            return func(*call[0], **call[1])
        try:
            cpu_args, cpu_kwargs = map_leaves(self._on_cpu, call)
            expected = func(*cpu_args, **cpu_kwargs)
        except Exception:
            return func(*call[0], **call[1])
        actual = func(*call[0], **call[1])
        if actual is None:  # an op on a list of tensors, in place
            actual_first, expected_first = leaves(call[0][0]), leaves(cpu_args[0])
        else:  # the outputs after the first may be any of several right ones
            actual_first, expected_first = leaves(actual)[:1], leaves(expected)[:1]
        if any(map(self._differ, actual_first, expected_first)):
            copies = name in _COPIES or not all(map(self._copies_well, leaves((call, actual))))
            self.cause = (
                "copy: wrong for some layouts or dtypes" if copies else f"kernel aten::{name} is wrong"
            )
        return actual

    def _on_device(self, leaf: object) -> bool:
        place = leaf.device if isinstance(leaf, torch.Tensor) else leaf
        return isinstance(place, torch.device) and place.type == self.device.type

    def _on_cpu(self, leaf: Any) -> Any:
        """A CPU copy of an argument. Only whole storages are copied, as other copies may be broken."""
        if not isinstance(leaf, torch.Tensor):
            return CPU if self._on_device(leaf) else leaf
        if leaf.layout is not torch.strided or not leaf.numel():
            return leaf.to(CPU, copy=True)
        memory = leaf.as_strided((leaf.untyped_storage().nbytes() // leaf.itemsize,), (1,), 0)
        return memory.to(CPU, copy=True).as_strided(leaf.shape, leaf.stride(), leaf.storage_offset())

    def _differ(self, actual: object, expected: torch.Tensor) -> bool:
        if not isinstance(actual, torch.Tensor) or actual.layout is not torch.strided:
            return False
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return True
        return bool(far_apart(self._on_cpu(actual), expected, self.tolerances.of(actual.dtype)).any())

    def _copies_well(self, leaf: object) -> bool:
        """A kernel that falls back to CPU is only as good as the copies of its operands, both ways."""
        if not (isinstance(leaf, torch.Tensor) and self._on_device(leaf) and leaf.layout is torch.strided):
            return True
        values = self._on_cpu(leaf)
        if not identical(leaf.cpu(), values):
            return False
        if 0 in leaf.stride() or not leaf.numel():
            return True
        blank = torch.zeros(leaf.untyped_storage().nbytes() // leaf.itemsize, dtype=leaf.dtype)
        target = blank.to(leaf.device).as_strided(leaf.shape, leaf.stride(), leaf.storage_offset())
        return identical(self._on_cpu(target.copy_(values.contiguous())), values)
