"""What a run was asked to do."""

from __future__ import annotations

import dataclasses
import shlex
import zlib

LEVELS = ("basic", "quick", "full")


@dataclasses.dataclass(frozen=True)
class Options:
    """Plain values only: they travel to each worker."""

    target: str
    level: str
    workers: int
    keyword: str
    ids: tuple[str, ...]  # patterns; none means every test
    shard: tuple[int, int]  # its number, from 1, and how many there are
    timeout: float
    max_crashes: int
    gap_files: tuple[str, ...]
    rewriting_gaps: bool
    only: tuple[str, ...] | None = None  # the ids that a resumed run has left

    def in_shard(self, test_id: str) -> bool:
        return zlib.crc32(test_id.encode()) % self.shard[1] == self.shard[0] - 1

    def repeat(self, test_id: str) -> str:
        """A command that runs one test again."""
        level = ["--level", "basic"] if self.level == "basic" else []
        return shlex.join(["python", "-m", "harness", "run", self.target, *level, "-n", "1", "--id", test_id])
