"""Asking for the CUDA identity, and being refused it."""

import subprocess
import sys

import pytest

import fakeaccel
from fakeaccel._settings import Settings, SettingsError, decode
from tests.examples import ROOT, blocks_of

PROGRAM = """
    import torch
    print(torch.ones(1).cuda().device, torch.cuda.device_count(), torch.cuda.get_device_name())
"""


@pytest.mark.parametrize(
    "how",
    [
        {"options": ["--cuda"]},
        {"env": {"FAKEACCEL": "cuda=true"}},
        {"before": "import fakeaccel; fakeaccel.install(cuda=True)"},
    ],
)
def test_each_spelling_gives_eight_h100s(how, run_program):
    output = run_program(PROGRAM, *how.get("options", ()), env=how.get("env"), before=how.get("before", ""))
    assert output == "cuda:0 8 NVIDIA H100 80GB HBM3 (fakeaccel)\n"


def test_the_readmes_script_fails_as_the_readme_says(cli, write):
    readme = ROOT / "README.md"
    result = cli("run", "--cuda", write(blocks_of(readme)[0].code, "train.py"))
    shown = readme.read_text().partition("$ fakeaccel run --cuda train.py\n")[2].partition("```")[0]
    assert result.returncode == 1 and "StreamRaceError" in shown and shown in result.stderr


def test_a_seed_that_came_before_the_device_counts(run_program):
    source = "import torch; print(torch.cuda.is_initialized(), torch.cuda.initial_seed())"
    assert run_program(source, "--cuda", before="import torch; torch.manual_seed(7)") == "False 7\n"


def test_the_pytest_option_needs_no_other(write, tmp_path, monkeypatch):
    write("def test_it(device):\n    assert device == 'cuda'", "test_it.py")
    monkeypatch.delenv("FAKEACCEL")
    subprocess.run([sys.executable, "-m", "pytest", "--fakeaccel-cuda"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("text", ["cuda=1", "cuda=1,profile=generic", "cuda=1,device_count=2,profile=t4"])
def test_children_get_the_same_settings(text):
    assert decode(text).encode() == text


def test_turning_it_off_brings_back_the_other_defaults():
    assert decode("cuda=1").updated(cuda=False) == Settings()
    assert decode("profile=t4").updated(cuda=True) == decode("cuda=1,profile=t4")


@pytest.mark.parametrize(
    ("text", "words"),
    [("device_count=9", "from 1 to 8"), ("name=npu", "give neither"), ("backend=xccl", "give neither")],
)
def test_what_cuda_cannot_be_is_refused(text, words):
    with pytest.raises(SettingsError, match=words):
        decode(f"cuda=1,{text}")


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("import platform; platform.machine = lambda: 'aarch64'", "only on Linux on x86-64"),
        ("torch.cuda._initialized = True", "has started the real one"),
        ("torch.version.hip = '7.0'", "whose accelerator it does not recognise"),
        ("torch.utils.rename_privateuse1_backend('npu')", "beside the backend 'npu'"),
        ("del torch._C._ensureCUDADeviceGuardSet", "whose stand-in for CUDA's device guard"),
        ("slots._IS_BUILT += 1", "whose CUDA hooks"),
        ("slots._CPU = 1", "whose table of device guards"),
        ("slots._find_hooks = int; slots._call = lambda at: slots._immortal([0] * 8)", "DDP's timers"),
    ],
)
def test_a_refusal_is_one_sentence_and_comes_before_any_write(cause, words, cli, write):
    before = f"""
        import atexit, torch
        from fakeaccel._bridge import cuda_slots as slots
        hooks, guards = slots._find_hooks(), slots._find_guards()
        look = lambda: (slots._word(hooks), list(guards))
        atexit.register(lambda first=look(): print("unchanged", look() == first))
        {cause}
    """
    result = cli("run", "--cuda", write("print('ran')"), before=before)
    assert result.returncode and result.stdout == "unchanged True\n"
    assert words in result.stderr and result.stderr.count("\n") == 1


def test_a_device_that_is_installed_cannot_become_cuda():
    with pytest.raises(fakeaccel.FakeAccelError, match="already installed with cuda=False"):
        fakeaccel.install(cuda=True)
