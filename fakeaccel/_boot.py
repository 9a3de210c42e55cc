"""The `torch.backends` entry point. torch calls it on every import, so it imports nothing until asked."""

import os


def autoload() -> None:
    """Install the device if the environment says so, as it does in the children of an installed process."""
    if text := os.environ.get("FAKEACCEL"):
        from fakeaccel._install import install, requirements
        from fakeaccel._settings import decode

        # On a torch that only the harness supports, an error here would make `import torch` fail.
        if not requirements.torch_is_too_old() and decode(text):
            install()
