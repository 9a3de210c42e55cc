import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import (
    ddp_zero_hook,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
    quantization_hooks,
)
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel as DDP

import fakeaccel
from tests.fakeaccel.jobs import (
    assert_all_match,
    batch,
    make_model,
    on_ranks,
    sgd,
    train,
    weights,
)

SMALL_BUCKETS = {"bucket_cap_mb": 0.0005}


@pytest.fixture(scope="module")
def expected():
    return weights(train(make_model()))


def train_part(model, rank, optimizer=None, **options):
    return weights(train(model, optimizer, rank, dist.get_world_size(), "hpu", **options))


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "options",
    [{}, SMALL_BUCKETS, {"static_graph": True}, {"gradient_as_bucket_view": True}],
    ids=lambda options: next(iter(options), "plain"),
)
def test_training_matches_one_cpu_process(expected, options, seed):
    results = on_ranks(lambda rank: train_part(DDP(make_model().to("hpu"), **options), rank), 4, seed=seed)
    assert_all_match(results, expected)


def test_a_model_on_the_host_trains_over_in_process_gloo(expected):
    results = on_ranks(lambda rank: weights(train(DDP(make_model()), None, rank, 2)), backend="gloo")
    assert_all_match(results, expected)


def test_device_ids_move_the_inputs(expected):
    def body(rank):
        model = DDP(make_model().to("hpu"), device_ids=[rank])
        optimizer = sgd(model.parameters())
        for step in range(3):
            inputs, targets = batch(step, rank, 2)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets.to("hpu")).backward()
            optimizer.step()
        return weights(model)

    assert_all_match(on_ranks(body), expected)


def test_ranks_start_from_rank_0s_weights_and_buffers():
    def body(rank):
        model = nn.BatchNorm1d(2).to("hpu")
        nn.init.constant_(model.weight, rank + 1.0)
        ddp = DDP(model).eval()
        model.running_mean.fill_(rank + 5.0)
        ddp(torch.ones(2, 2, device="hpu"))
        return model.weight.tolist(), model.running_mean.tolist()

    assert on_ranks(body) == [([1.0, 1.0], [5.0, 5.0])] * 2


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.branches = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, inputs, branch):
        return self.branches[branch](inputs).square().mean()


def test_each_rank_may_leave_other_parameters_unused():
    def gradients(model):
        return [None if each.grad is None else each.grad.cpu() for each in model.parameters()]

    def body(rank):
        model = DDP(Branches().to("hpu"), find_unused_parameters=True, **SMALL_BUCKETS)
        for _ in range(2):
            model.zero_grad()
            model(batch(0, rank, 2, "hpu")[0], rank).backward()
        return gradients(model)

    reference = Branches()
    sum(reference(batch(0, rank, 2)[0], rank) / 2 for rank in range(2)).backward()
    assert_all_match(on_ranks(body), gradients(reference))


def test_no_sync_accumulates_locally():
    def body(rank):
        model = DDP(nn.Linear(1, 1, bias=False).to("hpu"))
        inputs = torch.full((1, 1), rank + 1.0, device="hpu")
        with model.no_sync():
            model(inputs).backward()
        own = model.module.weight.grad.item()
        model(inputs).backward()
        return own, model.module.weight.grad.item()

    assert on_ranks(body) == [(1.0, 3.0), (2.0, 3.0)]


