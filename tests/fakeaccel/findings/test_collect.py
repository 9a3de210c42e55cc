import gc
import inspect
import pickle
import sys
import threading
import tracemalloc

import pytest
import torch
import torch.distributed as dist

import fakeaccel


def kinds(found):
    return [each.kind for each in found.findings]


def misplace(device):
    return torch.ones(2, device=device) + torch.ones(2)


def test_a_finding_names_its_line_from_the_projects_folder(device):
    with fakeaccel.collect() as found:
        misplace(device), misplace(device)
    [finding] = found.findings
    assert (finding.file, finding.line, finding.function, finding.count, finding.rank) == (
        "tests/fakeaccel/findings/test_collect.py",
        inspect.getsourcelines(misplace)[1] + 1,
        "misplace",
        2,
        None,
    )
    assert finding.source == "return torch.ones(2, device=device) + torch.ones(2)"
    assert finding.device == f"{device}:0" and ".to(" in finding.mend
    assert pickle.loads(pickle.dumps(finding)) == finding


def race(device):
    with torch.Stream(device):
        tensor = torch.ones(2, device=device)
    tensor.sum()


def sync(device):
    with fakeaccel.forbid_sync():
        torch.ones((), device=device).item()


def lacking(device):
    with fakeaccel.configure(profile="mps"):
        torch.ones(2, device=device, dtype=torch.float64)


def impossible(device):
    torch.quantize_per_tensor(torch.ones(2, device=device), 1.0, 0, torch.qint8)


def too_large(device):
    torch.empty(2**50, device=device)


def leak(device):
    with fakeaccel.forbid_leaks():
        return torch.ones(2, device=device)


def peak(device):
    with fakeaccel.limit_peak(1):
        torch.ones(2, device=device)


def on_ranks(device, body):
    def main(rank):
        torch.accelerator.set_device_index(rank)
        dist.init_process_group(dist.get_default_backend_for_device(device))
        return body(rank)

    return fakeaccel.spawn(main)


def disagree(device):
    on_ranks(device, lambda rank: dist.all_reduce(torch.ones(rank + 1, device=device)))


def hang(device):
    on_ranks(device, lambda rank: dist.recv(torch.ones(1, device=device), 1 - rank))


RECOVERABLE = [
    (misplace, "placement", fakeaccel.DeviceMismatchError),
    (race, "race", fakeaccel.StreamRaceError),
    (sync, "sync", fakeaccel.HostSyncError),
    (lacking, "unsupported", fakeaccel.UnsupportedError),
    (leak, "leak", AssertionError),
    (peak, "peak", AssertionError),
]
FATAL = [
    (impossible, "unsupported", fakeaccel.UnsupportedError),
    (too_large, "out_of_memory", torch.OutOfMemoryError),
    (disagree, "collective", fakeaccel.CollectiveMismatchError),
    (hang, "deadlock", fakeaccel.DeadlockError),
]


@pytest.mark.parametrize(("mistake", "kind", "error"), RECOVERABLE + FATAL)
def test_every_error_has_its_finding(device, mistake, kind, error):
    with pytest.raises(error) as caught:
        mistake(device)
    finding = pickle.loads(pickle.dumps(caught.value)).finding
    assert finding.kind == kind and finding.source in inspect.getsource(mistake) and finding.source


@pytest.mark.parametrize(("mistake", "kind", "error"), RECOVERABLE)
def test_the_program_goes_on_where_it_can(device, mistake, kind, error):
    with fakeaccel.collect() as found:
        mistake(device)
        with fakeaccel.allow(kind):
            mistake(device)
    assert [(each.kind, each.count) for each in found.findings] == [(kind, 1)]
    with fakeaccel.allow("deadlock"), pytest.raises(error):
        mistake(device)


@pytest.mark.parametrize(("mistake", "kind", "error"), FATAL)
def test_what_no_value_can_follow_raises_and_is_listed(device, mistake, kind, error):
    with fakeaccel.collect() as found:
        with pytest.raises(error):
            mistake(device)
        with fakeaccel.allow(kind), pytest.raises(error):
            mistake(device)
    assert [(each.kind, each.count) for each in found.findings] == [(kind, 1)]


def test_an_injected_fault_is_no_finding(device):
    with (
        fakeaccel.collect() as found,
        fakeaccel.inject("out_of_memory"),
        pytest.raises(torch.OutOfMemoryError),
    ):
        torch.ones(2, device=device)
    assert found.findings == []


@pytest.mark.parametrize("given", [(), ("races",), (["race"],)])
def test_a_wrong_kind_is_answered_with_the_valid_ones(given):
    with pytest.raises(fakeaccel.FakeAccelError, match="choose from placement, race, sync, unsupported"):
        fakeaccel.allow(*given)


def test_what_is_computed_from_a_missing_dtype_is_no_further_finding(device):
    with fakeaccel.configure(profile="mps"), fakeaccel.collect() as found:
        x = torch.ones(2, device=device, requires_grad=True)
        wide = x.double()
        total = torch.cat([wide, wide * 2, torch.zeros_like(wide)]).sum()
        total.backward()
        torch.zeros(2, dtype=torch.float64).to(device)
    assert [each.source[:9] for each in found.findings] == ["wide = x.", "torch.zer"]
    assert x.grad.tolist() == [3, 3]


