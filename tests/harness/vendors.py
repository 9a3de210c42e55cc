"""Harness classes for the tests of the command line. They need no device but CPU."""

import ctypes
import os
import time
import unittest
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import harness
from harness import suites

HOSTILE = "</script><img src=x onerror=alert(1)> \x1b[2J \x00 \udc80 日本語"


def without_databases(suite):
    """Importing torch's databases takes most of a worker's start."""
    one_case = harness.cases(op=["none"], dtype=[torch.float32])
    tests = {name: one_case(lambda self, op, dtype: None) for name in vars(suite) if name.startswith("test_")}
    return type(suite.__name__, (suite,), tests)


class Trouble(harness.Suite):
    def test_passes(self):
        self.assert_close(torch.ones(2, device=self.device), [1, 1])

    def test_segfault(self):
        print("last words", flush=True)
        ctypes.string_at(0)

    def test_fails(self):
        raise ValueError(HOSTILE)

    def test_hang(self):
        ctypes.PyDLL(None).sleep(600)  # without letting go of the GIL

    def test_known_abort(self):
        os.abort()

    def test_known_failure(self):
        self.assert_close(torch.ones(2), [1, 2])

    def test_mended(self):
        self.assert_equal(1, 1)

    def test_skips(self):
        raise unittest.SkipTest("not today")

    @harness.cases(dtype=[torch.float32, torch.float64])
    def test_narrowed(self, dtype):
        self.assert_equal(dtype, torch.float32)


class Endless(harness.Suite):
    def test_first(self):
        time.sleep(0.5)  # or the progress bar would not be redrawn for it
        self.assert_equal(1, 1)

    def test_waits(self):
        Path(os.environ["STARTED"]).write_text(str(os.getpid()))
        time.sleep(600)

    def test_last(self):
        self.assert_equal(1, 1)


class Ranks(harness.Suite):
    def _note(self, name):
        Path(os.environ["NOTES"], f"{name}.{self.rank}").write_text(
            f"{os.getpid()} {os.environ['MASTER_ADDR']}"
        )

    @harness.on_ranks(2)
    def test_fails(self):
        self._note("first")
        dist.barrier()
        self.assert_equal(self.rank, -1)

    @harness.on_ranks(2)
    def test_sums(self):
        self._note("second")
        dist.all_reduce(total := torch.tensor([self.rank + 1]))
        self.assert_equal(total, [3])

    @harness.on_ranks(2)
    def test_crashes(self):
        if self.rank == 1:
            os.abort()
        dist.barrier()

    @harness.on_ranks(1)
    def test_hangs(self):
        time.sleep(600)


class Plain(harness.DeviceHarness):
    device_type = "cpu"
    dtypes = (torch.float32,)
    suites = (without_databases(suites.Ops), without_databases(suites.Modules), Trouble, Endless, Ranks)


class Troubled(Plain):
    known_gaps = {"trouble/known_*": "on our list", "trouble/mended": "it used to fail"}  # noqa: RUF012


class Sticky(harness.Suite):
    def test_asserts(self):
        self.harness.lost = True
        self.harness.synchronize()

    def test_next(self):
        self.assert_equal(torch.ones(1), [1])


class Fragile(Plain):
    suites = (*Plain.suites, Sticky)
    lost = False

    def synchronize(self):
        if self.lost:
            raise RuntimeError("device-side assert triggered")


class DiesLoading(harness.DeviceHarness):
    def load(self):
        os.abort()


class RaisesLoading(harness.DeviceHarness):
    def load(self):
        self.register_kernels()

    def register_kernels(self):
        raise AttributeError("no such overload")


class Unprintable(Exception):
    def __str__(self):
        return 700

    def __getattr__(self, name):
        raise ValueError(name)


class Odd(harness.Suite):
    _replayable = True

    @harness.cases(kind=["exit", "interrupt", "pytest_exit", "base", "unprintable"])
    def test_raises(self, kind):
        kinds = {"exit": SystemExit, "interrupt": KeyboardInterrupt, "pytest_exit": pytest.exit.Exception}
        raise (kinds | {"base": BaseException, "unprintable": Unprintable})[kind]("why")

    def test_known_exit(self):
        raise SystemExit(3)

    def test_long(self):
        raise RuntimeError("x" * 1_000_000 + "\na line of the log" * 5000)

    @harness.cases(address=["0x7f5aeb874ad0", "0x7f11cd003be0"])
    def test_address(self, address):
        raise RuntimeError(f"<record at {address}> is busy")

    def test_dies_when_replayed(self):
        if vars(self.harness).pop("failed", False):
            os.abort()
        self.harness.failed = True
        raise AssertionError("the real symptom")

    def test_reference(self):
        self._like_cpu(lambda device: 1 / 0)

    def test_last(self):
        self.assert_equal(1, 1)


class Strange(Plain):
    suites = (*Plain.suites, Odd)
    known_gaps = {"odd/known_exit": "the driver calls exit"}  # noqa: RUF012
