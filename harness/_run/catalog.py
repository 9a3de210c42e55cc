"""Every test of one device, by stable id. It imports torch, so import it once the device is loaded."""

from __future__ import annotations

import dataclasses
import fnmatch
import inspect
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import torch

from harness import suites
from harness._errors import HarnessError
from harness._run.options import LEVELS
from harness._testing.entry import Entry
from harness._testing.suite import Suite
from harness._vendor import gaps
from harness._vendor.address import source_file
from harness._vendor.device import DeviceHarness
from harness._vendor.features import check_unsupported
from harness._vendor.support import support_of
from harness._vendor.tolerances import dtype_name

# Beside the ops and the vendor's own suites. None of these needs a view, a storage or the device's module.
_BASIC = re.compile(
    "|".join(
        map(
            fnmatch.translate,
            [
                "registration/device_string",
                "factories/constants/float32",
                "factories/from_python/float32",
                "copies/round_trip/*",
                "modules/forward/nn.Linear/float32",
                "modules/forward/nn.Conv2d/float32",
                "modules/forward/nn.*Norm/float32",
                "modules/forward/nn.BatchNorm2d/float32",
                "modules/forward/nn.Embedding/float32",
                "modules/forward/nn.LSTM/float32",
                "modules/forward/nn.TransformerEncoderLayer/float32",
                "training/first_steps_match_cpu/mlp",
            ],
        )
    )
)
_BASIC_VARIANTS = ("add", "mul", "div.no_rounding_mode", "mm", "sum", "tanh", "softmax", "nn.functional.relu")


def suites_of(harness: DeviceHarness) -> list[type[Suite]]:
    """The built-in suites, with the vendor's in place of those of the same name, or after them."""
    owner, own = type(harness).__name__, harness.suites
    if not _are_suites(own):
        raise HarnessError(f"{owner}.suites must be a list of subclasses of harness.Suite, not {own!r}")
    by_name: dict[str, type[Suite]] = {suite.name: suite for suite in suites._IN_ORDER}
    for suite in own:
        if not suite.name:
            raise HarnessError(f"{owner}.suites: {suite.__name__} needs a name")
        if not issubclass(suite, by_name.get(suite.name, Suite)):
            raise HarnessError(
                f"{owner}.suites: {suite.__name__} would hide {by_name[suite.name].__name__}, which is also "
                f"named {suite.name!r}. Inherit from it, or set another name."
            )
        by_name[suite.name] = suite
    return list(by_name.values())


def _are_suites(value: object) -> TypeGuard[Sequence[type[Suite]]]:
    return isinstance(value, Sequence) and all(isinstance(s, type) and issubclass(s, Suite) for s in value)


def catalog(
    harness: DeviceHarness, more_gaps: Sequence[Path] = (), *, rewriting: bool = False
) -> list[Entry]:
    """Every test at the full level. While gaps are being rewritten, their file may be missing or stale."""
    all_suites = suites_of(harness)
    check_unsupported(harness, all_suites)
    support = support_of(harness)
    entries: dict[str, Entry] = {}
    for suite in all_suites:
        for entry in _entries(suite):
            if entries.setdefault(entry.id, entry) is not entry:
                raise HarnessError(f"two tests have the id {entry.id!r}: give their cases different values")
    support.tolerances.check_names({str(entry.params.get("op")) for entry in entries.values()})

    declared, files = _declared_gaps(type(harness))
    for path in [*files, *more_gaps]:
        declared += gaps.read(path) if path.exists() or not rewriting else []
    for test_id, found in gaps.assign(declared, list(entries), drop_stale=rewriting).items():
        entries[test_id].gaps = found
    return list(entries.values())


def at_level(entries: Sequence[Entry], level: str) -> list[Entry]:
    if level not in LEVELS:
        raise HarnessError(f"the level must be basic, quick or full, not {level!r}")
    chosen = [entry for entry in entries if entry.quick or level == "full"]
    return as_at_level(list(filter(_is_basic, chosen)) if level == "basic" else chosen, level)


def as_at_level(entries: Sequence[Entry], level: str) -> list[Entry]:
    """The same tests, to be run as that level runs them."""
    return [dataclasses.replace(entry, basic=True) if level == "basic" else entry for entry in entries]


def _is_basic(entry: Entry) -> bool:
    if entry.suite.name == "ops" and "op" in entry.params:
        if entry.params.get("dtype") is not torch.float32:
            return False
        return entry.method == "test_forward" or entry.params["op"] in _BASIC_VARIANTS
    built_in = any(entry.suite.name == suite.name for suite in suites._IN_ORDER)
    return not built_in or _BASIC.match(entry.id) is not None


def _declared_gaps(cls: type[DeviceHarness]) -> tuple[list[gaps.Gap], list[Path]]:
    if isinstance(cls.known_gaps, (str, os.PathLike)):
        owner = next(base for base in cls.__mro__ if "known_gaps" in vars(base))
        return [], [Path(source_file(owner) or ".").parent / cls.known_gaps]
    return gaps.from_mapping(cls.known_gaps, f"{cls.__name__}.known_gaps"), []


def _entries(suite: type[Suite]) -> Iterator[Entry]:
    methods = dict.fromkeys(name for cls in reversed(suite.__mro__) for name in vars(cls))
    for method in (name for name in methods if name.startswith("test_")):
        if not callable(getattr(suite, method)):
            raise HarnessError(
                f"{suite.__name__}.{method} is not a function. No test may vanish: to leave one out, "
                "override it with one that raises unittest.SkipTest."
            )
        combinations = _inherited(suite, method, "_cases")
        sizes = _inherited(suite, method, "_ranks") or {0: True}
        for params, quick in combinations() if combinations else [({}, True)]:
            stem = "/".join([suite.name, method.removeprefix("test_"), *map(_label, params.values())])
            for size, quick_size in sizes.items():
                test_id = f"{stem}/{size}_ranks" if size else stem
                yield Entry(test_id, suite, method, params, size, quick and quick_size)


def _inherited(suite: type[Suite], method: str, mark: str) -> Any:
    """What a decorator left on a test. An override keeps the cases and the ranks of what it overrides."""
    versions = (inspect.getattr_static(cls, method, None) for cls in suite.__mro__)
    return next((getattr(version, mark) for version in versions if hasattr(version, mark)), None)


def _label(value: object) -> str:
    return dtype_name(value) if isinstance(value, torch.dtype) else str(value)
