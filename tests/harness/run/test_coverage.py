"""Which ops a device has."""

import json
import re

import pytest
import torch

from harness._report.op_coverage import to_text
from harness._report.results import OpSupport
from harness._run.coverage import survey
from harness._vendor.device import load
from tests.harness import subclass_backend
from tests.harness.command import run

pytestmark = pytest.mark.filterwarnings("ignore")


def rows_of(device, **fatal):
    told = {}
    survey(device, told.update, thorough=False, fatal=fatal)
    return {row.op: row for row in told["rows"]}


def test_the_dispatcher_answers_for_a_backend_that_registers_kernels(fake, monkeypatch):
    monkeypatch.setattr(torch._C, "_dispatch_key_for_device", lambda name: "PrivateUse2")
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("empty.memory_format", "add.out", "relu", "_copy_from"):
            library.impl(name, print, "PrivateUse2")
        bare = rows_of(fake)
        with torch.library._scoped_library("_", "IMPL") as everything:
            everything.fallback(print, "PrivateUse2")
            covered = rows_of(fake)
    ops = "relu", "copy_", "add.Tensor", "add_.Tensor", "linear", "mul.Tensor", "nonzero", "convolution"
    assert [bare[op].support for op in ops] == [*["native"] * 2, *["composite"] * 3, *["missing"] * 3]
    assert [covered[op].support for op in ops[-3:]] == ["fallback", "fallback", "missing"]
    assert (bare["convolution"].models, bare["lgamma"].models) == ("convnet", "")


def test_a_subclass_backend_is_asked_by_calling_it():
    rows = rows_of(load(subclass_backend.Faulty), relu="Aborted")
    found = {op: rows[op].support for op in ("addmm", "mm", "relu", "linear", "lgamma")}
    assert found == {
        "addmm": "native",
        "mm": "missing",
        "relu": "missing",
        "linear": "composite",
        "lgamma": "untried",
    }
    assert rows["mm"].note == "LookupError: no lowering"


def test_the_listing_puts_common_ops_first():
    text = to_text([OpSupport("lgamma", "missing", ""), OpSupport("mm", "fallback", "mlp")])
    assert text.index("mm") < text.index("lgamma")
    assert re.search(r"all ops +1 +1 +\. +\. +\.", text)


def test_the_page_of_a_run_has_the_coverage(tmp_path):
    done = run("tests.harness.subclass_backend:Faulty", "--id", "own/*", "--html", tmp_path / "r.html")
    (embedded,) = re.findall(r'id="run">(.*?)</script>', (tmp_path / "r.html").read_text(encoding="utf-8"))
    first = json.loads(embedded)["coverage"][0]
    assert (done.returncode, first["support"]) == (1, "missing")
    assert first["models"]
