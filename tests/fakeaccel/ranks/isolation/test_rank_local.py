import importlib
import itertools
import os
import random
import sys
import textwrap
import threading

import pytest
import torch.distributed as dist

import fakeaccel
from tests.fakeaccel.jobs import on_ranks

_numbers = itertools.count()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Writes a module inside a package, and returns its name. Nothing has imported either."""
    package = f"library_{next(_numbers)}"
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
        (tmp_path / package / "state.py").write_text(textwrap.dedent(source))
        importlib.invalidate_caches()
        return f"{package}.state"

    yield write
    for name in (package, f"{package}.state"):
        sys.modules.pop(name, None)


def add_own_rank(name):
    def body(rank):
        importlib.import_module(name).cache["ranks"].append(rank)
        dist.barrier()
        return sys.modules[name].cache["ranks"]

    return body


@pytest.mark.parametrize("imported", ["before", "after", "by a rank"])
def test_each_rank_starts_with_a_deep_copy_and_the_caller_keeps_its_own(library, imported):
    name = library("cache = {'ranks': ['old']}")
    if imported == "before":
        importlib.import_module(name)
    fakeaccel.rank_local(f"{name}:cache")
    assert (name.partition(".")[0] in sys.modules) == (imported == "before")
    if imported == "after":
        importlib.import_module(name)
    for seed in (0, 3):
        assert on_ranks(add_own_rank(name), 3, seed=seed) == [["old", 0], ["old", 1], ["old", 2]]
        assert sys.modules[name].cache == {"ranks": ["old"]}


def test_a_module_may_declare_its_own_global_as_a_rank_imports_it(library):
    name = library("import fakeaccel; cache = {'ranks': []}; fakeaccel.rank_local(f'{__name__}:cache')")
    assert on_ranks(add_own_rank(name)) == [[0], [1]]


def test_every_rank_may_declare_it(library):
    name = library("cache = {'ranks': []}")
    module = importlib.import_module(name)
    assert on_ranks(lambda rank: fakeaccel.rank_local(f"{name}:cache") or add_own_rank(name)(rank)) == [
        [0],
        [1],
    ]
    assert module.cache == {"ranks": []}


def test_a_cached_group_is_each_ranks_own(library):
    source = """
        import torch.distributed as dist
        UNSET = group = object()
        def get():
            global group
            if group is UNSET:
                group = dist.new_group([0, 1])
            return group
    """
    module = importlib.import_module(name := library(source))

    def body(rank):
        module.get()
        dist.barrier()
        return dist.get_rank(module.get())

    with pytest.raises(ValueError) as caught:
        on_ranks(body)
    assert "rank 1 uses a group object that rank 0 made" in caught.value.__notes__[0]
    assert "fakeaccel.rank_local(" in caught.value.__notes__[0]

    module.group = module.UNSET
    fakeaccel.rank_local(f"{name}:group")
    assert on_ranks(body) == [0, 1]
    assert module.group is module.UNSET


def test_a_factory_makes_a_class_attribute_from_the_ranks_environment(library):
    module = importlib.import_module(name := library("class State: rank = None"))
    fakeaccel.rank_local(f"{name}:State.rank", factory=lambda: os.environ["RANK"])
    assert fakeaccel.spawn(lambda rank: module.State.rank) == ["0", "1"]
    assert module.State.rank is None


def test_a_rank_may_delete_its_own(library):
    module = importlib.import_module(name := library("value = 1"))
    fakeaccel.rank_local(f"{name}:value")

    def body(rank):
        if not rank:
            del module.value
        dist.barrier()
        return hasattr(module, "value")

    assert (on_ranks(body), module.value) == ([False, True], 1)


def test_what_cannot_be_copied_is_named_and_a_factory_mends_it(library):
    module = importlib.import_module(name := library("import threading; lock = threading.Lock()"))
    fakeaccel.rank_local(f"{name}:lock")
    lock = module.lock
    with pytest.raises(fakeaccel.FakeAccelError, match=f"{name}:lock, which cannot be copied.*factory"):
        fakeaccel.spawn(abs)
    assert module.lock is lock
    fakeaccel.rank_local(f"{name}:lock", factory=threading.Lock)
    assert fakeaccel.spawn(lambda rank: module.lock.acquire(False)) == [True, True]


def test_a_factory_that_fails_ends_the_job_with_its_error(library):
    module = importlib.import_module(name := library("value = 1"))
    fakeaccel.rank_local(f"{name}:value", factory=lambda: 1 / (int(os.environ["RANK"]) - 1))
    with pytest.raises(ZeroDivisionError):
        on_ranks(lambda rank: dist.barrier())
    assert module.value == 1 and "RANK" not in os.environ


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("json.decoder", "takes 'module:attribute'"),
        ("json:", "takes 'module:attribute'"),
        (sys, "takes 'module:attribute'"),
        ("jsno:decoder", "no module named 'jsno'"),
        ("json.decodre:NaN", "no module named 'json.decodre'"),
        ("wsgiref.nothing.here:value", "no module named 'wsgiref.nothing.here'"),
        ("os:pth.sep", "os has no attribute 'pth.sep'"),
    ],
)
def test_a_wrong_name_is_refused(name, words):
    with pytest.raises(fakeaccel.FakeAccelError, match=words):
        fakeaccel.rank_local(name)


def test_a_wrong_attribute_of_a_later_module_is_refused_at_its_import(library):
    fakeaccel.rank_local(f"{(name := library('cache = {}'))}:cahce")
    with pytest.raises(fakeaccel.FakeAccelError, match="has no attribute 'cahce'"):
        importlib.import_module(name)


def test_a_factory_that_ranks_declare_serves_the_first_of_them_and_not_the_caller(library):
    module = importlib.import_module(name := library("value = None"))

    def body(rank):
        fakeaccel.rank_local(f"{name}:value", factory=lambda: os.environ["RANK"])
        return module.value

    assert (fakeaccel.spawn(body, nprocs=3), module.value) == (["0", "1", "2"], None)


def test_a_factory_draws_from_its_ranks_generator(library):
    module = importlib.import_module(name := library("value = None"))
    expected = fakeaccel.spawn(lambda rank: random.random())
    fakeaccel.rank_local(f"{name}:value", factory=random.random)
    assert fakeaccel.spawn(lambda rank: module.value) == expected


@pytest.mark.parametrize("source", ["logging.getLogger('library')", "functools.cache(lambda: 1)"])
def test_what_is_its_own_copy_is_refused(library, source):
    importlib.import_module(name := library(f"import functools, logging; value = {source}"))
    fakeaccel.rank_local(f"{name}:value")
    with pytest.raises(fakeaccel.FakeAccelError, match="is the same object"):
        fakeaccel.spawn(abs)
