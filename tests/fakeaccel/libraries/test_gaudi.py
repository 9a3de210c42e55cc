"""The stand-in for `habana_frameworks`. It cannot be switched off, so each test has a process of its own."""

import importlib.util
import json

import pytest
from expecttest import assert_expected_inline


def test_it_is_absent_unless_asked_for():
    assert importlib.util.find_spec("habana_frameworks") is None


def test_it_has_what_libraries_look_for(run_program):
    run_program(
        """
        import importlib.util, os
        import fakeaccel, torch

        fakeaccel.install(gaudi=True)
        path = os.environ["PYTHONPATH"]
        fakeaccel.install(gaudi=True)
        assert os.environ["PYTHONPATH"] == path and path.startswith("mine" + os.pathsep)
        assert importlib.util.find_spec("habana_frameworks.torch")

        import habana_frameworks.torch as ht
        import habana_frameworks.torch.core.hccl
        import habana_frameworks.torch.hpu.random as htrandom
        import habana_frameworks.torch.utils.experimental as htexp
        from habana_frameworks.torch.distributed.hccl import initialize_distributed_hpu
        from habana_frameworks.torch.utils.library_loader import is_habana_available, load_habana_module

        load_habana_module()
        assert is_habana_available() and ht.hpu.device_count() == 8 and ht.hpu.Stream is torch.hpu.Stream
        assert htexp._get_device_type() == htexp.synDeviceType.synDeviceGaudi2 and htexp._is_fp16_supported()
        htrandom.manual_seed(3)
        assert torch.hpu.initial_seed() == 3

        assert initialize_distributed_hpu() == (1, -1, -1)
        initialize_distributed_hpu(world_size=4, rank=3, local_rank=1)
        assert initialize_distributed_hpu() == (4, 3, 1) and os.environ["RANK"] == "3"

        with fakeaccel.trace() as trace:
            ht.core.mark_step()
            assert trace.count("sync") == 0
            ht.core.mark_step(sync=True)
            assert trace.count("sync") == 1
        """,
        env={"PYTHONPATH": "mine"},
    )


def test_each_rank_has_a_card_of_its_own_under_any_index(run_program):
    output = run_program(
        """
        import fakeaccel, torch

        def hold(rank):
            torch.distributed.init_process_group("hccl")
            held = torch.ones(600, dtype=torch.uint8, device="hpu:0")
            torch.distributed.all_reduce(held)
            return torch.hpu.mem_get_info()

        with fakeaccel.configure(memory=1000):
            print(fakeaccel.spawn(hold))
        """,
        "--gaudi",
    )
    assert output == "[(400, 1000), (400, 1000)]\n"


@pytest.mark.parametrize(
    ("options", "device", "noted"), [((), "cpu", True), ((), "hpu", False), (("--gaudi",), "cpu", False)]
)
def test_a_run_says_when_accelerate_could_not_have_found_the_device(cli, write, options, device, noted):
    write("", "accelerate.py")
    result = cli("run", *options, write(f"import accelerate, torch; torch.ones(1, device='{device}')"))
    assert (result.returncode, "find it only with --gaudi" in result.stderr) == (0, noted)


def test_a_name_that_it_lacks_is_a_clear_error_however_it_is_reached(run_program):
    output = run_program(
        """
        import importlib.util
        import habana_frameworks.torch as ht

        for statement in (
            "import habana_frameworks.mediapipe.fn",
            "from habana_frameworks.torch.hpex.optimizers import FusedAdamW",
            "from habana_frameworks.torch.hpu import wrap_in_hpu_graph",
            "ht.core.hpu_set_env()",
            "ht.hpu.HPUGraph()",
        ):
            try:
                exec(statement)
            except (ImportError, AttributeError) as error:
                print(type(error).__name__, str(error).partition(", which")[0])
        assert importlib.util.find_spec("habana_frameworks.torch.hpex") is None
        """,
        "--gaudi",
    )
    assert_expected_inline(
        output,
        """\
ModuleNotFoundError habana_frameworks.mediapipe is not part of fakeaccel's stand-in for habana_frameworks
ModuleNotFoundError habana_frameworks.torch.hpex is not part of fakeaccel's stand-in for habana_frameworks
ModuleNotFoundError habana_frameworks.torch.hpu.wrap_in_hpu_graph is not part of fakeaccel's stand-in for habana_frameworks
AttributeError habana_frameworks.torch.core.hpu_set_env is not part of fakeaccel's stand-in for habana_frameworks
AttributeError habana_frameworks.torch.hpu.HPUGraph is not part of fakeaccel's stand-in for habana_frameworks
""",
    )


@pytest.mark.parametrize(
    ("file", "before"),
    [
        pytest.param("habana_frameworks/__init__.py", "", id="package"),
        pytest.param("habana_frameworks/torch/__init__.py", "", id="namespace package"),
        pytest.param("other.py", "import sys; sys.modules['habana_frameworks'] = sys", id="imported"),
    ],
)
def test_it_refuses_to_hide_a_real_one(cli, write, file, before):
    write("raise AssertionError('the real one must not be imported')", file)
    result = cli("run", "--gaudi", write("print('ran')"), before=before)
    assert result.stderr.startswith("fakeaccel: a real habana_frameworks is there already")
    assert (result.returncode, result.stdout) == (2, "")


