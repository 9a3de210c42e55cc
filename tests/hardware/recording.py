"""A GPU's answers on disk: a folder with `about.json`, and a file for each subject.

A subject's file maps each probe to its outcomes, and each outcome to the questions that had it.
"""

from __future__ import annotations

import json
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

from tests.hardware import outcomes

Answers = dict[str, dict[str, str]]  # by probe, then by question

FORMAT = 1
COMMITTED = Path(__file__).parent / "recorded"


def describe_gpu() -> dict[str, Any]:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    gpu = torch.cuda.get_device_properties(0)
    return {
        "format": FORMAT,
        "gpu": gpu.name,
        "gpus": torch.cuda.device_count(),
        "capability": f"{gpu.major}.{gpu.minor}",
        "memory": gpu.total_memory,
        "driver": subprocess.check_output(query, text=True).split()[0],
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cudnn": torch.backends.cudnn.version(),
        "nccl": ".".join(map(str, torch.cuda.nccl.version())),
    }


def write_about(folder: Path, about: dict[str, Any]) -> None:
    _replace(folder / "about.json", json.dumps(about, indent=1))


def read_about(folder: Path) -> dict[str, Any]:
    about: dict[str, Any] = json.loads((folder / "about.json").read_text())
    if about.get("format") != FORMAT:
        raise ValueError(f"{folder} is in format {about.get('format')}, and this code reads format {FORMAT}")
    return about


def write(folder: Path, subject: str, answers: Answers) -> None:
    """One line for each outcome of each probe, so that a diff shows what changed."""
    blocks = []
    for probe in sorted(answers):
        groups: dict[str, list[str]] = {}
        for question, outcome in answers[probe].items():
            if outcome != outcomes.UNTRIED:
                groups.setdefault(_shorten(subject, outcome), []).append(question)
        lines = [f"{json.dumps(outcome)}: {json.dumps(questions)}" for outcome, questions in groups.items()]
        if lines:
            blocks.append(f"{json.dumps(probe)}: {{" + ",\n  ".join(lines) + "}")
    _replace(folder / f"{subject}.json", "{\n" + ",\n".join(blocks) + "\n}")


def read(folder: Path, subject: str) -> Answers:
    stored = json.loads((folder / f"{subject}.json").read_text())
    return {
        probe: {question: outcome for outcome, questions in groups.items() for question in questions}
        for probe, groups in stored.items()
    }


def _shorten(subject: str, outcome: str) -> str:
    """Leave out the words that only repeat the question."""
    if subject == "op_placement":
        return outcomes.verdict(outcome)
    if subject == "op_dtypes":
        names = "Bool|Byte|Char|Short|Int|Long|Half|BFloat16|Float|Double|Complex[A-Z][a-z]+"
        return re.sub(rf"\b({names})\b", "DTYPE", outcome)[:120]
    return outcome


def _replace(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text + "\n")
    partial.replace(path)
