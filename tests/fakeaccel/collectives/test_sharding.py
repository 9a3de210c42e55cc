"""FSDP, DTensor, tensor and pipeline parallelism and checkpoints, each against one CPU process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, rand
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

import fakeaccel
from tests.fakeaccel.jobs import (
    STEPS,
    assert_all_match,
    batch,
    make_model,
    on_ranks,
    sgd,
    train,
    weights,
)


@pytest.fixture(scope="module")
def expected():
    return weights(train(make_model()))


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD"])
def test_fsdp1(expected, strategy, use_orig_params):
    def body(rank):
        model = fsdp.FullyShardedDataParallel(
            make_model(),
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([nn.Linear]),
            sharding_strategy=fsdp.ShardingStrategy[strategy],
            device_id=torch.device("hpu", rank),
            device_mesh=init_device_mesh("hpu", (2, 2)) if strategy == "HYBRID_SHARD" else None,
            use_orig_params=use_orig_params,
            sync_module_states=True,
        )
        train(model, optimizer := sgd(model.parameters()), rank, 4, "hpu")
        assert len(model.optim_state_dict(model, optimizer)["state"]) == 8
        with model.summon_full_params(model):
            return weights(model)

    assert_all_match(on_ranks(body, 4), expected)


def shard(model, mesh=None, **options):
    for layer in model:
        if isinstance(layer, nn.Linear):
            fsdp.fully_shard(layer, mesh=mesh, **options)
    return fsdp.fully_shard(model, mesh=mesh, **options)


@pytest.mark.parametrize("bind", [False, True], ids=["new_group", "split_group"])
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["fsdp", "hsdp"])
def test_fsdp2(expected, shape, bind):
    def body(rank):
        mesh = init_device_mesh("hpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        return weights(train(shard(make_model(), mesh), None, rank, 4, "hpu"))

    assert_all_match(on_ranks(body, 4, bind=bind, seed=bind + 0), expected)


def test_fsdp2_with_uneven_shards_and_cpu_offload(expected):
    def body(rank):
        model = shard(make_model(), offload_policy=fsdp.CPUOffloadPolicy())
        return weights(train(model, None, device="hpu"))

    assert_all_match(on_ranks(body, 3, "cpu:gloo,hpu:hccl"), expected)


def test_dtensor_goes_between_all_placements():
    whole = torch.arange(35.0).reshape(5, 7)
    layouts = [(Shard(0), Shard(1)), (Shard(1), Shard(0)), (Shard(0), Shard(0)), (Replicate(), Shard(1))]

    def body(rank):
        mesh = init_device_mesh("hpu", (2, 2))
        for source in layouts:
            tensor = distribute_tensor(whole, mesh, source)
            for target in layouts:
                assert torch.equal(tensor.redistribute(mesh, target).full_tensor().cpu(), whole)
        return DTensor.from_local(whole.to("hpu") * rank, mesh, [Partial(), Partial()]).full_tensor().cpu()

    assert_all_match(on_ranks(body, 4), whole * 6)


def test_random_dtensors_agree_where_replicated_and_differ_where_sharded():
    def body(rank):
        torch.manual_seed(0)
        mesh = init_device_mesh("hpu", (2,))
        return [
            rand(8, device_mesh=mesh, placements=[each]).to_local().tolist()
            for each in (Replicate(), Shard(0))
        ]

    (same_0, own_0), (same_1, own_1) = on_ranks(body)
    assert same_0 == same_1
    assert own_0 != own_1


def split_tensors(model, mesh):
    layers = [name for name, layer in model.named_children() if isinstance(layer, nn.Linear)]
    plan = {name: RowwiseParallel() if place % 2 else ColwiseParallel() for place, name in enumerate(layers)}
    return parallelize_module(model, mesh, plan)


def test_tensor_parallel(expected):
    def body(rank):
        model = split_tensors(make_model().to("hpu"), init_device_mesh("hpu", (4,)))
        return weights(train(model, device="hpu"))

    assert_all_match(on_ranks(body, 4), expected)


def test_a_dispatch_mode_sees_the_collectives():
    def body(rank):
        with CommDebugMode() as mode:
            dist.all_reduce(tensor := torch.ones(1, device="hpu"))
        return dict(mode.get_comm_counts()), tensor.item()

    assert on_ranks(body) == [({torch.ops.c10d.allreduce_: 1}, 2.0)] * 2


def train_stage(module, schedule, index, group=None, part=0, parts=1):
    device = torch.device("hpu", torch.hpu.current_device())
    stage = pipelining.PipelineStage(module, index, 2, device, group=group)
    schedule, optimizer = schedule(stage, 2, nn.functional.mse_loss), sgd(module.parameters())
    for step in range(STEPS):
        inputs, targets = batch(step, part, parts, device)
        optimizer.zero_grad()
        schedule.step(target=targets) if index else schedule.step(inputs)
        optimizer.step()
    return weights(module)


def half_of_model(index):
    return make_model()[3 * index : 3 * index + 3].to("hpu")


@pytest.mark.parametrize("schedule", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
def test_pipeline(expected, schedule):
    first, second = on_ranks(lambda rank: train_stage(half_of_model(rank), schedule, rank))
    torch.testing.assert_close(first + second, expected)


@pytest.mark.parametrize("seed", [0, 5])
def test_data_tensor_and_pipeline_parallelism_together(expected, seed):
    def body(rank):
        mesh = init_device_mesh("hpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
        index, part, _ = mesh.get_coordinate()
        module = shard(split_tensors(half_of_model(index), mesh["tp"]), mesh["dp"])
        return train_stage(module, pipelining.Schedule1F1B, index, mesh.get_group("pp"), part, 2)

    results = on_ranks(body, 8, seed=seed)
    assert_all_match([results[rank] + results[rank + 4] for rank in range(4)], expected)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["save", "async_save"])
def test_a_checkpoint_resumes_on_another_world_size(expected, tmp_path, asynchronous):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def save(rank):
        model = shard(make_model())
        train(model, optimizer := sgd(model.parameters()), rank, 4, "hpu", range(2))
        if asynchronous:
            upload = dcp.async_save(state_of(model, optimizer), checkpoint_id=tmp_path)
            train(model, optimizer, rank, 4, "hpu", range(2))
            upload.result()
        else:
            dcp.save(state_of(model, optimizer), checkpoint_id=tmp_path)

    def resume(rank):
        model = shard(make_model())
        state = state_of(model, optimizer := sgd(model.parameters()))
        dcp.load(state, checkpoint_id=tmp_path)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        return weights(train(model, optimizer, rank, 2, "hpu", range(2, STEPS)))

    on_ranks(save, 4, "cpu:gloo,hpu:hccl" if asynchronous else "hccl")
    assert_all_match(on_ranks(resume), expected)


def test_an_upload_that_nobody_waits_for_ends_before_the_job(tmp_path):
    def save(rank):
        dist.init_process_group("cpu:gloo,hpu:hccl")
        dcp.async_save({f"from {rank}": torch.full((2,), rank + 1.0, device="hpu")}, checkpoint_id=tmp_path)

    fakeaccel.spawn(save)
    dcp.load(state := {"from 1": torch.zeros(2)}, checkpoint_id=tmp_path, no_dist=True)
    assert state["from 1"].tolist() == [2.0, 2.0]


@pytest.mark.parametrize("seed", [0, 1])
def test_loss_parallel_ends_on_each_rank_by_itself(seed):
    logits, targets = batch(0)[0].requires_grad_(), torch.arange(8)
    nn.functional.cross_entropy(logits, targets).backward()
    handlers = dict(DTensor._op_dispatcher._custom_op_handlers)

    def body(rank):
        sharded = distribute_tensor(logits.detach().to("hpu"), init_device_mesh("hpu", (2,)), [Shard(1)])
        with loss_parallel():
            nn.functional.cross_entropy(sharded.requires_grad_(), targets.to("hpu")).backward()
        return sharded.grad.full_tensor().cpu()

    torch.testing.assert_close(on_ranks(body, seed=seed), [logits.grad] * 2)
    assert DTensor._op_dispatcher._custom_op_handlers == handlers


def test_context_parallel_replaces_only_its_own_ranks_attention():
    functional, inputs = nn.functional, batch(0)[0].view(1, 1, 8, 8)
    original = functional.scaled_dot_product_attention

    def body(rank):
        whole = functional.scaled_dot_product_attention(*[inputs.to("hpu")] * 3)
        buffers = [inputs.to("hpu"), whole]
        with context_parallel(init_device_mesh("hpu", (2,)), buffers=buffers, buffer_seq_dims=[2, 2]):
            torch.testing.assert_close(functional.scaled_dot_product_attention(*buffers[:1] * 3), whole)
        return whole.cpu()

    torch.testing.assert_close(on_ranks(body), [original(inputs, inputs, inputs)] * 2)
    assert functional.scaled_dot_product_attention is original
