import inspect
import json
import re

import pytest
import torch
from expecttest import assert_expected_inline

import fakeaccel
from fakeaccel._checks.trace.names import COLLECTIVES
from fakeaccel._collectives import operands


def program():
    side = torch.hpu.Stream()
    x = torch.ones(256).to("hpu")
    with side:
        total = (x * 2).sum()
        return total.item()


@pytest.fixture
def record():
    with fakeaccel.trace() as record:
        assert program() == 512
    torch.ones(1, device="hpu")  # too late for it
    return record


def test_counts_and_bytes(record):
    assert (record.count("kernel"), record.count("kernel", "mul"), record.count("sync")) == (3, 1, 2)
    assert record.nbytes("copy", "h2d") == record.nbytes(name="mul") == 256 * 4
    assert record.nbytes("alloc") == record.nbytes("free") == 2 * 256 * 4 + 4
    assert (record.count(), record.dropped) == (len(record.events), 0)


def test_an_event_has_its_place_and_line(record):
    (event,) = [each for each in record.events if each.name == "mul"]
    line = inspect.getsourcelines(program)[1] + 4
    assert (event.device, event.stream, event.rank, event.file, event.line) == (
        "hpu:0",
        1,
        None,
        __file__,
        line,
    )


def test_text(record):
    assert_expected_inline(
        str(record),
        """\
hpu:0 stream 0 copy h2d 1024 bytes
hpu:0 stream 0 sync copy
hpu:0 stream 1 kernel mul 1024 bytes
hpu:0 stream 1 kernel sum 4 bytes
hpu:0 stream 1 kernel _local_scalar_dense
hpu:0 stream 1 sync _local_scalar_dense""",
    )
    assert_expected_inline(
        record.text("alloc", "free"),
        """\
hpu:0 stream 0 alloc 1024 bytes
hpu:0 stream 1 alloc 1024 bytes
hpu:0 stream 1 alloc 4 bytes
hpu:0 stream 1 free 1024 bytes
hpu:0 stream 0 free 1024 bytes
hpu:0 stream 1 free 4 bytes""",
    )


def test_summary(record):
    *table, peak = record.summary().splitlines()
    assert_expected_inline(
        "\n".join(table),
        """\
kind    name                 count     bytes
kernel  _local_scalar_dense      1
kernel  mul                      1  1.00 KiB
kernel  sum                      1   4 bytes
copy    h2d                      1  1.00 KiB
sync    _local_scalar_dense      1
sync    copy                     1
alloc   alloc                    3  2.00 KiB
free    free                     3  2.00 KiB""",
    )
    assert peak.startswith("peak memory on hpu:0: ")


def test_chrome_trace_has_a_lane_for_each_stream_and_a_memory_curve(record, tmp_path):
    record.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    slices = [each for each in events if each["ph"] == "X"]
    assert {each["name"]: lanes[each["tid"]] for each in slices if each["name"] in ("h2d", "mul")} == {
        "h2d": "hpu:0 stream 0",
        "mul": "hpu:0 stream 1",
    }
    assert [each["ts"] for each in slices] == list(range(record.count()))
    curve = [each["args"]["bytes"] for each in events if each["ph"] == "C"]
    assert max(curve) - curve[-1] == 2 * 256 * 4 + 4


def test_it_keeps_the_last_events_and_says_how_many_it_dropped(device, tmp_path):
    x = torch.ones(2, device=device)
    with fakeaccel.trace(limit=2) as record:
        for _ in range(9):
            x.add_(1)
        x.neg_()
    assert [each.name for each in record.events] == ["add_", "neg_"]
    assert (record.count("kernel"), record.dropped) == (10, 8)
    assert "8 earlier events were dropped" in str(record)
    assert "8 earlier events were dropped" in record.summary()
    record.save(tmp_path / "trace.json")
    assert json.loads((tmp_path / "trace.json").read_text())["otherData"] == {
        "format": 1,
        "dropped_events": 8,
    }


def test_it_keeps_no_tensor_alive(device):
    with fakeaccel.trace() as record, fakeaccel.forbid_leaks():
        torch.ones(4, device=device).sum()
    assert record.count("free") >= 2


def test_wrong_arguments_are_refused(record):
    with pytest.raises(ValueError, match="choose from kernel, copy"):
        record.count("kernels")
    with pytest.raises(ValueError, match="limit must be"), fakeaccel.trace(limit=None):
        pass


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("kernel", each) for each in ("matmul", "linear", "softmax", "aten::mul", "h2d", "", torch.mul)),
        *(("copy", "H2D"), ("sync", "item"), ("collective", "allreduce"), ("alloc", "mul"), (None, "mull")),
    ],
)
def test_a_name_that_cannot_occur_is_refused(record, kind, name):
    for total in (record.count, record.nbytes):
        with pytest.raises(fakeaccel.FakeAccelError, match="is ever named"):
            total(kind, name)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(
            ("kernel", each)
            for each in ("mm", "add_", "_softmax", "convolution", "_foreach_add_", "_coalesce")
        ),
        *(("copy", "d2d"), ("sync", "nonzero"), ("sync", "synchronize"), (None, "all_reduce")),
    ],
)
def test_a_name_that_did_not_occur_counts_zero(record, kind, name):
    assert record.count(kind, name) == 0


def test_every_collective_has_its_name_listed():
    assert set(re.findall(r'Operands\(\s*"(\w+)"', inspect.getsource(operands))) == set(COLLECTIVES)
