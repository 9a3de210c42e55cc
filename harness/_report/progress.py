"""The progress bar."""

from __future__ import annotations

import shutil
from typing import TextIO

from tqdm import tqdm

from harness._report.results import FAILURES, Result, Run


class ProgressBar:
    """It is drawn only if the stream is a terminal."""

    def __init__(self, stream: TextIO) -> None:
        self._failed = 0
        self._bar = tqdm(
            desc="loading the device",
            bar_format="{desc}",
            unit="test",
            file=stream,
            disable=None,
            leave=False,
            miniters=1,
            nrows=20,  # tqdm draws nothing on a terminal that reports no size, as in some containers
            ncols=shutil.get_terminal_size().columns,
        )

    def __call__(self, run: Run, result: Result | None) -> None:
        if result is None:
            self._bar.bar_format = None
            self._bar.set_description_str("", refresh=False)
            self._bar.reset(len(run.results))
            return
        self._failed += result.outcome in FAILURES
        self._bar.set_postfix_str(f"{self._failed} failed, {result.suite}", refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()
