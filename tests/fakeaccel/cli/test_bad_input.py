"""Each wrong call gets one message that names the cause, and no traceback."""

import pytest
from expecttest import assert_expected_inline

from fakeaccel._cli import main
from tests.support import run_python


def assert_refused(result, *phrases, status=2):
    assert result.stderr.startswith("fakeaccel: ")
    assert result.stderr.count("\n") == 1
    assert [phrase for phrase in phrases if phrase not in result.stderr] == [], result.stderr
    assert (result.returncode, result.stdout) == (status, "")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required: command"),
        ("walk", "invalid choice: 'walk'"),
        ("run", "name a script"),
        ("run --gaudi -m", "name a script"),
        ("run --gaudy script.py", "--gaudy"),
        ("run --nproc 0 script.py", "from 1 up, not '0'"),
        ("run --nproc two script.py", "from 1 up, not 'two'"),
        ("run --seed 0 script.py", "--seed is about ranks"),
        ("run --label script.py", "--label is about ranks"),
        ("run missing.py", "'missing.py': there is no such file"),
        ("run -- --odd.py", "'--odd.py': there is no such file"),
        ("run .", "holds no __main__.py"),
        ("run --trace script.py missing.py", "would overwrite the script 'script.py'"),
        ("run --trace . script.py", "it is a directory"),
        ("run --trace nowhere/out.json script.py", "its directory does not exist"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_runs(
    command, cause, write, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write("print('ran')")
    with pytest.raises(SystemExit) as exit:
        raise SystemExit(main(command.split()))
    output, errors = capsys.readouterr()
    assert (exit.value.code, output, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("fakeaccel: ")
    assert cause in errors
    assert (tmp_path / "script.py").read_text() == "print('ran')"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("-m missing.part", "there is no module named 'missing.part'"),
        ("-m .relative", "there is no module named '.relative'"),
        ("-m script.py", "leave out -m"),
        ("--nproc 2 -m json.missing", "there is no module named 'json.missing'"),
        ("-m email", "has no __main__"),
        ("--profile gaudi script.py", "unknown profile 'gaudi': choose from generic, cuda"),
        ("--nproc 1000000 script.py", "1000000"),
    ],
)
def test_what_needs_torch_to_judge_is_refused_too(cli, write, command, cause):
    write("print('ran')")
    assert_refused(cli("run", *command.split()), cause)


def test_a_package_that_fails_to_import_is_not_called_missing(cli, write):
    write("import absent_dependency", "tool/__init__.py")
    result = cli("run", "-m", "tool.main")
    assert result.stderr.endswith("ModuleNotFoundError: No module named 'absent_dependency'\n")


def test_a_malformed_variable(cli, write):
    assert_refused(
        cli("run", write(""), env={"FAKEACCEL": "devices=2"}), "FAKEACCEL='devices=2' is malformed"
    )


def test_a_variable_that_makes_the_import_of_torch_fail(write, tmp_path):
    source = (
        f"from fakeaccel._cli import main; raise SystemExit(main(['run', {str(tmp_path / write(''))!r}]))"
    )
    assert_refused(run_python(source, {"FAKEACCEL": "profile=tpu"}, check=False), "unknown profile 'tpu'")


def test_another_private_backend(cli, write):
    before = "import torch; torch.utils.rename_privateuse1_backend('acme')"
    assert_refused(cli("run", write(""), before=before), "already has the PrivateUse1 backend 'acme'")


def test_a_torch_that_is_too_old(cli, write):
    before = "import torch; torch.__version__ = '2.9.1'"
    assert_refused(cli("run", write(""), before=before), "needs torch 2.13 or newer", "2.9.1")


def test_a_torch_that_does_not_import(cli, write):
    before = "import sys; sys.modules['torch'] = None"
    assert_refused(cli("run", write(""), before=before), "cannot install the device", "torch")


def test_a_conflicting_install_in_the_program(cli, write):
    result = cli("run", write("import fakeaccel\nfakeaccel.install(device_count=2)"))
    assert_expected_inline(
        result.stderr,
        """\
fakeaccel: the device is already installed with device_count=8, by an earlier call or by the FAKEACCEL variable, and torch cannot undo that. Use a new process for device_count=2
  at script.py:2  fakeaccel.install(device_count=2)
""",
    )
    assert result.returncode == 1


def test_a_device_index_out_of_range(cli, write):
    script = write("""
        import torch
        def load():
            return torch.ones(2, device="hpu:8")
        load()
    """)
    result = cli("run", script)
    assert_expected_inline(
        result.stderr,
        """\
fakeaccel: invalid device ordinal: there is no hpu:8, as the device count is 8.
  at script.py:3  return torch.ones(2, device="hpu:8")
  at script.py:4  load()
""",
    )
    assert result.returncode == 1
