import gc

import pytest
import torch

import fakeaccel

# A device of its own, so that no other test's tensors count.
DEVICE = "hpu:7"


@pytest.fixture(autouse=True)
def empty_device():
    gc.collect()
    gc.disable()  # a figure must not wait for the collector
    with torch.hpu.device(DEVICE):
        assert torch.hpu.memory_allocated() == 0
        torch.accelerator.reset_peak_memory_stats()
        torch.accelerator.reset_accumulated_memory_stats()
        yield
    gc.enable()


@pytest.mark.parametrize("api", [torch.hpu, torch.accelerator])
def test_figures_follow_tensors_at_once(api):
    kept = torch.ones(100, device=DEVICE)
    view = (kept.double() + 1)[:1]
    assert (api.memory_allocated(), api.max_memory_allocated()) == (1200, 2000)
    del view
    api.empty_cache()
    assert (api.memory_reserved(), api.max_memory_reserved()) == (400, 2000)
    stats = api.memory_stats()
    figures = ("current", "peak", "allocated", "freed")
    assert [stats[f"allocated_bytes.all.{each}"] for each in figures] == [400, 2000, 2000, 1600]
    assert [stats[f"allocation.all.{each}"] for each in figures] == [1, 3, 3, 2]
    api.reset_peak_memory_stats()
    api.reset_accumulated_memory_stats()
    assert [api.memory_stats()[f"allocated_bytes.all.{each}"] for each in figures] == [400, 400, 0, 0]


def test_a_training_step_leaves_only_gradients():
    model = torch.nn.Linear(4, 4, bias=False, device=DEVICE)
    model(torch.ones(2, 4, device=DEVICE)).softmax(0).sum().backward()
    assert torch.hpu.memory_allocated() == 2 * 64


def test_a_failed_op_keeps_nothing():
    with pytest.raises(RuntimeError):
        torch.ones(2, device=DEVICE) + torch.ones(3, device=DEVICE)
    with pytest.raises(fakeaccel.DeviceMismatchError):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    assert torch.hpu.memory_allocated() == 0


@pytest.mark.parametrize(
    "allocate",
    [
        lambda small: torch.empty(1000, device=DEVICE),
        lambda small: torch.empty(2**50, device=DEVICE),
        lambda small: small.expand(1000) + 1,
        lambda small: small.expand(2**48) + 1,
        lambda small: torch.ones(1000).to(DEVICE),
        lambda small: small.resize_(1000),
    ],
)
def test_the_device_works_after_running_out_of_memory(allocate):
    with fakeaccel.configure(memory=1000):
        small = torch.ones(1, device=DEVICE)
        with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
            allocate(small)
        assert torch.hpu.mem_get_info() == torch.accelerator.get_memory_info() == (996, 1000)
        assert (small + 1).tolist() == [2]
        assert torch.hpu.memory_stats()["num_ooms"] == 1


def test_a_fraction_limits_this_process():
    with fakeaccel.configure(memory=1000):
        torch.hpu.set_per_process_memory_fraction(0.5)
        assert torch.hpu.get_per_process_memory_fraction() == 0.5
        with pytest.raises(torch.OutOfMemoryError, match="50%"):
            torch.empty(126, device=DEVICE)
    with pytest.raises(ValueError, match="Invalid fraction"):
        torch.hpu.set_per_process_memory_fraction(1.5)


def test_the_summary_names_the_line_that_holds_memory():
    table = torch.ones(512, device=DEVICE)
    assert "2.00 KiB in 1 tensor" in torch.hpu.memory_summary()
    assert "table = torch.ones" in torch.hpu.memory_summary(table.device)


def test_storages_are_made_resized_and_freed():
    storage = torch.UntypedStorage([1, 2, 3], device=DEVICE)
    assert storage.resizable() and storage.new().device == storage.device
    assert storage.resize_(5)[:3].tolist() == [1, 2, 3]
    assert torch.hpu.memory_allocated() == 5
    storage.resize_(0)
    assert torch.hpu.memory_allocated() == 0


def test_views_follow_a_storage_that_is_freed_and_refilled():
    tensor = torch.ones(4, device=DEVICE)
    view = tensor[2:]
    assert view.sum().item() == 2
    tensor.untyped_storage().resize_(0)
    for use in (view.sum, view.cpu, view.zero_, lambda: tensor.view(torch.int32) + 1):
        with pytest.raises(RuntimeError, match=r"freed or shrunk|out of bounds"):
            use()
    tensor.untyped_storage().resize_(16)
    tensor.copy_(torch.arange(4))
    assert view.tolist() == [2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).pin_memory(),
        lambda: torch.zeros(2, pin_memory=True)[1:],
        lambda: torch.tensor([1], pin_memory=True),
        lambda: torch.empty_like(torch.ones(2, device=DEVICE), device="cpu", pin_memory=True),
        lambda: torch.ones(2).new_zeros(2, pin_memory=True),
        lambda: torch.ones(2, device=DEVICE).to("cpu", non_blocking=True),
        lambda: torch.from_numpy(torch.ones(2).pin_memory().numpy()),
        lambda: torch.ones(2).untyped_storage().pin_memory("hpu"),
    ],
)
def test_pinned_memory(make):
    made = make()
    torch.hpu.synchronize()
    assert made.is_pinned(*([] if torch.is_tensor(made) else ["hpu"]))
    assert not torch.ones(2).is_pinned()


def test_only_host_memory_is_pinned():
    assert not torch.ones(2, device=DEVICE).is_pinned()
    for pin in (
        torch.ones(2, device=DEVICE).pin_memory,
        lambda: torch.ones(2, device=DEVICE, pin_memory=True),
    ):
        with pytest.raises(RuntimeError, match="dense CPU tensors can be pinned"):
            pin()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_pins_its_batches(workers):
    total = torch.zeros((), device=DEVICE)
    for batch in torch.utils.data.DataLoader(range(10), 3, True, num_workers=workers, pin_memory=True):
        assert batch.is_pinned()
        total += batch.to(DEVICE, non_blocking=True).sum()
    assert total.item() == 45


def test_the_statistics_count_small_and_large_blocks_apart(device):
    def added(stats):
        return {key: value - before[key] for key, value in stats.items()}

    def tensor(nbytes):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    torch.hpu.reset_peak_memory_stats()
    before = torch.hpu.memory_stats()
    tensor(3 * 2**20)
    kept = [tensor(2**20), tensor(100), tensor(2**20 + 1)]
    del kept[0]
    stats = added(torch.accelerator.memory_stats())
    metrics = ("current", "peak", "allocated", "freed")
    assert [stats[f"allocated_bytes.small_pool.{each}"] for each in metrics] == [
        100,
        2**20 + 100,
        2**20 + 100,
        2**20,
    ]
    assert [stats[f"reserved_bytes.large_pool.{each}"] for each in metrics] == [
        2**20 + 1,
        3 * 2**20,
        2**22 + 1,
        3 * 2**20,
    ]
    assert [stats[f"allocation.{pool}.peak"] for pool in ("small_pool", "large_pool", "all")] == [2, 1, 3]
    assert [stats[f"num_{each}"] for each in ("device_alloc", "device_free", "sync_all_streams")] == [4, 2, 0]
