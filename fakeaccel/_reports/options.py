"""The options that name a run's files. Every pytest run loads this, so it imports nothing."""

from typing import Any

# Each with its keywords for argparse.
OPTIONS: dict[str, dict[str, Any]] = {
    "report": {
        "action": "append",
        "help": "write the findings to a .json, .sarif or .html file; may be repeated",
    },
    "baseline": {"help": "keep going, and fail only for findings that FILE does not have"},
    "write-baseline": {"help": "keep going, and write the findings to FILE as a baseline"},
}
