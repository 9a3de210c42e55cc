"""torch's tools, on the paths that they take for CUDA alone."""

import copy
import io
import json
import pickletools
import zipfile

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import fakeaccel


@pytest.mark.parametrize(
    "activities", [[ProfilerActivity.CPU, ProfilerActivity.CUDA], [ProfilerActivity.CUDA]]
)
def test_the_profiler_takes_cuda_activities(activities, tmp_path):
    x = torch.ones(2, 2, device="cuda")
    with profile(activities=activities, profile_memory=True) as recorded:
        x @ x
    assert "aten::mm" in recorded.key_averages().table(sort_by="cuda_time_total")
    recorded.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each.get("name") for each in events].count("aten::mm") == 1


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_compiled_model_has_the_gradients_of_the_cpu(mode):
    model, x = nn.TransformerEncoderLayer(8, 2, 8, dropout=0), torch.randn(3, 2, 8)
    moved = copy.deepcopy(model).cuda()
    model(x).square().sum().backward()
    torch.compile(moved, mode=mode, fullgraph=True)(x.cuda()).square().sum().backward()
    torch.testing.assert_close(moved.linear1.weight.grad.cpu(), model.linear1.weight.grad)


def test_compiled_code_recomputes_the_same_dropout():
    def squared_where_kept(x):
        return checkpoint(lambda y: nn.functional.dropout(y) * y, x, use_reentrant=False)

    x = torch.ones(64, device="cuda", requires_grad=True)
    y = torch.compile(squared_where_kept)(x)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and set(y.tolist()) == {0, 2}


def test_compiled_code_may_ask_about_the_device_and_choose_it():
    def function(x):
        with torch.cuda.device(1):
            made = torch.ones(1, device="cuda")
        torch.cuda.synchronize()
        return x + torch.cuda.is_available() + torch.cuda.get_device_properties(0).major, made

    total, made = torch.compile(function, fullgraph=True)(torch.ones(1, device="cuda"))
    assert (total.item(), made.device.index) == (1 + 1 + 9, 1)


def test_a_future_with_devices_orders_the_stream_that_waits_for_it():
    future = torch.futures.Future(devices=["cuda:0"])
    with torch.cuda.stream(torch.cuda.Stream()):
        future.set_result(torch.ones(1, device="cuda"))
    assert (future.wait() + 1).item() == 2


def test_a_pinning_loader_feeds_a_copy_that_does_not_block():
    loader = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=2, pin_memory=True, num_workers=1)
    torch.cuda.set_device(1)
    with fakeaccel.forbid_sync():
        batches = [(each.is_pinned(), each.cuda(non_blocking=True)) for each in loader]
    assert [(pinned, each.device.index, each.tolist()) for pinned, each in batches] == [
        (True, 1, [0, 1]),
        (True, 1, [2, 3]),
    ]


def _parts(file):
    with zipfile.ZipFile(file) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def test_a_checkpoint_differs_from_the_cpus_only_in_its_location():
    def saved(device):
        torch.save({"weight": torch.arange(6.0, device=device).view(2, 3).t()}, file := io.BytesIO())
        parts = _parts(file)
        return [argument for _, argument, _ in pickletools.genops(parts["data.pkl"])], parts["data/0"]

    words, data = saved("cpu")
    assert saved("cuda:3") == (["cuda:3" if each == "cpu" else each for each in words], data)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_that_a_gpu_wrote_loads_on_its_device(zipped, monkeypatch):
    with monkeypatch.context() as patched:  # the location is all that a GPU writes differently
        patched.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(torch.arange(3.0), file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    for target, expected in ((None, "cuda:3"), ("cpu", "cpu"), ({"cuda:3": "cuda:1"}, "cuda:1")):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=target, weights_only=zipped)
        assert (str(loaded.device), loaded.tolist()) == (expected, [0, 1, 2])


def test_the_state_of_a_gpus_generator_is_taken():
    state = torch.tensor([42, 8], dtype=torch.int64).view(torch.uint8)  # CUDA's: a seed, and an offset
    torch.cuda.set_rng_state(state)
    assert (torch.cuda.initial_seed(), torch.cuda.default_generators[0].get_offset()) == (42, 8)
