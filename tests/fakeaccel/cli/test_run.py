"""`fakeaccel run`. Where a program does not use the device, plain `python` says what must happen."""

import json
import os
import py_compile
import subprocess
import sys
import sysconfig
import zipapp

import pytest

INTROSPECTION = """
    import sys
    print(sys.argv, sys.path[0], __name__, __file__, __package__, __doc__, type(__loader__).__name__)
    print(__spec__ and __spec__.name, sys.modules["__main__"].__dict__ is globals(), type(__builtins__))
    print(sorted(set(globals()) - {"__annotations__"}))
    def annotated(x: int): ...
    print(annotated.__annotations__)
"""


@pytest.fixture
def assert_same_as_python(cli, tmp_path):
    def check(*args, stdin=""):
        expected = subprocess.run(
            [sys.executable, *args], cwd=tmp_path, input=stdin, capture_output=True, text=True
        )
        actual = cli("run", *args, stdin=stdin)
        assert expected.stdout or expected.stderr or expected.returncode
        assert (actual.stdout, actual.stderr) == (expected.stdout, expected.stderr)
        assert actual.returncode == expected.returncode

    return check


def test_a_script_sees_what_it_would_under_python(assert_same_as_python, write):
    script = write(INTROSPECTION, "some dir/script.py")
    assert_same_as_python(script, "--gaudi", "-m", "--", "--pro", "-h", "", "a b")


def test_a_linked_script_imports_from_beside_its_target(assert_same_as_python, write, tmp_path):
    (tmp_path / "link.py").symlink_to(write(INTROSPECTION, "real/script.py"))
    assert_same_as_python("./link.py")


def test_a_package_runs_as_a_module(assert_same_as_python, write):
    write("", "tool/__init__.py")
    write(INTROSPECTION, "tool/__main__.py")
    assert_same_as_python("-m", "tool", "--trace", "x")


def test_a_zip_file_runs(assert_same_as_python, write, tmp_path):
    write(INTROSPECTION, "tool/__main__.py")
    zipapp.create_archive(tmp_path / "tool")
    assert_same_as_python("tool.pyz", "x")


def test_a_compiled_script_runs(assert_same_as_python, write, tmp_path):
    py_compile.compile(tmp_path / write(INTROSPECTION), tmp_path / "script.pyc")
    assert_same_as_python("script.pyc")


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("raise SystemExit(7)", id="status"),
        pytest.param("raise SystemExit('why')", id="message"),
        pytest.param("raise KeyboardInterrupt", id="interrupt"),
        pytest.param("print(input())\n1 +", id="syntax error"),
        pytest.param(
            "try:\n  {}[input()]\nexcept KeyError as e:\n  raise ValueError('b') from e", id="chained error"
        ),
        pytest.param("import sys\nsys.excepthook = lambda *e: print(e[:2])\n1 / 0", id="own excepthook"),
        pytest.param(
            "import atexit, pickle\nclass A: ...\natexit.register(lambda: print(pickle.dumps(A)))",
            id="pickling at exit",
        ),
    ],
)
def test_a_script_ends_as_it_would_under_python(assert_same_as_python, write, source):
    assert_same_as_python(write(source), stdin="typed\n")


def test_the_installed_command_gives_the_device_to_children_that_unpickle_from_main(write, tmp_path):
    script = write("""
        import torch
        import torch.multiprocessing as mp

        class Result(str): ...

        def child(rank, queue):
            queue.put(Result(torch.ones(2, device="hpu:1").sum()))

        if __name__ == "__main__":
            queue = mp.get_context("spawn").SimpleQueue()
            mp.spawn(child, (queue,))
            result = queue.get()
            print(type(result) is Result, result)
    """)
    command = [os.path.join(sysconfig.get_path("scripts"), "fakeaccel"), "run", script]
    environment = os.environ | {"FAKEACCEL": "device_count=2"}  # so that importing torch installs it too
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output == "True tensor(2., device='hpu:1')\n"


def test_a_traceback_holds_only_the_programs_frames(cli, write):
    script = write("""
        import torch
        try:
            torch.ones(2, device="hpu") + torch.ones(2)
        except RuntimeError as error:
            raise ValueError from error
    """)
    result = cli("run", script)
    frames = [line.rpartition(os.sep)[2] for line in result.stderr.splitlines() if line.startswith("  File")]
    assert frames == ['script.py", line 3, in <module>', 'script.py", line 5, in <module>']
    assert "fakeaccel.DeviceMismatchError" in result.stderr
    assert result.returncode == 1


def test_options_add_to_the_variable(run_program):
    source = "import torch; print(torch.hpu.device_count(), torch.hpu.get_device_name())"
    output = run_program(source, "--profile", "mps", env={"FAKEACCEL": "device_count=2,profile=cuda"})
    assert output == "2 fakeaccel mps\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        ("raise SystemExit(3)", 3),
        ("1 / 0", 1),
        ("os._exit(4)", 4),
        ("sys.stdout.close()", 0),
        ("with open(os.devnull, 'w') as sys.stdout: pass", 0),
        ("assert signal.getsignal(15) == signal.SIG_DFL; os.kill(os.getpid(), 15)", -15),
        ("signal.signal(15, signal.signal(15, print)); os.kill(os.getpid(), 15)", -15),
    ],
)
def test_a_trace_is_written_however_the_program_ends(cli, write, tmp_path, ending, status):
    script = write(
        f"import os, signal, sys, torch\nos.chdir('..')\ntorch.ones(2, device='hpu').tanh()\n{ending}"
    )
    result = cli("run", "--trace", "out.json", script)
    assert result.returncode == status
    assert "tanh" in result.stdout
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert "tanh" in [event["name"] for event in events]


