"""Labelling each line that a rank prints."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TextIO

from fakeaccel._ranks.scheduler import current_rank
from fakeaccel._registry import Changes, Scope, patch


class _Labelled:
    """A text stream that passes on whole lines, so that ranks do not mix theirs.

    All ranks write to one of these, because they share the logging handlers that hold it.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._partial: dict[str, str] = {}  # by label
        self._open: str | None = None  # the label of a line that was flushed before its end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        label = _label()
        *lines, self._partial[label] = (self._partial.get(label, "") + text).split("\n")
        for line in lines:
            self._emit(label, line + "\n")
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        if text := self._partial.pop(label := _label(), ""):  # a prompt, or a progress bar
            self._emit(label, text)
        self._stream.flush()

    def close(self) -> None:
        """The other ranks still write here."""
        self.flush()

    def end(self) -> None:
        for label, text in self._partial.items():
            if text:
                self._emit(label, text)
        self._partial.clear()
        self._stream.write("" if self._open is None else "\n")
        self._open = None

    def _emit(self, label: str, text: str) -> None:
        text = text.removeprefix(label) or text  # torch labels the lines of a traceback itself
        start = "" if label == self._open else label if self._open is None else f"\n{label}"
        self._stream.write(start + text)
        self._open = None if text.endswith("\n") else label


def _label() -> str:
    return f"[rank{rank.number}]: " if (rank := current_rank()) else ""


@patch("sys", "Ranks share one terminal, where their lines would mix.", scope=Scope.JOB, when="with --label")
def labelled_output(module: Any, change: Changes, unbuffered: Callable[[TextIO], TextIO]) -> None:
    for name in ("stdout", "stderr"):
        change.replace(module, name, stream := _Labelled(unbuffered(getattr(module, name))))
        change.on_undo(stream.end)
