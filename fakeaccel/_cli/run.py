"""`fakeaccel run`."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Callable

import fakeaccel
from fakeaccel._cli.errors import CommandError, installing, reported_as_the_programs
from fakeaccel._cli.programs import Program, program_surroundings
from fakeaccel._install import install_with
from fakeaccel._settings import SETTINGS


def main(options: argparse.Namespace) -> int:
    trace_path = None if options.trace is None else _check_trace_path(options.trace, options.target)
    program = Program(options.target, options.args, options.module)
    program_surroundings.apply(
        program
    )  # before the install, which must see what the program will be able to import
    with reported_as_the_programs():
        with installing():
            install_with(**{each.name: getattr(options, each.name) for each in SETTINGS})
        start = program.run if options.nproc is None else _as_ranks(program, options)
        if program.is_module:
            program.check_module()
        if trace_path is None:
            start()
        else:
            _run_traced(start, trace_path)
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


def _check_trace_path(given: str, target: str) -> str:
    """The absolute path, refused now rather than after a long run if it cannot be written."""
    path = os.path.abspath(given)
    if given.endswith(".py") or os.path.realpath(path) == os.path.realpath(target):
        raise CommandError(f"--trace would overwrite the script {given!r}: give a name such as trace.json")
    if os.path.isdir(path):
        reason = "it is a directory"
    elif not os.path.isdir(os.path.dirname(path)):
        reason = "its directory does not exist"
    elif not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
        reason = "permission denied"
    else:
        return path
    raise CommandError(f"cannot write the trace to {given!r}: {reason}")


def _run_traced(start: Callable[[], object], path: str) -> None:
    process, saved = os.getpid(), True
    with fakeaccel.trace() as trace:
        try:
            start()
        finally:
            if os.getpid() == process:  # a child that the program forks leaves through here too
                print(trace.summary())
                try:
                    trace.save(path)
                except OSError as error:  # it must not take the place of the program's own exception
                    print(f"fakeaccel: cannot write the trace: {error}", file=sys.stderr)
                    saved = False
    if not saved:
        sys.exit(1)
