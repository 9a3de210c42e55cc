"""Observers of the activity path: what turns a latent bug into an error."""

from fakeaccel._checks.races import device_memory
from fakeaccel._checks.scopes import own_rank
from fakeaccel._findings.policy import policy
from fakeaccel._machine.state import channels


def register() -> None:
    """Attach what no setting turns off. Called once, by `install`."""
    policy.rank = own_rank
    channels.record.attach(
        before=device_memory.observe_record
    )  # a tensor recorded with the check off is still safe after
