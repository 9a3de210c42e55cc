"""Choosing the cases of one test: some of its samples, and awkward forms of them."""

from __future__ import annotations

import itertools
import random
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from harness._inputs.case import Case
from harness._inputs.form_log import forms_of
from harness._inputs.forms import LAYOUT_FORMS, VALUE_FORMS, Form, shuffled
from harness._inputs.subject import Subject
from harness._vendor.form_names import PLAIN

_MAX_BASES = 16  # samples from which the awkward forms are made


class Depth(NamedTuple):
    samples: int  # tried as they are
    forms: int  # the most that are tried; tests draw different ones, so that they rotate
    layout_variants: int  # of each form that changes the layout
    value_variants: int  # of each other form
    first: tuple[str, ...] = ("large_integers", "conj_view")  # never rotated out, where they apply


THOROUGH = Depth(samples=48, forms=99, layout_variants=4, value_variants=7)
BROAD = Depth(samples=12, forms=99, layout_variants=1, value_variants=2)
ROTATING = Depth(samples=3, forms=5, layout_variants=1, value_variants=1)


def plan(
    subject: Subject, samples: Sequence[Case], depth: Depth, without: Collection[str] = ()
) -> list[Case]:
    samples = shuffled(samples)
    # A sample with a single element cannot show a wrong stride, so such come last.
    bases = sorted(samples, key=lambda case: not (case.operands and case.operands[0].values.numel() > 3))
    del bases[_MAX_BASES:]
    forms = LAYOUT_FORMS | VALUE_FORMS
    names = shuffled([name for name in forms if name not in without and name not in subject.avoids])

    cases, tried = list(samples[: depth.samples]), 0
    for name in sorted(names, key=lambda name: name not in depth.first):
        count = depth.layout_variants if name in LAYOUT_FORMS else depth.value_variants
        variants = list(itertools.islice(_variants(subject, bases, forms[name]), count))
        cases += variants
        tried += bool(variants)
        if tried == depth.forms:
            break
    return cases


def plainest(subject: Subject, samples: Sequence[Case]) -> list[Case]:
    """The few samples of the basic level. Each new shape may cost a device a compilation."""
    plain = [case for case in shuffled(samples) if forms_of(case) == (PLAIN,)]
    plain.sort(key=lambda case: bool(case.operands) and case.operands[0].values.numel() <= 3)
    return plain[: 2 if subject.hand_written else 1] or sorted(samples, key=lambda case: case.size)[-1:]


def _variants(subject: Subject, bases: Sequence[Case], form: Form) -> Iterator[Case]:
    start = random.randrange(len(bases) // 2 + 1)
    for case in (*bases[start:], *bases[:start]):
        yield from form(subject, case)
