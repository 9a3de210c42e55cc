"""The script for a test of any kind: the calls that led to its failure, recorded as it runs again."""

from __future__ import annotations

import random
import textwrap
import warnings

import torch

from harness._errors import Mismatch, headline
from harness._run.repro.literals import Inexpressible, imports_for, tensor_source
from harness._run.repro.recorder import Recorder
from harness._testing.entry import Entry
from harness._testing.execute import seed_of
from harness._vendor.device import DeviceHarness


def body(harness: DeviceHarness, entry: Entry, failure: BaseException) -> str:
    suite, recorder = entry.suite(harness), Recorder(harness.device_type)
    suite._trial = entry.trial()
    torch.default_generator.manual_seed(seed_of(entry))
    random.seed(seed_of(entry))
    try:
        with warnings.catch_warnings(), harness.on_device(), recorder:
            warnings.simplefilter("ignore")
            getattr(suite, entry.method)(**entry.params)
    except BaseException as error:
        if type(error) is not type(failure):
            raise Inexpressible(f"it fails otherwise while it is recorded ({headline(error)})") from None
        lines, ending = _ending(recorder, error)
    else:
        raise Inexpressible("it does not fail while its calls are recorded")
    source = f"with backend.on_device():\n{textwrap.indent(chr(10).join(lines), '    ')}\n{ending}"
    return imports_for(source) + source.rstrip()


def _ending(recorder: Recorder, error: BaseException) -> tuple[list[str], str]:
    if isinstance(error, Mismatch) and error.compared:
        actual, expected, (rtol, atol) = error.compared
        recorder.failed = None
        name = recorder.source(actual)
        if len(lines := recorder.lines_for(name)) < 2 and "device" not in "".join(lines):
            raise Inexpressible("the wrong value did not come from a call of torch")
        return [*lines, f"actual = {name}.detach().cpu()"], (
            f"expected = {tensor_source(expected)}\n"
            f"torch.testing.assert_close(actual, expected, rtol={rtol:g}, atol={atol:g}, equal_nan=True)"
        )
    if isinstance(error, Mismatch) and error.symptom == "missing error" and recorder.last_call():
        recorder.failed = None
        return recorder.lines_for(recorder.last_call()), f"raise AssertionError({str(error)!r})"
    if recorder.failed is not None and not isinstance(error, Mismatch):
        return recorder.lines_for(""), ""
    raise Inexpressible("what it checks is neither a tensor nor a call of torch")
