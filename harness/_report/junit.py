"""A run as JUnit XML. pytest's own would know neither our ids nor a crash from a failure."""

from __future__ import annotations

import re
from xml.etree import ElementTree

from harness._report.results import Result, Run

_ELEMENTS = {
    "failed": "failure",
    "crashed": "error",
    "timed_out": "error",
    "not_run": "error",
    "known_gap": "skipped",
    "skipped": "skipped",
}
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_junit(run: Run) -> str:
    root = ElementTree.Element("testsuites", name=run.about["target"], **_totals(run.results))  # type: ignore[arg-type]
    for name, results in run.by_suite().items():
        suite = ElementTree.SubElement(root, "testsuite", {"name": name, **_totals(results)})
        for result in results:
            case = ElementTree.SubElement(
                suite, "testcase", classname=name, name=result.id, time=str(result.seconds)
            )
            if tag := _ELEMENTS.get(result.outcome):
                child = ElementTree.SubElement(
                    case, tag, type=result.outcome, message=result.reason or result.message
                )
                child.text = f"{result.details}\nrepeat: {result.repeat}" if result.repeat else None
    ElementTree.indent(root)
    text = ElementTree.tostring(root, encoding="unicode")
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n'
        + _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)
        + "\n"
    )


def _totals(results: list[Result]) -> dict[str, str]:
    tags = [_ELEMENTS.get(result.outcome) for result in results]
    return {
        "tests": str(len(results)),
        "failures": str(tags.count("failure")),
        "errors": str(tags.count("error")),
        "skipped": str(tags.count("skipped")),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }
