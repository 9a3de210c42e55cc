"""Trains with one of DeepSpeed's ZeRO stages after another. On CPU, plain torch trains on the whole batch."""

import os
import sys

import deepspeed
import torch
from torch import nn

STEPS = 4


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 3))


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def loss_of(model, step, part=0, parts=1, device="cpu"):
    generator = torch.Generator().manual_seed(step)
    inputs, targets = (torch.randn(8, n, generator=generator).chunk(parts)[part].to(device) for n in (8, 3))
    return nn.functional.mse_loss(model(inputs), targets)


def train_plainly():
    optimizer = make_optimizer(model := make_model())
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def train_with_zero(stage):
    config = {
        "train_batch_size": 8,
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": True,
            "allgather_bucket_size": 200,
            "stage3_param_persistence_threshold": 0,
            "reduce_bucket_size": 200,
        },
    }
    model = make_model()
    engine, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer(model), config=config)
    for step in range(STEPS):
        engine.backward(loss_of(engine, step, engine.global_rank, engine.world_size, engine.device))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert {parameter.device.type for parameter in model.parameters()} == {sys.argv[1]}
        weights = [parameter.detach().cpu() for parameter in model.parameters()]
    engine.destroy()
    return weights


if sys.argv[1] == "cpu":
    torch.save(train_plainly(), "rank0.pt")
else:
    torch.save({stage: train_with_zero(stage) for stage in (1, 2, 3)}, f"rank{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