def test_a_trace_is_written_when_nobody_reads_the_output(cli, write, tmp_path):
    before = "import os; near, far = os.pipe(); os.dup2(far, 1); os.close(near)"
    result = cli("run", "--trace", "out.json", write("pass"), before=before)
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads((tmp_path / "out.json").read_text())["traceEvents"] == []


def test_a_trace_that_does_not_fit_leaves_the_old_one(cli, write, tmp_path):
    script = write("""
        import resource, torch
        for _ in range(50):
            torch.ones(1, device="hpu")
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    """)
    result = cli("run", "--trace", write("old", "out.json"), script)
    assert "cannot write the trace" in result.stderr and result.returncode == 1
    assert (tmp_path / "out.json").read_text() == "old"
    assert sorted(os.listdir(tmp_path)) == ["out.json", "script.py"]


def test_a_trace_keeps_the_link_and_the_permissions_of_the_old_one(cli, write, tmp_path):
    (real := tmp_path / write("old", "real.json")).chmod(0o600)
    (tmp_path / "link.json").symlink_to(real)
    assert cli("run", "--trace", "link.json", write("pass")).returncode == 0
    assert "traceEvents" in real.read_text() and real.stat().st_mode & 0o777 == 0o600


def test_a_forked_child_leaves_the_trace_to_its_parent(run_program):
    output = run_program("import os\nif os.fork(): os.wait()", "--trace", "out.json")
    assert output.count("count") == 1


def test_a_trace_that_cannot_be_saved_fails_the_run(cli, write, tmp_path):
    (tmp_path / "out").mkdir()
    result = cli("run", "--trace", "out/trace.json", write("import os; os.rmdir('out')"))
    assert result.stderr.startswith("fakeaccel: cannot write the trace: ")
    assert result.returncode == 1


TORCHRUN_SCRIPT = """
    import os, sys, torch
    import torch.distributed as dist

    dist.init_process_group("hccl")
    total = torch.tensor(dist.get_rank() + 1.0, device=f"hpu:{os.environ['LOCAL_RANK']}")
    dist.all_reduce(total)
    print(total.item(), sys.argv[1:])
    dist.destroy_process_group()
"""


def test_ranks_label_their_output(cli, write):
    result = cli("run", "--nproc", "3", "--label", "--seed", "5", write(TORCHRUN_SCRIPT), "--lr=1")
    assert sorted(result.stdout.splitlines()) == [f"[rank{rank}]: 6.0 ['--lr=1']" for rank in range(3)]
    assert result.returncode == 0


@pytest.mark.parametrize("program", [["job.py"], ["-m", "job"]])
def test_labelled_ranks_keep_their_lines_whole_and_their_globals_apart(cli, write, program):
    source = """
        import sys, torch.distributed as dist

        class Note:
            pass

        if __name__ == "__main__":
            dist.init_process_group("hccl")
            rank = dist.get_rank()
            print("before", sys.argv[1:], end=" ")
            dist.all_gather_object(notes := [None, None], Note())
            print("after", rank, type(notes[0]) is Note)
            print("unfinished", end="", flush=True, file=sys.stderr)
    """
    write(source, "job.py")
    result = cli("run", "--nproc", "2", "--label", *program, "-x")
    out, err = sorted(result.stdout.splitlines()), sorted(result.stderr.splitlines())
    assert out == [f"[rank{rank}]: before ['-x'] after {rank} True" for rank in range(2)]
    assert err == [f"[rank{rank}]: unfinished" for rank in range(2)]


def test_a_module_runs_as_ranks_under_one_trace(cli, write, tmp_path):
    write(TORCHRUN_SCRIPT, "job.py")
    result = cli("run", "--nproc", "2", "--trace", "out.json", "-m", "job")
    assert result.stdout.startswith("3.0 []\n3.0 []\n")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events if event["name"] == "all_reduce"}) == 2


def test_a_failing_rank_is_shown_at_its_own_line(cli, write):
    result = cli("run", "--nproc", "2", write("import os\n1 / (1 - int(os.environ['RANK']))"))
    frames = [line.rpartition(os.sep)[2] for line in result.stderr.splitlines() if line.startswith("  File")]
    assert frames == ['script.py", line 2, in <module>']
    assert "ZeroDivisionError" in result.stderr
    assert result.returncode == 1


def test_a_test_file_in_torchs_style_makes_its_device_tests_once(cli, write):
    script = write("""
        import torch.distributed as dist
        from torch.testing._internal import common_device_type, common_utils

        class TestBackend(common_utils.TestCase):
            def test_default(self, device):
                backend = dist.get_default_backend_for_device(device)
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
                print(device, dist.group.WORLD._get_backend_name())
                dist.destroy_process_group()

        common_device_type.instantiate_device_type_tests(TestBackend, globals(), only_for=["cpu", "hpu"])
        common_utils.run_tests()
    """)
    result = cli("run", script, env={"CI": ""})  # under CI, torch's runner wants xmlrunner
    assert sorted(result.stdout.splitlines()) == ["cpu gloo", "hpu:0 hccl"], result.stderr
    assert "Ran 2 tests" in result.stderr
    assert result.returncode == 0
