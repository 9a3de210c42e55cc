import inspect
from importlib import metadata

import torch

import fakeaccel
from tests.support import run_python


def test_help_answers_for_every_public_name():
    with fakeaccel.trace() as trace:
        named = {f"fakeaccel.{name}": getattr(fakeaccel, name) for name in fakeaccel.__all__}
    named |= {f"torch.hpu.{name}": getattr(torch.hpu, name) for name in torch.hpu.__all__}
    named["Trace"] = type(trace)
    for owner, cls in [each for each in named.items() if inspect.isclass(each[1])]:
        members = {name: getattr(cls, name) for name in vars(cls) if not name.startswith("_")}
        named |= {f"{owner}.{name}": each for name, each in members.items()}
    documented = (
        inspect.isfunction,
        inspect.isclass,
        inspect.ismodule,
        lambda each: isinstance(each, property),
    )
    wanted = {name: each for name, each in named.items() if any(kind(each) for kind in documented)}
    assert len(wanted) > 80
    assert [name for name, each in wanted.items() if not each.__doc__] == []


def test_the_version_is_the_distributions_and_needs_no_torch():
    result = run_python("import sys, fakeaccel; print(fakeaccel.__version__, 'torch' in sys.modules)")
    assert result.stdout == f"{metadata.version('fakeaccel')} False\n"
