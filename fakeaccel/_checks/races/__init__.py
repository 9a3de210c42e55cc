"""Races: two accesses to the same bytes, one of them a write, that nothing orders."""
