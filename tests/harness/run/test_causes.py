"""Failures that have one cause are given one name."""

import contextlib

import pytest
import torch

from fakeaccel._ops import copies
from fakeaccel._ops.fallback import Kernel
from fakeaccel._pytest.harness import Fake
from harness._run.catalog import catalog
from harness._run.causes import likely_cause
from harness._testing.execute import execute
from harness._vendor.device import load

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")


@contextlib.contextmanager
def broken(op, kernel):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(op, kernel, "PrivateUse1")
        yield


def causes_of(*ids):
    device = load(type("Acme", (Fake,), {}))  # a new one has made no probe yet
    entries, causes = {entry.id: entry for entry in catalog(device)}, set()
    for test_id in ids:
        with pytest.raises(Exception) as error:
            execute(device, entries[test_id])
        causes.add(likely_cause(device, entries[test_id], error.value))
    return causes


def test_one_wrong_kernel_is_named_wherever_it_shows():
    with broken("tanh", Kernel("tanh", torch.sigmoid).run):
        causes = causes_of(
            "ops/forward/tanh/float32",
            "ops/backward/nn.functional.tanhshrink/float32",
            "modules/forward/nn.Tanh/float32",
            "training/first_steps_match_cpu/mlp",
        )
    assert causes == {"kernel aten::tanh is wrong"}


def test_a_copy_that_is_always_wrong_is_blamed_for_everything():
    with broken("_to_copy", lambda x, **options: copies.to_copy(x, **options).zero_()):
        causes = causes_of("ops/forward/add/float32", "views/set", "random/distribution/rand/float32")
    assert causes == {"copy: plain tensors change on their way to the device and back"}


def test_a_copy_that_ignores_offsets_is_blamed_and_not_the_ops():
    def to_copy(x, **options):
        return copies.to_copy(x if x.is_cpu else x.as_strided(x.shape, x.stride(), 0), **options)

    with broken("_to_copy", to_copy):
        causes = causes_of("ops/in_place/add/float32", "ops/forward/select/float32", "ops/out/exp/float32")
    assert causes == {"copy: wrong for some layouts or dtypes"}


def test_errors_that_differ_only_in_their_numbers_are_one_cause():
    def refuse(x):
        raise RuntimeError(f"no kernel for {x.numel()} elements. Sorry.")

    with broken("tanh", refuse):
        causes = causes_of("ops/forward/tanh/float32", "training/converges/mlp/float32")
    assert causes == {"RuntimeError: no kernel for N elements"}
