"""The user's project: its folder, and what `[tool.fakeaccel]` in its pyproject.toml says."""

from __future__ import annotations

import dataclasses
import fnmatch
import os
import re
import sys
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from fakeaccel._findings.record import check_kinds
from fakeaccel._settings import SETTINGS, SettingsError

_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")
_KEYS = ("ignore", "rank_local")
_IGNORE_KEYS = ("kind", "path", "module", "reason")
_DOTTED = r"[^\W\d]\w*(\.[^\W\d]\w*)*"


class Ignore(NamedTuple):
    """Findings that a project does not want to hear of. Each of the fields that is given must match."""

    reason: str
    kind: str = ""
    path: str = ""
    module: str = ""

    def matches(self, kind: str, file: str, module: str) -> bool:
        if self.kind and kind != self.kind:
            return False
        if self.module and not is_within(module, self.module):
            return False
        if not self.path or f"{file}/".startswith(f"{self.path}/"):
            return True
        patterns = {self.path, self.path.replace("**/", "")}  # which also stands for no folder at all
        return any(fnmatch.fnmatchcase(file, each + inside) for each in patterns for inside in ("", "/*"))


def is_within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def is_installed(path: str) -> bool:
    return f"-packages{os.sep}" in path


def installed_path(path: str) -> PurePath:
    """An installed file's path from `site-packages`."""
    return PurePath(path.rpartition(f"-packages{os.sep}")[2])


@dataclasses.dataclass(frozen=True)
class Project:
    root: Path
    package: str = ""  # its name, as an import would spell it
    ignores: tuple[Ignore, ...] = ()
    rank_local: tuple[str, ...] = ()

    def relative(self, path: str) -> str:
        """A file's name as every checkout has it: from the project's folder, or else from `sys.path`."""
        if path.startswith("<"):
            return path
        if is_installed(path):
            return installed_path(path).as_posix()
        entries = sorted(
            (Path(each).resolve() for each in sys.path if each), key=lambda each: len(each.parts)
        )
        for folder in (self.root, *reversed(entries)):
            for spelling in (Path(os.path.abspath(path)), Path(path).resolve()):
                if spelling.is_relative_to(folder):
                    return spelling.relative_to(folder).as_posix()
        return PurePath(path).as_posix()


def find_root(*starts: str | os.PathLike[str]) -> Path:
    """The nearest folder of a project at or above the first of `starts` that has one, or else the last."""
    folders = [Path(each).resolve() for each in starts]
    for start in folders:
        for folder in (start, *start.parents):
            if any(os.path.exists(folder / name) for name in _MARKERS):
                return folder
    return folders[-1]


def load(root: Path) -> Project:
    path = root / "pyproject.toml"
    if not os.path.isfile(path):
        return Project(root)
    try:
        document = parse_toml(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None
    try:
        table = _table(_table(document.get("tool", {}), "tool").get("fakeaccel", {}), "it")
        _check_keys(table, _KEYS)
        ignores = tuple(_ignore(each, at) for at, each in enumerate(_list(table, "ignore"), 1))
        rank_local = tuple(map(_global_name, _list(table, "rank_local")))
        name = str(_table(document.get("project", {}), "project").get("name", ""))
    except SettingsError as error:
        raise SettingsError(f"[tool.fakeaccel] in {path}: {error}") from None
    return Project(root, re.sub(r"[-.]", "_", name.lower()), ignores, rank_local)


def parse_toml(text: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)


def _table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SettingsError(f"{name} must be a table, not {value!r}")
    return value


def _list(table: dict[str, Any], key: str) -> list[object]:
    if not isinstance(value := table.get(key, []), list):
        raise SettingsError(f"{key} must be a list, not {value!r}")
    return value


def _check_keys(table: dict[str, Any], valid: tuple[str, ...]) -> None:
    for key in table:
        if key not in valid:
            name = key.replace("-", "_")
            is_setting = any(each.name == name for each in SETTINGS)
            hint = f". That setting is an option, or fakeaccel_{name} among pytest's own" * is_setting
            raise SettingsError(f"unknown key {key!r}: choose from {', '.join(valid)}{hint}")


def _ignore(entry: object, position: int) -> Ignore:
    try:
        if not isinstance(entry, dict):
            raise SettingsError(f'write it as {{ kind = "race", reason = "why" }}, not as {entry!r}')
        _check_keys(entry, _IGNORE_KEYS)
        for key, value in entry.items():
            if not isinstance(value, str) or not value.strip():
                raise SettingsError(f"{key} must be some text, not {value!r}")
        fields = {key: value.strip() for key, value in entry.items()}
        if "kind" in fields:
            fields["kind"] = fields["kind"].lower()
            check_kinds([fields["kind"]])
        if "reason" not in fields:
            raise SettingsError("it needs a reason")
        if len(fields) == 1:
            raise SettingsError("it needs a kind, a path or a module")
        if "module" in fields:
            fields["module"] = fields["module"].removesuffix(".*")
            if not re.fullmatch(_DOTTED, fields["module"]):
                raise SettingsError(f"module must be a name such as 'library.part', not {entry['module']!r}")
        if "path" in fields:
            fields["path"] = _pattern(fields["path"])
    except SettingsError as error:
        raise SettingsError(f"ignore number {position}: {error}") from None
    return Ignore(**fields)


def _pattern(text: str) -> str:
    path = PurePath(text.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise SettingsError(f"path must start from the project's folder, as the summary's do, not {text!r}")
    return path.as_posix() if path.parts else "*"


def _global_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(f"{_DOTTED}:{_DOTTED}", name.strip()):
        raise SettingsError(f"rank_local takes 'module:attribute', such as 'json:decoder', not {name!r}")
    return name.strip()