@pytest.mark.parametrize("hook", [None, default_hooks.fp16_compress_hook], ids=["plain", "hook"])
def test_join_shadows_the_ranks_with_more_batches(hook):
    def body(rank):
        model = DDP(nn.Linear(1, 1, bias=False).to("hpu"), find_unused_parameters=hook is None)
        if hook:
            model.register_comm_hook(None, hook)
        nn.init.zeros_(model.module.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        with Join([model]):
            for _ in range(1 + 2 * rank):
                optimizer.zero_grad()
                model(torch.ones(1, 1, device="hpu")).backward()
                optimizer.step()
        return model.module.weight.item()

    assert on_ranks(body) == [-(1 + 0.5 + 0.5)] * 2


def test_uneven_batches_without_join_are_a_deadlock():
    def body(rank):
        train_part(DDP(make_model().to("hpu")), rank, steps=range(2 + rank))

    with pytest.raises(fakeaccel.DeadlockError, match=r"(?s)rank 1 +waits in all_reduce.*backward\(\)"):
        on_ranks(body)


def test_a_skipped_backward_with_a_hook_is_a_deadlock():
    def body(rank):
        model = DDP(make_model().to("hpu"))
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        train_part(model, rank, steps=range(rank))

    with pytest.raises(fakeaccel.DeadlockError, match=r"rank 1 +waits in all_reduce"):
        on_ranks(body)


def test_the_reducer_does_not_block_at_a_bucket():
    """Rank 0 sends only after its first bucket is under way, and rank 1 needs that to reach its own."""

    def body(rank):
        model = DDP(make_model().to("hpu"), **SMALL_BUCKETS)
        train_part(model, rank, steps=range(2))
        inputs, token = batch(0, rank, 2, "hpu")[0].requires_grad_(), torch.zeros(1, device="hpu")
        model.zero_grad()
        if rank == 0:
            inputs.register_hook(lambda grad: dist.send(token, 1))
        else:
            dist.recv(token, 0)
        model(inputs).sum().backward()
        return [each.grad.cpu() for each in model.parameters()]

    torch.testing.assert_close(*on_ranks(body))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_on(expected, duplicate):
    results = on_ranks(lambda rank: train_part(duplicate(DDP(make_model().to("hpu"))), rank))
    assert_all_match(results, expected)


def test_compiled(expected):
    def body(rank):
        return train_part(torch.compile(DDP(make_model().to("hpu")), backend="aot_eager"), rank)

    assert_all_match(on_ranks(body), expected)


def power_sgd():
    state = powerSGD_hook.PowerSGDState(
        None, matrix_approximation_rank=8, start_powerSGD_iter=2, min_compression_rate=0
    )
    return state, powerSGD_hook.powerSGD_hook


HOOKS = {
    "allreduce": (lambda: (None, default_hooks.allreduce_hook), 1e-6),
    "fp16": (lambda: (None, default_hooks.fp16_compress_hook), 1e-3),
    "fp16_wrapper": (lambda: (None, default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook)), 1e-3),
    "power_sgd": (power_sgd, 1e-2),
    "per_tensor": (lambda: (None, quantization_hooks.quantization_pertensor_hook), 1e-2),
    "per_channel": (lambda: (None, quantization_hooks.quantization_perchannel_hook), 1e-2),
    "post_local": (
        lambda: (post_localSGD_hook.PostLocalSGDState(None, None, 9), post_localSGD_hook.post_localSGD_hook),
        1e-6,
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_communication_hooks(expected, name):
    make, error = HOOKS[name]

    def body(rank):
        model = DDP(make_model().to("hpu"), **SMALL_BUCKETS)
        model.register_comm_hook(*make())
        return train_part(model, rank)

    assert_all_match(on_ranks(body, 4, seed=3), expected, atol=error, rtol=0)


@pytest.mark.parametrize("name", ["ALLREDUCE", "FP16_COMPRESS"])
def test_built_in_hooks(expected, name):
    def body(rank):
        model = DDP(make_model().to("hpu"))
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, name))
        return train_part(model, rank)

    assert_all_match(on_ranks(body), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("way", ["fused", "in_backward"])
def test_the_optimizer_overlaps_backward(expected, way):
    def body(rank):
        model = make_model().to("hpu")
        if way == "in_backward":
            _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.1, "momentum": 0.9})
        model = DDP(model, **SMALL_BUCKETS)
        if way == "fused":
            model._register_fused_optim(torch.optim.SGD, 0.1, momentum=0.9)
        for step in range(3):
            inputs, targets = batch(step, rank, 2, "hpu")
            model.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
        return weights(model)

    assert_all_match(on_ranks(body), expected)


