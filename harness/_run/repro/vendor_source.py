"""The beginning of a script: the vendor's own `load` and `on_device`, freed from the harness."""

from __future__ import annotations

import ast
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType

from harness._run.repro.definitions import made_by, needed, read_by, statements_of, text
from harness._run.repro.literals import Inexpressible
from harness._vendor.device import DeviceHarness
from harness._vendor.sides import has_context

_USED = {"__init__", "load", "on_device"}
_DECLARATIONS = {"dtypes", "unsupported", "tolerances", "known_gaps", "suites", "spawn"}
_STAND_INS = {"HarnessError": "RuntimeError"}


def prelude(harness: DeviceHarness) -> str:
    """It leaves the loaded class's instance in `backend`, and the device in `device`."""
    classes = [cls for cls in reversed(type(harness).__mro__) if issubclass(cls, DeviceHarness)][1:]
    if any("." in cls.__qualname__ for cls in classes):
        raise Inexpressible(f"{type(harness).__name__} is not defined at the top level of a module")
    modules = list(dict.fromkeys(sys.modules[cls.__module__] for cls in classes))
    names = {cls.__name__ for cls in classes}
    statements = [each for module in modules for each in _freed(module, classes)]
    ours = [each for each in statements if isinstance(each, ast.ClassDef) and each.name in names]
    _prune(ours)
    if not has_context(harness):
        ours[-1].body += ast.parse("def on_device(self):\n    return contextlib.nullcontext()").body
        statements[:0] = ast.parse("import contextlib").body
    for each in ours:
        each.body = each.body or [ast.Pass()]

    kept = needed(statements, [*ours, *filter(_has_effect, statements)])
    future = [each for each in kept if isinstance(each, ast.ImportFrom) and each.module == "__future__"]
    lines = [*map(ast.unparse, future[:1]), *_surroundings(modules[-1], kept)]
    lines += [
        text(each for each in kept if each not in future),
        "",
        "",
        f"backend = {type(harness).__name__}()",
    ]
    lines += ["backend.load()"] * any("load" in vars(cls) for cls in classes)
    lines += ["import torch"] * all(ast.unparse(each) != "import torch" for each in kept)
    return "\n".join([*lines, f"device = torch.device({str(harness.device)!r})"])


def _freed(module: ModuleType, classes: list[type[DeviceHarness]]) -> list[ast.stmt]:
    """The module's statements, without those that need the harness."""
    tainted: set[str] = set()
    statements: list[ast.stmt] = []
    for statement in statements_of(module):
        value = vars(module).get(getattr(statement, "name", ""))
        if isinstance(statement, ast.ClassDef) and isinstance(value, type) and value in classes:
            bases = zip(statement.bases, value.__bases__, strict=False)
            statement.bases = [
                ast.Name(base.__name__, ast.Load()) if base in classes else node
                for node, base in bases
                if base is not DeviceHarness
            ]
            statement.body = [each for each in statement.body if not made_by(each) & _DECLARATIONS]
        elif isinstance(statement, (ast.Import, ast.ImportFrom)):
            statements += _freed_import(statement, module, classes, tainted)
            continue
        elif read_by(statement) & tainted or "__name__ == '__main__'" in ast.unparse(statement)[:30]:
            tainted |= made_by(statement)
            continue
        statements.append(statement)
    return statements


def _freed_import(
    statement: ast.Import | ast.ImportFrom,
    module: ModuleType,
    classes: list[type[DeviceHarness]],
    tainted: set[str],
) -> list[ast.stmt]:
    if isinstance(statement, ast.ImportFrom):
        statement.module = importlib.util.resolve_name(
            "." * statement.level + (statement.module or ""), module.__package__
        )
        statement.level = 0
    kept: list[ast.stmt] = []
    for alias in statement.names:
        name = (alias.asname or alias.name).partition(".")[0]
        origin = statement.module or "" if isinstance(statement, ast.ImportFrom) else alias.name
        if origin.partition(".")[0] != "harness" and not any(
            vars(module).get(name) is cls for cls in classes
        ):
            kept.append(
                ast.Import([alias])
                if isinstance(statement, ast.Import)
                else ast.ImportFrom(origin, [alias], 0)
            )
        elif alias.name in _STAND_INS:
            kept += ast.parse(f"{name} = {_STAND_INS[alias.name]}").body
        else:
            tainted.add(name)
    return kept


def _prune(classes: list[ast.ClassDef]) -> None:
    """Keep only the members that `load` and `on_device` may reach."""
    used, size = set(_USED), -1
    while len(used) > size:
        size = len(used)
        for member in (each for cls in classes for each in cls.body if made_by(each) & used):
            used |= read_by(member) | {
                node.attr for node in ast.walk(member) if isinstance(node, ast.Attribute)
            }
    for cls in classes:
        cls.body = [each for each in cls.body if made_by(each) & used]
    # What the vendor's code may take from the base class that the script lacks.
    present = {name for cls in classes for each in cls.body for name in made_by(each)}
    calls_base = any("super().load(" in ast.unparse(each) for each in classes[0].body)
    if calls_base:
        for member in classes[0].body:
            if isinstance(member, ast.FunctionDef):
                member.body = [each for each in member.body if ast.unparse(each) != "super().load()"] or [
                    ast.Pass()
                ]
    if "device" not in present and any(re.search(r"\bself\.device\b", ast.unparse(cls)) for cls in classes):
        classes[0].body += ast.parse("device = property(lambda self: device)").body


def _has_effect(statement: ast.stmt) -> bool:
    """Whether it may register something, and so is needed even if nothing reads its name."""
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return bool(statement.decorator_list)
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        origin = statement.module or "" if isinstance(statement, ast.ImportFrom) else statement.names[0].name
        return origin == "__future__" or origin.partition(".")[0] not in (
            *sys.stdlib_module_names,
            "torch",
            "pytest",
        )
    if isinstance(statement, (ast.Assign, ast.AnnAssign)):
        return not made_by(statement) or any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return not isinstance(statement, ast.Pass)


def _surroundings(module: ModuleType, statements: list[ast.stmt]) -> list[str]:
    """Lines for code that counts on where its file is."""
    file, lines = Path(module.__file__ or ""), []
    nodes = [node for statement in statements for node in ast.walk(statement)]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
    tops = {name.partition(".")[0] for name in imported}
    for folder in dict.fromkeys([file.parents[module.__name__.count(".")], Path.cwd()]):
        beside = any(
            (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file() for top in tops
        )
        if beside and "site-packages" not in folder.parts:
            lines += ["import sys", f"sys.path.append({str(folder)!r})"]
    return lines + [f"__file__ = {str(file)!r}"] * ("__file__" in read_by(*statements))
