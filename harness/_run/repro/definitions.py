"""Taking definitions out of a module's source."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import cast

from harness._run.repro.literals import Inexpressible


def statements_of(module: ModuleType) -> list[ast.stmt]:
    """Its top level, without the docstrings and annotations that a script can do without."""
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError):
        raise Inexpressible(f"the source of {module.__name__} cannot be read") from None
    for node in ast.walk(tree):
        if (
            isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef))
            and ast.get_docstring(node) is not None
        ):
            node.body = node.body[1:] or [ast.Pass()]
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:  # a decorator may read them
            node.returns = None
            for argument in (each for each in ast.walk(node.args) if isinstance(each, ast.arg)):
                argument.annotation = None
    return tree.body


def made_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
        return {statement.name}
    if isinstance(statement, (ast.Import, ast.ImportFrom)):
        return {(each.asname or each.name).partition(".")[0] for each in statement.names}
    if isinstance(statement, (ast.Assign, ast.AnnAssign)):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        names = (each for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
        return {each.id for each in names if isinstance(each.ctx, ast.Store)}
    return set()


def read_by(*nodes: ast.AST) -> set[str]:
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Load)}


def needed(statements: Sequence[ast.stmt], roots: Iterable[ast.stmt]) -> list[ast.stmt]:
    """`roots`, and the statements that define what they read, in their order."""
    kept, size = list(roots), -1
    while len(kept) > size:
        size, names = len(kept), read_by(*kept)
        kept += [each for each in statements if each not in kept and made_by(each) & names]
    return [each for each in statements if each in kept]


def text(statements: Iterable[ast.stmt]) -> str:
    source = ""
    for statement in statements:
        apart = "\n\n" if isinstance(statement, (ast.FunctionDef, ast.ClassDef)) else ""
        source = f"{source.rstrip() + chr(10) if apart else source}{apart}{ast.unparse(statement)}\n{apart}"
    return source.strip()


def table_entry(module: ModuleType, table: str, key: str, also: ModuleType) -> str:
    """Source that names one function of a module's table `reduced`, with the functions that it calls."""
    statements = statements_of(module)
    entries = cast(ast.Dict, cast(ast.AnnAssign, next(s for s in statements if table in made_by(s))).value)
    (value,) = (
        v for k, v in zip(entries.keys, entries.values, strict=True) if k and ast.literal_eval(k) == key
    )
    (root,) = ast.parse(f"reduced = {ast.unparse(value)}").body
    functions = [each for each in (*statements_of(also), *statements) if isinstance(each, ast.FunctionDef)]
    return text(needed([*functions, root], [root]))
