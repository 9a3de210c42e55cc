"""The blocks in which findings are not raised."""

from __future__ import annotations

from collections.abc import Iterator

from fakeaccel._checks.blocks import Block
from fakeaccel._checks.scopes import ThreadScope
from fakeaccel._findings.policy import Handler, policy
from fakeaccel._findings.record import KINDS, Finding, Tally, check_kinds
from fakeaccel._settings import SettingsError


class Collection:
    """What `collect` yields."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    @property
    def findings(self) -> list[Finding]:
        """One for each kind and line so far, in the order in which they first happened."""
        return self._tally.findings()

    def __repr__(self) -> str:
        return "\n".join(map(str, self.findings)) or "no findings"


def collect() -> Block[Collection]:
    """Go on past what the checks find in the block, wherever a right value can still be computed.

    The findings are the block's own, and a run's summary does not have them. It covers this thread, and
    the threads and ranks that start inside the block.

        with fakeaccel.collect() as found:
            train_step()
        assert not found.findings, found
    """
    return Block("collect", _collect)


def _collect() -> Iterator[Collection]:
    tally = Tally()
    with policy.handling(Handler(ThreadScope("collect").covers_caller, tally=tally)):
        yield Collection(tally)


def allow(*kinds: str) -> Block[None]:
    """Report nothing of these kinds in the block, and go on as `collect` does.

    What no right value can follow, such as a deadlock, still raises. It covers this thread, and the
    threads and ranks that start inside the block.

        with fakeaccel.forbid_sync():
            loss = train_step()
            with fakeaccel.allow("sync"):
                print(loss.item())
    """
    if not kinds:
        raise SettingsError(f"allow() needs at least one kind: choose from {', '.join(KINDS)}")
    check_kinds(kinds)
    return Block("allow", _allow, kinds)


def _allow(kinds: tuple[str, ...]) -> Iterator[None]:
    with policy.handling(Handler(ThreadScope("allow").covers_caller, allowed=kinds)):
        yield
