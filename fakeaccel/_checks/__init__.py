"""Observers of the activity path: what turns a latent bug into an error."""

from fakeaccel._checks.races import device_memory as races
from fakeaccel._machine.activity import RECORD


def register() -> None:
    """Attach what no setting turns off. Called once, by `install`, and followed by `use_profile`."""
    RECORD.attach(before=races.observe_record)  # a tensor recorded with the check off is still safe after