def test_zero_shards_the_optimizer_and_consolidates_it(expected):
    def body(rank):
        model = DDP(make_model().to("hpu"))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
        result = train_part(model, rank, optimizer)
        optimizer.consolidate_state_dict()
        assert len(optimizer.optim.state) < len(result)
        assert rank or len(optimizer.state_dict()["state"]) == len(result)
        return result

    assert_all_match(on_ranks(body, 4), expected)


@pytest.mark.parametrize("wrap", ["hook_with_zero_step", "hook_with_zero_step_interleaved"])
def test_zero_overlaps_ddp(wrap):
    def body(rank):
        model = DDP(make_model().to("hpu"), **SMALL_BUCKETS)
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, overlap_with_ddp=True, lr=0.1, momentum=0.9
        )
        hook = getattr(ddp_zero_hook, wrap)(default_hooks.allreduce_hook, model, optimizer)
        model.register_comm_hook(None, hook)
        for step in range(5):
            inputs, targets = batch(step, rank, 2, "hpu")
            model.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
        return weights(model)

    # The first two steps only settle the buckets.
    assert_all_match(on_ranks(body), weights(train(make_model(), steps=range(2, 5))))


@pytest.mark.parametrize("shares", [(4, 4), (1, 7), (0, 8)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_sync_batch_norm_equals_batch_norm_on_the_whole_batch(shares, layout):
    torch.manual_seed(0)
    images, upstream = torch.randn(2, 8, 3, 4, 4) * 3 + 1

    def run(norm, inputs, gradient):
        nn.init.constant_(norm.weight, 2.0)
        inputs = inputs.clone(memory_format=layout).requires_grad_()
        (output := norm(inputs)).backward(gradient)
        grads = [torch.zeros(3) if each.grad is None else each.grad.cpu() for each in norm.parameters()]
        input_grad = inputs.detach() if inputs.grad is None else inputs.grad
        return (
            output.cpu(),
            input_grad.cpu(),
            torch.stack(grads),
            norm.running_mean.cpu(),
            norm.running_var.cpu(),
        )

    def body(rank):
        return run(
            nn.SyncBatchNorm(3).to("hpu"),
            *(each.split(shares)[rank].to("hpu") for each in (images, upstream)),
        )

    outputs, input_grads, grads, means, variances = zip(*on_ranks(body), strict=True)
    together = torch.cat(outputs), torch.cat(input_grads), sum(grads), means[0], variances[1]
    torch.testing.assert_close(together, run(nn.BatchNorm2d(3), images, upstream), atol=1e-4, rtol=1e-5)


def test_statistics_of_half_precision_inputs_are_single():
    inputs = torch.arange(12.0).reshape(4, 3)
    on_device = inputs.half().to("hpu")
    halves = [torch.batch_norm_stats(half, 1e-5) for half in on_device.chunk(2)]
    mean, invstd = torch.batch_norm_gather_stats(
        on_device, *map(torch.stack, zip(*halves, strict=True)), None, None, 0.1, 1e-5, 2
    )
    output = torch.batch_norm_elemt(on_device, None, None, mean, invstd, 1e-5, out=on_device.new_empty(0))
    assert (mean.dtype, output.dtype) == (torch.float32, torch.float16)
    torch.testing.assert_close(
        output.cpu(), nn.functional.batch_norm(inputs, None, None, training=True).half()
    )


@pytest.mark.parametrize(
    ("odd_one", "complaint"),
    [
        (lambda: nn.Linear(2, 2, bias=False), "DDP expects same model across all ranks"),
        (lambda: nn.Linear(3, 2), r"params\[0\] in this process with sizes \[2, 3\]"),
    ],
    ids=["count", "shape"],
)
def test_a_large_group_hears_from_torch_how_its_models_differ(odd_one, complaint):
    def body(rank):
        nn.parallel.DistributedDataParallel((odd_one() if rank == 9 else nn.Linear(2, 2)).to("hpu"))

    with pytest.raises(RuntimeError, match=complaint):
        on_ranks(body, 10)


def test_a_large_group_averages_its_gradients():
    def body(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to("hpu"))
        model(torch.full((1,), float(rank), device="hpu")).backward()
        return model.module.weight.grad.item()

    assert on_ranks(body, 16) == [7.5] * 16
