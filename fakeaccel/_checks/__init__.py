"""Observers of the activity path: what turns a latent bug into an error."""

from fakeaccel._checks.races import device_memory
from fakeaccel._machine.state import channels


def register() -> None:
    """Attach what no setting turns off. Called once, by `install`."""
    channels.record.attach(
        before=device_memory.observe_record
    )  # a tensor recorded with the check off is still safe after
