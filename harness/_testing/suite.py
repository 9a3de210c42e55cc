"""The base of every suite, with the decorators that multiply a test."""

from __future__ import annotations

import contextlib
import itertools
import unittest
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import torch

from harness._errors import HarnessError, Mismatch, ReferenceFailed, headline
from harness._testing.compare import check_metadata, check_values
from harness._testing.trial import Trial
from harness._vendor.device import DeviceHarness
from harness._vendor.features import module_of
from harness._vendor.named_suite import NamedSuite
from harness._vendor.sides import host_side
from harness._vendor.support import support_of
from harness._vendor.tolerances import EXACT

_F = TypeVar("_F", bound=Callable[..., None])
Params = Mapping[str, Any]


class Suite(NamedSuite):
    """Tests of one subject. Each `test_*` method becomes a test of the device, on a fresh instance.

    class Quirks(harness.Suite):
        @harness.cases(dtype=[torch.float32, torch.bfloat16])
        def test_ones(self, dtype):
            self.assert_close(torch.ones(3, dtype=dtype, device=self.device), [1, 1, 1])
    """

    # Whether a failed test may be run again, with each kernel checked against CPU, to find the wrong one.
    _replayable: ClassVar[bool] = False

    def __init__(self, harness: DeviceHarness) -> None:
        """Bind the suite to a loaded device. The harness makes one instance for each test and rank."""
        self.harness = harness
        #: The device to test. On a rank, that rank's own.
        self.device = harness.device
        #: `torch.<device type>`.
        self.module: Any = module_of(harness)
        self.rank, self.world_size = 0, 1
        self._support = support_of(harness)
        self._trial = Trial()

    def require(self, *needs: str | torch.dtype) -> None:
        """Skip this test, with the reason, unless all these features and dtypes are to be tested.

        A feature is a name that `DeviceHarness.unsupported` may hold: `self.require("streams", torch.int8)`.
        """
        for need in needs:
            if reason := self._support.why_not(need):
                raise unittest.SkipTest(reason)

    def assert_close(self, actual: object, expected: object, *, slack: float = 1.0) -> None:
        """Check device tensors against CPU tensors: device, dtype, shape and values.

        Lists, tuples and dicts are compared item by item. In place of a tensor, `expected` may hold its
        values alone. `slack` multiplies the tolerance, for a result that many kernels had a part in.
        """
        self._compare(actual, expected, slack, "the result")

    def assert_equal(self, actual: object, expected: object) -> None:
        """Check as `assert_close` does, but with no tolerance: for values that were only moved."""
        self._compare(actual, expected, 0.0, "the result")

    def _compare(self, actual: object, expected: object, slack: float, what: str) -> None:
        if isinstance(actual, torch.Tensor):
            if not isinstance(expected, torch.Tensor):
                expected = torch.tensor(expected, dtype=actual.dtype)
            if actual.device.type != self.device.type:
                raise Mismatch("wrong device", f"{what} is on {actual.device}, not on {self.device}")
            check_metadata(actual, expected, what)
            tolerance = self._support.tolerances.of(actual.dtype).times(slack) if slack else EXACT
            actual, expected = actual.detach().cpu(), expected.detach().cpu()
            with host_side():
                check_values(actual, expected, tolerance, what)
        elif isinstance(actual, Mapping) and isinstance(expected, Mapping):
            self._compare(list(actual), list(expected), slack, f"the keys of {what}")
            for key in actual:
                self._compare(actual[key], expected[key], slack, f"{what}[{key!r}]")
        elif isinstance(actual, (list, tuple)) and isinstance(expected, (list, tuple)):
            self._compare(len(actual), len(expected), slack, f"the length of {what}")
            for index, pair in enumerate(zip(actual, expected, strict=True)):
                self._compare(pair[0], pair[1], slack, f"{what}[{index}]")
        elif isinstance(expected, torch.Tensor) or actual != expected:
            raise Mismatch("wrong values", f"{what} is {actual!r}, and should be {expected!r}")

    def _compare_on_host(self, actual: Any, expected: Any, what: str) -> None:
        """`assert_equal` for a tensor that belongs on CPU."""
        expect(isinstance(actual, torch.Tensor) and actual.is_cpu, f"{what} is not a tensor on CPU")
        check_metadata(actual, expected, what)
        check_values(actual.detach(), expected.detach(), EXACT, what)

    def _like_cpu(self, program: Callable[[torch.device], object], *, slack: float = 1.0) -> None:
        """Run `program` on CPU and on the device, from the same state of CPU's generator, and compare."""
        with host_side(), on_cpu("computing the reference"):
            state = torch.get_rng_state()
            expected = program(torch.device("cpu"))
            torch.set_rng_state(state)
        self.assert_close(program(self.device), expected, slack=slack)

    def _seed(self, seed: int) -> None:
        """Seed the device's default generators, which is much faster than `torch.manual_seed`."""
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            self.module.manual_seed_all(seed)


def cases(
    source: Callable[[], Iterable[Params]] | None = None,
    /,
    *,
    quick: bool | Callable[..., bool] = True,
    **axes: Iterable[object],
) -> Callable[[_F], _F]:
    """Make one test for each combination of the values of `axes`, which it gets as keyword arguments.

    The values become parts of the test's id, so use strings, numbers and dtypes. A test whose `dtype`
    the vendor left out is skipped. `source` yields further arguments, and is called only once the device
    is loaded. `quick`, or what it returns for a test's arguments, puts that test in the quick level.
    """
    values = {name: list(axis) for name, axis in axes.items()}

    def combinations() -> Iterator[tuple[Params, bool]]:
        for first in source() if source else [{}]:
            for rest in itertools.product(*values.values()):
                params = {**first, **dict(zip(values, rest, strict=True))}
                yield params, quick(**params) if callable(quick) else quick

    def decorate(test: _F) -> _F:
        if hasattr(test, "_cases"):
            raise HarnessError(f"{test.__qualname__} has two @cases: give all the axes to one")
        test._cases = combinations  # type: ignore[attr-defined]
        return test

    return decorate


def on_ranks(*sizes: int, quick: Iterable[int] | None = None) -> Callable[[_F], _F]:
    """Run a test on every rank of a process group, once for each world size.

    It finds the default group made, and `self.rank`, `self.world_size` and `self.device` set.
    `quick` names the sizes that the quick level runs; by default, all.
    """
    if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise HarnessError("on_ranks needs world sizes, as in @on_ranks(2, 4)")
    chosen = set(sizes if quick is None else quick)

    def decorate(test: _F) -> _F:
        test._ranks = {size: size in chosen for size in sizes}  # type: ignore[attr-defined]
        return test

    return decorate


def expect(condition: object, otherwise: str) -> None:
    """An assertion that explains itself in any process, and that `python -O` keeps."""
    if not condition:
        raise Mismatch(otherwise)


@contextlib.contextmanager
def on_cpu(what: str) -> Iterator[None]:
    """The block does not use the device, so what it raises must not read as a fault of a kernel."""
    try:
        yield
    except unittest.SkipTest:
        raise
    except Exception as error:
        raise ReferenceFailed(
            f"{what} on CPU failed, before the device was used: {headline(error)}"
        ) from error


@contextlib.contextmanager
def refused(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """The block must raise. Backends word their errors differently, so by default any kind will do."""
    expected = kinds or Exception
    try:
        yield
    except expected:
        return
    raise Mismatch("missing error", f"{what} was not refused")
