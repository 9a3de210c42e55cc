"""When freed host memory goes back to the system. The benchmark measures how much."""

import gc
import platform
from unittest import mock

import pytest
import torch

from fakeaccel._bridge import heap
from fakeaccel._machine import lifetime

MIB = 2**20


def test_the_heap_is_trimmed_only_while_the_peak_rises(monkeypatch):
    gc.collect()  # so that only these tensors are freed
    trim, counts = mock.Mock(), []
    monkeypatch.setattr(lifetime, "trimmer", heap.Trimmer(mock.Mock(side_effect=[100, 100, 101]), trim))
    for _ in range(6):
        torch.empty(32 * MIB, dtype=torch.uint8, device="hpu")
        counts.append(trim.call_count)
    assert counts == [0, 1, 1, 1, 1, 2]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has malloc_trim")
def test_trimming_leaves_live_tensors_alone():
    tensors = [torch.full((MIB,), float(value), device="hpu") for value in range(8)]
    del tensors[::2]
    heap._for_glibc().note_freed(64 * MIB)
    assert [tensor.unique().tolist() for tensor in tensors] == [[1], [3], [5], [7]]
