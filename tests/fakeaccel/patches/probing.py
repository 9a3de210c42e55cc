"""What the probes share."""

import os

import torch.distributed as dist

import fakeaccel


def before_install(prepare):
    """Have a probe's trial call `prepare` before it installs the device."""

    def decorate(probe):
        probe.prepare = prepare
        return probe

    return decorate


def with_settings(text):
    return before_install(lambda: os.environ.update(FAKEACCEL=text))


def on_ranks(body):
    def main(rank):
        dist.init_process_group("hccl")
        return body(rank)

    return fakeaccel.spawn(main)


def in_child(function):
    """Whether `function` returns something true in a forked child."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        os._exit(0 if function() else 1)
    except BaseException:
        os._exit(1)
