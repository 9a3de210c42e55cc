"""How messages name groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fakeaccel._ranks.wording import name_ranks, table


def group_label(name: str, ranks: Sequence[int], description: str | None) -> str:
    """A group as in "the default group" or "group 2 (ranks 0-1)"."""
    if description == "default_pg":
        return "the default group"
    if description and description != "undefined":
        name = repr(description)
    return f"group {name if len(name) < 40 else name[:8]} ({name_ranks(ranks)})"


def new_group_mismatch(name: str, lines: Mapping[int, str]) -> str:
    return (
        f"the ranks disagree on call {name} of new_group, in the default group.\n{table(lines)}\n"
        "Every rank must make every new_group call, with the same arguments, even for a group it is not in."
    )
