"""For each patch of DeepSpeed, a program that needs it. tests/libraries has those with the real library."""

import importlib
import pathlib
import sys
import tempfile

import fakeaccel


def _import_stub(name, source):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, *name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True)
        pathlib.Path(folder, "deepspeed", "__init__.py").touch()
        path.write_text(source)
        sys.path.insert(0, folder)
        return importlib.import_module(name)


def deepspeed_zero_init():
    context = _import_stub(
        "deepspeed.runtime.zero.partition_parameters",
        "class InsertPostInitMethodToModuleSubClasses:\n"
        "    enabled = True\n"
        "    __enter__ = lambda self: 'entered'",
    ).InsertPostInitMethodToModuleSubClasses()
    assert fakeaccel.spawn(lambda rank: context.__enter__(), nprocs=1) == ["entered"]
    try:
        fakeaccel.spawn(lambda rank: context.__enter__())
    except fakeaccel.UnsupportedError as error:
        assert "--nproc-per-node 2" in str(error)
    else:
        raise AssertionError("two ranks entered it")


def deepspeed_stream_order():
    module = _import_stub(
        "deepspeed.accelerator.hpu_accelerator",
        "class HPU_Accelerator: resolves_data_dependency = lambda self: True",
    )
    assert not module.HPU_Accelerator().resolves_data_dependency()
