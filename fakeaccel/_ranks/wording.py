"""How messages name ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

_MAX_ROWS = 32


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks as in "rank 0" or "ranks 1-3, 5"."""
    ordered = sorted(set(ranks))
    groups = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in groups]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {text}"


def table(lines: Mapping[int, str] | Iterable[tuple[int, str]]) -> str:
    """A row for each distinct line, beside the ranks that share it. "{a|b}" agrees with their number."""
    shared: dict[str, list[int]] = {}
    for rank, line in sorted(lines.items() if isinstance(lines, Mapping) else lines):
        shared.setdefault(line, []).append(rank)
    rows = [(name_ranks(ranks), _agree(line, len(set(ranks)))) for line, ranks in shared.items()]
    width = max(len(names) for names, _ in rows[:_MAX_ROWS])
    text = [f"  {names:<{width}}  {line}" for names, line in rows[:_MAX_ROWS]]
    if len(rows) > _MAX_ROWS:
        text.append(f"  and {len(rows) - _MAX_ROWS} more")
    return "\n".join(text)


def _agree(line: str, count: int) -> str:
    if not line.startswith("{"):
        return line
    forms, _, rest = line[1:].partition("}")
    return forms.split("|")[count > 1] + rest
