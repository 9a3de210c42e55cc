"""Which ops a device has, as text."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from harness._report.results import SUPPORT, OpSupport
from harness._report.terminal import printable


def to_text(rows: Sequence[OpSupport]) -> str:
    common = [row for row in rows if row.models]
    others = [row for row in rows if not row.models]
    lines = [
        *("Ops that common models use", *_listing(common), ""),
        *("Other ops", *_listing(others), ""),
        " " * 13 + "".join(f"{support:>11}" for support in SUPPORT),
    ]
    for title, group in (("common models", common), ("all ops", rows)):
        counts = collections.Counter(row.support for row in group)
        lines.append(f"{title:13}" + "".join(f"{counts[each] or '.':>11}" for each in SUPPORT))
    return printable("\n".join(lines))


def _listing(rows: Sequence[OpSupport]) -> Iterator[str]:
    for row in rows:
        yield f"  {row.support:11}{row.op:45} {'; '.join(filter(None, [row.models, row.note]))}".rstrip()
