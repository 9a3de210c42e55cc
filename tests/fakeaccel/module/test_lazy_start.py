"""What starts the device. The lists follow the calls of `_lazy_init` in torch.cuda."""

import pytest
import torch

import fakeaccel

STARTS = {
    "init": lambda: torch.hpu.init(),
    "tensor": lambda: torch.empty(1, device="hpu:3"),
    "copy": lambda: torch.ones(1).to("hpu"),
    "set_device": lambda: torch.hpu.set_device(0),
    "set_device_index": lambda: torch.accelerator.set_device_index(1),
    "current_device": lambda: torch.hpu.current_device(),
    "synchronize": lambda: torch.hpu.synchronize(),
    "stream": lambda: torch.hpu.Stream(),
    "current_stream": lambda: torch.hpu.current_stream(),
    "default_stream": lambda: torch.hpu.default_stream(),
    "properties": lambda: torch.hpu.get_device_properties(0),
    "get_rng_state": lambda: torch.hpu.get_rng_state(),
    "mem_get_info": lambda: torch.hpu.mem_get_info(),
}
DOES_NOT_START = {
    "count": lambda: (torch.hpu.is_available(), torch.hpu.device_count()),
    "accelerator": lambda: (torch.accelerator.current_accelerator(), torch.accelerator.device_count()),
    "seed": lambda: (torch.manual_seed(0), torch.hpu.manual_seed(0)),
    "statistics": lambda: (torch.hpu.memory_allocated(), torch.hpu.empty_cache()),
    "unentered_context": lambda: (torch.hpu.device(1), torch.accelerator.device_index(1)),
    "event": lambda: torch.hpu.Event(),
    "cpu_backward": lambda: torch.ones(1, requires_grad=True).exp().backward(),
}


@pytest.mark.parametrize("name", STARTS | DOES_NOT_START)
def test_each_rank_starts_by_itself(name):
    def main(rank):
        if rank == 0:
            (STARTS | DOES_NOT_START)[name]()
        return torch.hpu.is_initialized()

    assert fakeaccel.spawn(main) == [name in STARTS, False]


def test_a_process_starts_late_and_a_child_forked_before_that_may_use_the_device(run_program):
    output = run_program(
        """
        import os, torch

        def child_can_use_it():
            if pid := os.fork():
                return os.waitpid(pid, 0)[1] == 0
            try:
                torch.ones(1, device="hpu")
            except RuntimeError:
                os._exit(1)
            os._exit(0)

        torch.hpu.memory_allocated()
        print(torch.hpu.is_initialized(), child_can_use_it())
        torch.hpu.set_device(1)
        print(torch.hpu.is_initialized(), child_can_use_it())
        """
    )
    assert output == "False True\nTrue False\n"
