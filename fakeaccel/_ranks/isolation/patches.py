"""Importing this registers every patch that keeps ranks apart."""

from fakeaccel._ranks.isolation import (  # noqa: F401
    core_globals,
    environment,
    flags,
    generators,
    rank_local,
    signals,
    sleep,
    stdlib_waits,
    threads,
)