def test_it_refuses_a_device_of_another_name(cli, write):
    result = cli("run", "--gaudi", write(""), env={"FAKEACCEL": "name=acme"})
    assert "needs the name 'hpu'" in result.stderr
    assert result.returncode == 2


def test_a_child_can_import_it_before_torch(run_program):
    output = run_program(
        """
        import subprocess, sys
        child = "import habana_frameworks.torch.hpu as hpu; print(hpu.device_count())"
        subprocess.run([sys.executable, "-c", child], check=True)
        """,
        "--gaudi",
        env={"FAKEACCEL": "device_count=3"},
    )
    assert output == "3\n"


def test_its_compile_backend_gives_eagers_values(run_program):
    run_program(
        """
        import torch
        x = torch.arange(4.0, device="hpu")
        compiled = torch.compile(lambda x: x.sin() * 2, backend="hpu_backend", options={"use_eager": True})
        torch.testing.assert_close(compiled(x).cpu(), torch.arange(4.0).sin() * 2)
        """,
        "--gaudi",
    )


def test_a_gaudi_program_consolidates_a_sharded_optimizer_across_processes(run_program):
    output = run_program(
        """
        import habana_frameworks.torch.core.hccl
        from habana_frameworks.torch.utils.library_loader import load_habana_module

        import json, os, torch
        import torch.distributed as dist
        from torch.distributed.optim import ZeroRedundancyOptimizer

        def work(rank, meeting_place):
            load_habana_module()
            dist.init_process_group("hccl", f"file://{meeting_place}", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to("hpu"))
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
            model(torch.full((1, 2), rank + 1.0).to("hpu")).backward()
            optimizer.step()
            optimizer.consolidate_state_dict()
            if rank == 0:
                state = optimizer.state_dict()["state"]
                print(json.dumps([state[index]["momentum_buffer"].tolist() for index in (0, 1)]))

        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, (os.path.abspath("store"),), nprocs=2)
        """,
        "--gaudi",
    )
    # The first momentum is the gradient: the mean of the ranks' inputs for the weight, and 1 for the bias.
    assert json.loads(output) == [[[1.5, 1.5]], [1.0]]


def test_autocast_defaults_to_bfloat16_in_every_thread(run_program):
    output = run_program(
        """
        import concurrent.futures, fakeaccel, torch

        def product(*args, dtype=None):
            matrix = torch.ones(2, 2, device="hpu")
            with torch.autocast("hpu", dtype):
                return (matrix @ matrix).dtype

        in_thread = concurrent.futures.ThreadPoolExecutor().submit(product).result()
        print(product(dtype=torch.float16), product(), in_thread, *fakeaccel.spawn(product, nprocs=1))
        """,
        "--gaudi",
    )
    assert output.split() == ["torch.float16"] + ["torch.bfloat16"] * 3


def test_memory_figures_have_gaudis_names(run_program):
    output = run_program(
        """
        import json, fakeaccel, torch
        import habana_frameworks.torch.hpu as hpu

        def show():
            print(json.dumps({key: value for key, value in hpu.memory_stats().items() if key[0].isupper()}))

        with fakeaccel.configure(memory=10_000):
            kept = torch.empty(1024, dtype=torch.uint8, device="hpu")
            torch.empty(2048, dtype=torch.uint8, device="hpu")
            show()
            hpu.reset_accumulated_memory_stats()
            torch.empty(512, dtype=torch.uint8, device="hpu")
            show()
            assert hpu.memory_reserved() == hpu.memory.max_memory_cached() == 10_000
            assert torch.hpu.memory_stats()["allocated_bytes.all.current"] == 1024
        """,
        "--gaudi",
    )
    before, after = map(json.loads, output.splitlines())
    held = {"Limit": 10_000, "InUse": 1024, "TotalActiveAllocs": 1, "NumFrees": 1}
    assert before == held | {
        "MaxInUse": 3072,
        "NumAllocs": 2,
        "ActiveAllocs": 1,
        "MaxAllocSize": 2048,
        "TotalSystemAllocs": 2,
        "TotalSystemFrees": 1,
    }
    assert after == held | {
        "MaxInUse": 1536,
        "NumAllocs": 1,
        "ActiveAllocs": 0,
        "MaxAllocSize": 512,
        "TotalSystemAllocs": 3,
        "TotalSystemFrees": 2,
    }


def test_it_has_what_deepspeed_calls(run_program):
    run_program(
        """
        import torch
        import habana_frameworks.torch.core as core
        import habana_frameworks.torch.hpu as hpu

        hpu.set_device(2)
        hpu.set_device(torch.device("hpu"))
        assert hpu.current_device() == 2 and core.hpu is hpu and core.hpu.Event is torch.hpu.Event
        assert hpu.random.default_generators[2] is torch.hpu.default_generators[2]
        """,
        "--gaudi",
    )
