"""One run from several: from its shards, or from the parts before and after it was cut short."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from harness._errors import HarnessError
from harness._report.results import Result, Run
from harness._report.stored import require_alike


def merged(reports: Sequence[tuple[Path, Run]]) -> Run:
    first_path, first = reports[0]
    results: dict[str, tuple[Path, Result]] = {}
    for path, run in reports:
        require_alike(path, run, first.about["target"], first.about["level"], first_path)
        for result in run.results:
            origin, earlier = results.setdefault(result.id, (path, result))
            if earlier.outcome == "not_run":
                results[result.id] = path, result
            elif result.outcome not in ("not_run", earlier.outcome):
                raise HarnessError(
                    f"{origin} and {path} are not shards of one run: "
                    f"{result.id} is {earlier.outcome} in one and {result.outcome} in the other"
                )
    runs = [run for _, run in reports]
    whole = _joined(runs, [result for _, result in results.values()])
    whole.about["shard"], missing = _shards(runs)
    # A report that stopped is made whole by one that ran the rest.
    unfinished = {result.id for result in whole.results if result.outcome == "not_run"}
    reasons = [
        run.stopped
        for run in runs
        if (not run.results and run.stopped) or any(result.id in unfinished for result in run.results)
    ]
    whole.stopped = _listed([*reasons, missing], "; ")
    return whole


def resumed(earlier: Run, later: Run) -> Run:
    """`earlier`, with the results of `later` in place of those that it lacks."""
    ran = {result.id: result for result in later.results}
    whole = _joined([earlier, later], [ran.get(result.id, result) for result in earlier.results])
    whole.about["shard"] = earlier.about.get("shard", "1/1")
    whole.stopped = later.stopped
    if not whole.stopped and any(result.outcome == "not_run" for result in whole.results):
        whole.stopped = earlier.stopped
    whole.gaps, whole.gaps_elsewhere = later.gaps, later.gaps_elsewhere
    whole.gaps_are_known = later.gaps_are_known
    return whole


def _joined(runs: Sequence[Run], results: list[Result]) -> Run:
    about = dict(runs[0].about)
    for key in ("device", "device_name", "torch"):  # machines may differ, and the report then says so
        if value := _listed(part for run in runs for part in run.about.get(key, "").split(", ")):
            about[key] = value
    whole = Run(about, results, sum(run.seconds for run in runs))
    whole.coverage = next((run.coverage for run in runs if run.coverage), [])
    whole.merge_causes()
    return whole


def _shards(runs: Sequence[Run]) -> tuple[str, str]:
    """Which shards the runs make up, and a reason to call them incomplete, if there is one."""
    named = " ".join(run.about.get("shard", "1/1") for run in runs)
    present = sorted({(int(of), int(number)) for number, of in re.findall(r"(\d{1,9})/(\d{1,9})", named)})
    counts = [of for of, _ in present]
    if not present or any(counts.count(of) == of for of in counts):
        return "1/1", ""
    shards = ", ".join(f"{number}/{of}" for of, number in present)
    return shards, f"shards are missing, as only {shards} {'was' if len(present) == 1 else 'were'} merged"


def _listed(texts: Iterable[str], separator: str = ", ") -> str:
    return separator.join(dict.fromkeys(filter(None, texts)))
