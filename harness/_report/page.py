"""A run as one HTML page that needs nothing else."""

from __future__ import annotations

import json
from importlib import resources

from harness._report.results import Run


def to_html(run: Run) -> str:
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    # Without a "<", no text of the vendor's can end the script element. The page shows it all as text.
    data = json.dumps(run.as_json(), separators=(",", ":")).replace("<", "\\u003c")
    return template.replace("{{run}}", data)