def test_one_missing_wait_is_one_finding(device, side, ready):
    first, second = ready(2), ready(2)
    with fakeaccel.collect() as found:
        with side:
            first.mul_(2), second.mul_(3)
        assert first.tolist() == [2, 2]
        assert second.tolist() == [3, 3]
    assert [each.role for each in found.findings[0].lines] == ["write", "read"]
    assert kinds(found) == ["race"]


def test_a_download_read_too_early_has_its_values(device):
    with fakeaccel.collect() as found, fakeaccel.forbid_sync():
        first = torch.full((2,), 2.0, device=device).to("cpu", non_blocking=True)
        second = torch.full((2,), 3.0, device=device).to("cpu", non_blocking=True)
        assert first.sum() == 4
        assert second.numpy().tolist() == [3, 3]
    assert kinds(found) == ["race"]


def test_an_upload_has_the_values_from_before_its_buffer_was_refilled(device):
    staging = torch.zeros(2).pin_memory()
    with fakeaccel.collect() as found:
        batches = [staging.fill_(step).to(device, non_blocking=True) for step in range(3)]
    assert [each.tolist() for each in batches] == [[0, 0], [1, 1], [2, 2]]
    assert [each.count for each in found.findings] == [2]


def test_a_write_through_numpy_survives_the_download_before_it(device):
    with fakeaccel.collect() as found:
        values = torch.ones(3, device=device).to("cpu", non_blocking=True).numpy()
        values[0] = 7
        torch.accelerator.synchronize()
    assert (values.tolist(), kinds(found)) == ([7, 1, 1], ["race"])


def test_a_download_uploaded_on_another_stream_has_its_values(device, side):
    with fakeaccel.collect() as found:
        host = torch.ones(2, device=device).to("cpu", non_blocking=True)
        with side:
            assert host.to(device, non_blocking=True).tolist() == [1, 1]
    assert kinds(found) == ["race"]


def test_memory_reused_too_early_is_counted_at_each_step(device, main, side):
    with fakeaccel.collect() as found:
        for _ in range(4):
            with side:
                batch = torch.ones(2, device=device)
            main.wait_stream(side)
            batch.sum()
            del batch
    assert [(each.kind, each.count) for each in found.findings] == [("race", 3)]


def test_a_collective_touched_before_its_wait_has_its_result(device):
    def average(rank):
        gradients = torch.full((2,), rank + 1.0, device=device)
        dist.all_reduce(gradients, async_op=True)
        gradients.div_(2)
        return gradients.tolist()

    with fakeaccel.collect() as found:
        assert on_ranks(device, average) == [[1.5, 1.5]] * 2
    assert [(each.kind, each.count, each.rank) for each in found.findings] == [("race", 2, 0)]


def test_a_collective_runs_on_copies_of_misplaced_tensors(device):
    def body(rank):
        total = torch.tensor([rank + 1.0], device=device if rank else "cpu")
        dist.all_reduce(total)
        parts, whole = [torch.zeros(1), torch.zeros(1)], torch.zeros(2)
        dist.all_gather(parts, total.to(device) + rank)
        dist.all_to_all_single(whole, torch.full((2,), float(rank)), async_op=True).wait()
        return total.tolist(), torch.cat(parts).tolist(), whole.tolist()

    with fakeaccel.collect() as found:
        assert on_ranks(device, body) == [([3], [3, 4], [0, 1])] * 2
    assert [(each.kind, each.count) for each in found.findings] == [
        ("placement", 1),
        ("placement", 2),
        ("placement", 2),
    ]


def test_a_block_inside_a_rank_is_that_ranks_alone(device):
    def body(rank):
        with fakeaccel.collect() as found:
            dist.all_reduce(torch.ones(1, device=device))
            for _ in range(rank):
                misplace(device)
            dist.all_reduce(torch.ones(1, device=device))
        return [each.rank for each in found.findings]

    assert on_ranks(device, body) == [[], [1]]


def test_a_block_covers_new_threads_and_not_older_ones(device):
    go, outcomes = threading.Event(), {}

    def work(name):
        go.wait()
        try:
            outcomes[name] = misplace(device).tolist()
        except fakeaccel.DeviceMismatchError:
            outcomes[name] = "raised"

    (older := threading.Thread(target=work, args=("older",))).start()
    with fakeaccel.collect():
        (newer := threading.Thread(target=work, args=("newer",))).start()
        go.set(), older.join(), newer.join()
    assert outcomes == {"older": "raised", "newer": [2, 2]}


@pytest.mark.parametrize("mistake", [misplace, sync])
def test_repeats_take_no_memory(device, mistake):
    def held_after(repeats):
        for _ in range(repeats):
            mistake(device)
        gc.collect(), sys._clear_type_cache()
        return tracemalloc.get_traced_memory()[0]

    with fakeaccel.collect() as found:
        mistake(device)
        tracemalloc.start()
        try:
            growth = -held_after(100) + held_after(500)
        finally:
            tracemalloc.stop()
    assert found.findings[0].count == 601 and growth < 4000
