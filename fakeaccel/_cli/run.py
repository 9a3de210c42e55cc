"""`fakeaccel run`."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable

from fakeaccel._cli import trace_file
from fakeaccel._cli.errors import CommandError, installing, reported_as_the_programs
from fakeaccel._cli.programs import Program, program_surroundings
from fakeaccel._install import install_with
from fakeaccel._settings import SETTINGS


def main(options: argparse.Namespace) -> int:
    trace_path = None if options.trace is None else trace_file.check_path(options.trace, options.target)
    program = Program(options.target, options.args, options.module)
    # Before the install, which must see what the program will be able to import.
    program_surroundings.apply(program)
    with reported_as_the_programs():
        with installing():
            install_with(**{each.name: getattr(options, each.name) for each in SETTINGS})
        start = program.run if options.nproc is None else _as_ranks(program, options)
        if program.is_module:
            program.check_module()
        if trace_path is None:
            start()
        else:
            trace_file.run_traced(start, trace_path)
    _note_missing_stand_in()
    return 0


def _note_missing_stand_in() -> None:
    from fakeaccel._libraries.accelerate import unused_device_note

    if note := unused_device_note():
        print(f"fakeaccel: {note}", file=sys.stderr)


def _as_ranks(program: Program, options: argparse.Namespace) -> Callable[[], object]:
    from fakeaccel._ranks.launch import MAX_RANKS, run_script

    if options.nproc > MAX_RANKS:
        raise CommandError(f"--nproc must be from 1 to {MAX_RANKS}, not {options.nproc}")
    return functools.partial(
        run_script,
        program.target if program.is_module else program.path,  # one rank may change directory for all
        program.args,
        options.nproc,
        module=program.is_module,
        label=options.label,
        seed=options.seed or 0,
    )
