"""Running one entry of the catalog, here or on ranks."""

from __future__ import annotations

import functools
import os
import random
import unittest
import warnings
import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist

from harness._errors import headline
from harness._ranks.server import destroy_groups
from harness._ranks.watchdog import RANKS_FACTOR, watchdog
from harness._testing.entry import Entry
from harness._testing.suite import Params, Suite
from harness._testing.trial import Trial
from harness._vendor.address import Address
from harness._vendor.device import DeviceHarness, load
from harness._vendor.features import backend_of, device_count
from harness._vendor.sides import both_sides


def execute(harness: DeviceHarness, entry: Entry, trial: Trial | None = None) -> None:
    """Raise whatever the test raises, or `unittest.SkipTest`."""
    suite = entry.suite(harness)
    suite._trial = trial or entry.trial()
    suite.require(suite.name, *suite.requires)
    if isinstance(dtype := entry.params.get("dtype"), torch.dtype):
        suite.require(dtype)
    seed = seed_of(entry)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the suites use deprecated forms on purpose
        if entry.ranks:
            suite.require("distributed")
            watchdog.allow(RANKS_FACTOR)
            _require_devices(harness, entry.ranks)
            call = RankCall(harness, entry.suite, entry.method, entry.params, seed)
            harness.spawn(_in_group, (call,), entry.ranks)
        else:
            _call(suite, entry.method, entry.params, seed)


def seed_of(entry: Entry) -> int:
    return zlib.crc32(entry.id.encode())


class RankCall:
    """A method of a suite, to be called on a rank. It pickles even if its classes are not importable."""

    def __init__(
        self, harness: DeviceHarness, suite: type[Suite], method: str, params: Params, seed: int = 0
    ) -> None:
        self.harness, self.suite, self.method, self.params, self.seed = harness, suite, method, params, seed

    def __reduce__(self) -> tuple[Callable[..., RankCall], tuple[object, ...]]:
        addresses = Address.of(type(self.harness)), Address.of(self.suite)
        return _find_call, (*addresses, self.method, self.params, self.seed)


def _find_call(
    harness: Address[DeviceHarness], suite: Address[Suite], method: str, params: Params, seed: int
) -> RankCall:
    return RankCall(load(harness.find()), suite.find(), method, params, seed)


def run_isolated(suite: Suite, method: str, size: int = 1, **params: object) -> None:
    """Call a method of `suite` on ranks that have no process group, so that it cannot affect this process."""
    suite.harness.spawn(_without_group, (RankCall(suite.harness, type(suite), method, params),), size)


def _call(suite: Suite, method: str, params: Params, seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    test = getattr(suite, method)
    try:
        with both_sides(suite.harness):
            test(**params)
            suite.harness.synchronize()  # so that an asynchronous error lands in the test that caused it
    except AttributeError as error:
        # In a vendor's own test, it may be a slip of the pen.
        if error.obj is suite.module and getattr(test, "__module__", "").startswith("harness.suites."):
            suite.require("device_module")
            raise unittest.SkipTest(f"torch.{suite.harness.device_type} has no {error.name}") from None
        raise


def _on_rank(rank: int, call: RankCall) -> Suite:
    suite = call.suite(call.harness)
    suite.rank, suite.world_size = rank, int(os.environ["WORLD_SIZE"])
    if (count := device_count(call.harness)) > 1:
        suite.device = torch.device(suite.device.type, rank % count)
        suite.module.set_device(suite.device.index)
    return suite


def _without_group(rank: int, call: RankCall) -> None:
    _call(_on_rank(rank, call), call.method, call.params, call.seed)


def _in_group(rank: int, call: RankCall) -> None:
    suite = _on_rank(rank, call)
    dist.init_process_group(backend_of(call.harness), rank=rank, world_size=suite.world_size)
    # After a failure the group stays: ending it could block, or make the other ranks fail first.
    try:
        _call(suite, call.method, call.params, call.seed)
    except unittest.SkipTest:
        _leave_group()
        raise
    _leave_group()


def _leave_group() -> None:
    dist.barrier()  # or a slower rank, still making a subgroup, may find its peer gone
    destroy_groups()


class _Sharing(Suite):
    def attempt(self) -> None:
        dist.all_reduce(torch.ones(1, device=self.device))


def _require_devices(harness: DeviceHarness, size: int) -> None:
    count = device_count(harness)
    if harness.device_type != "cpu" and size > count and (refusal := _sharing_refusal(harness, count)):
        raise unittest.SkipTest(f"{size} ranks cannot share {count} device(s): {refusal}")


@functools.cache
def _sharing_refusal(harness: DeviceHarness, count: int) -> str | None:
    """Why two ranks cannot use one device, as they cannot with NCCL."""

    def attempt(size: int) -> str | None:
        try:
            harness.spawn(_in_group, (RankCall(harness, _Sharing, "attempt", {}),), size)
        except Exception as error:
            return headline(error)
        return None

    refusal = attempt(count + 1)
    return refusal if refusal and not attempt(count) else None  # if both fail, sharing is not the cause
