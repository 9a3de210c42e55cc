"""Running a test's body on several ranks, and the small training job that many tests compare with CPU."""

import torch
import torch.distributed as dist
from torch import nn

import fakeaccel

STEPS = 3


def on_ranks(body, nprocs=2, backend="hccl", seed=0, bind=False):
    """The results of `body(rank)` on ranks that each have a device and the default group."""

    def main(rank):
        torch.hpu.set_device(index := rank % torch.hpu.device_count())
        dist.init_process_group(backend, device_id=torch.device("hpu", index) if bind else None)
        result = body(rank)
        dist.destroy_process_group()
        return result

    return fakeaccel.spawn(main, nprocs=nprocs, seed=seed)


def on_device(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="hpu")


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)
    )


def batch(step, part=0, parts=1, device="cpu"):
    """One part of the step's inputs and targets."""
    generator = torch.Generator().manual_seed(step)
    return [torch.randn(8, 8, generator=generator).chunk(parts)[part].to(device) for _ in range(2)]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def train(model, optimizer=None, part=0, parts=1, device="cpu", steps=range(STEPS)):
    optimizer = optimizer or sgd(model.parameters())
    for step in steps:
        inputs, targets = batch(step, part, parts, device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def weights(model):
    whole = (getattr(parameter, "full_tensor", parameter.detach)() for parameter in model.parameters())
    return [tensor.detach().cpu() for tensor in whole]


def assert_all_match(results, expected, **tolerances):
    for result in results:
        torch.testing.assert_close(result, expected, **tolerances)
