"""Writing a file so that a reader finds the old contents or the new, and never a part."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading


def is_replaceable(path: str | os.PathLike[str]) -> bool:
    """Whether a new file may take its place. A pipe or a device, such as /dev/null, must be written to."""
    return os.path.isfile(path) or not os.path.exists(path)


def why_unwritable(given: str) -> str | None:
    """What would stop `write_whole`, if anything."""
    path = os.path.abspath(given)
    needed = [path] if os.path.exists(path) else []
    if is_replaceable(path):
        needed.append(os.path.dirname(os.path.realpath(path)))
    if os.path.isdir(path):
        return "it is a directory"
    if not all(map(os.path.exists, needed)) or not os.path.isdir(os.path.dirname(path)):
        return "its directory does not exist"
    return None if all(os.access(each, os.W_OK) for each in needed) else "permission denied"


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """Replace the file, keeping its permissions and any symbolic link to it."""
    if not is_replaceable(path):
        _write(path, text)
        return
    target = os.path.realpath(path)
    # A signal handler that interrupts this to write the same file gets the same draft, so none is left.
    draft = os.path.join(os.path.dirname(target), f".fakeaccel-{os.getpid()}-{threading.get_ident()}")
    try:
        _write(draft, text)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _write(path: str | os.PathLike[str], text: str) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)
