"""The package's public face."""

import inspect
from importlib import metadata

import pytest

import harness
from harness import suites
from tests.support import run_python

PUBLIC = {name: getattr(package, name) for package in (harness, suites) for name in package.__all__}


def public_members(cls):
    """The methods and properties that the harness gives a class, also through a private base."""
    for base in cls.__mro__:
        if base.__module__.startswith("harness."):
            for name, member in vars(base).items():
                if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                    yield name, member


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_and_method_has_a_docstring_of_its_own(name):
    value = PUBLIC[name]
    members = [(name, value), *(public_members(value) if inspect.isclass(value) else ())]
    assert [name for name, member in members if not (member.__doc__ or "").strip()] == []


def test_the_version_is_that_of_the_distribution():
    assert harness.__version__ == metadata.version("fakeaccel")


def test_a_copy_that_is_not_installed_has_no_version(monkeypatch):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", version)
    assert not hasattr(harness, "__version__")


def test_importing_the_package_imports_none_of_its_parts():
    source = "import sys; before = set(sys.modules); import harness; print(*set(sys.modules) - before)"
    imported = run_python(source).stdout.split()
    assert [name for name in imported if name.startswith(("harness.", "importlib.metadata"))] == []


def test_the_controller_of_a_run_does_not_import_torch():
    source = """
        import sys
        from harness._report import gap_file, junit, page, terminal
        from harness._run import cli, controller, worker
        print(*sys.modules)
    """
    assert "torch" not in run_python(source).stdout.split()


def test_importing_the_harness_imports_neither_torch_nor_the_fake():
    source = "import sys, harness; harness.DeviceHarness, harness.instantiate_suites; print(*sys.modules)"
    assert not {"torch", "fakeaccel", "pytest"} & set(run_python(source).stdout.split())
