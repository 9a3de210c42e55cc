"""Each setting has a keyword, a key in the variable, an option of `run` and one of pytest."""

import dataclasses
import inspect
import os
import subprocess
import sys

import pytest
import torch

import fakeaccel
from fakeaccel._settings import SETTINGS, Settings
from tests.support import run_python

CHANGED = "name=acme,device_count=3,backend=accl,profile=mps,races=0,poison=0,memory=2000000,keep_going=1"
OPTIONS = ["name=acme", "device-count=3", "backend=accl", "profile=mps", "no-races", "no-poison"]
OPTIONS += ["memory=2 MB", "keep-going"]
SHOW = "import os; print(os.environ['FAKEACCEL'])"


def test_the_table_has_every_setting_and_each_is_a_keyword():
    names = [each.name for each in SETTINGS]
    assert names == [field.name for field in dataclasses.fields(Settings)]
    keywords = {
        *inspect.signature(fakeaccel.install).parameters,
        *inspect.signature(fakeaccel.configure).parameters,
    }
    assert keywords.issuperset(names)


def test_run_has_an_option_for_each(run_program):
    assert run_program(SHOW, *(f"--{each}" for each in OPTIONS)) == f"{CHANGED}\n"


def test_an_option_wins_over_the_variable_and_leaves_the_rest_of_it(run_program):
    output = run_program(SHOW, "--races", "--no-gaudi", env={"FAKEACCEL": "races=0,gaudi=1,device_count=2"})
    assert output == "device_count=2\n"


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("80GiB", 80 * 2**30), ("24 GB", 24 * 10**9), (" 1.5 mib ", 3 * 2**19), ("4096", 4096), ("512 B", 512)],
)
def test_memory_may_be_text(text, nbytes):
    with fakeaccel.configure(memory=text):
        assert torch.accelerator.get_memory_info()[1] == nbytes


@pytest.mark.parametrize("text", ["80G", "1.5", "0 GB", "-1GB", "1,5 GB", "GB", "", "9" * 5000])
def test_memory_that_is_ambiguous_or_impossible_is_refused(text):
    with pytest.raises(fakeaccel.FakeAccelError, match="such as '80GiB'"):
        fakeaccel.configure(memory=text)


def test_memory_wins_over_any_profiles(run_program):
    source = """
        import fakeaccel, torch
        with fakeaccel.configure(profile=fakeaccel.Profile("large", memory=2**40)):
            print(torch.accelerator.get_memory_info()[1])
    """
    assert run_program(source, env={"FAKEACCEL": "memory=1 MiB"}) == f"{2**20}\n"


def test_a_bad_option_is_named(cli, write):
    result = cli("run", "--device-count", "many", write(""))
    assert (result.returncode, result.stderr) == (
        2,
        "fakeaccel: device_count must be from 1 to 127, not 'many'\n",
    )


@pytest.mark.parametrize(
    "table", ["tool.pytest.ini_options", "tool.pytest"][: 1 + (pytest.version_tuple >= (9,))]
)
def test_pytest_has_an_option_and_a_setting_for_each(tmp_path, table):
    (tmp_path / "pyproject.toml").write_text(
        f"[{table}]\nfakeaccel = true\nfakeaccel_device_count = 3\n"
        "fakeaccel_poison = false\nfakeaccel_profile = 'cuda'\n"
    )
    (tmp_path / "test_it.py").write_text(
        f"import os\ndef test_it(): assert os.environ['FAKEACCEL'] == {CHANGED!r}"
    )
    options = [f"--fakeaccel-{each}" for each in OPTIONS if each not in ("device-count=3", "no-poison")]
    environment = {key: value for key, value in os.environ.items() if key != "FAKEACCEL"}
    command = [sys.executable, "-m", "pytest", *options]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 passed" in result.stdout, result.stdout + result.stderr


def test_no_module_reads_the_identity_as_it_is_imported():
    run_python(
        """
        import importlib, pkgutil, fakeaccel, torch
        from fakeaccel._identity import identity
        for module in pkgutil.walk_packages(fakeaccel.__path__, "fakeaccel."):
            importlib.import_module(module.name)
        assert not any(hasattr(identity, name) for name in identity.__slots__)
        fakeaccel.install(name="acme")
        assert torch.ones(1, device="acme").device.type == "acme"
        """
    )


def test_a_keyword_wins_over_the_variable_while_torch_is_not_imported():
    program = (
        "import fakeaccel; fakeaccel.install(device_count=2); import torch; print(torch.hpu.device_count())"
    )
    assert run_python(program, env={"FAKEACCEL": "device_count=4"}).stdout == "2\n"


def test_the_command_has_a_version(cli):
    assert cli("--version").stdout == f"fakeaccel {fakeaccel.__version__}\n"
