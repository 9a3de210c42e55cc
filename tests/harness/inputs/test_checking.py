"""The comparison with CPU, tried on functions that misbehave only on the device."""

import unittest

import pytest
import torch

import harness
from harness._inputs.case import Case
from harness._inputs.check import check_cases
from harness._inputs.form_log import FailedCase
from harness._inputs.layouts import LAYOUTS
from harness._inputs.operands import awkward
from harness._inputs.plan import THOROUGH, plan
from harness._inputs.subject import Subject
from harness._inputs.unique_forms import CANONICAL


@pytest.fixture
def check(fake):
    def check(right, wrong, *samples, backward=False, **traits):
        torch.manual_seed(0)
        samples = samples or [torch.randn(2, 3, 1, 4, requires_grad=backward)]
        subject = Subject("f", lambda x: (right if x.is_cpu else wrong)(x), samples[0].dtype, **traits)
        cases = plan(subject, [Case.of([sample]) for sample in samples], THOROUGH)
        check_cases(harness.Suite(fake), subject, cases, backward=backward)

    return check


def overrun(x):
    x.as_strided((1,), (1,), x.untyped_storage().nbytes() // x.itemsize - 1).zero_()
    return x.neg()


def flat(x):
    return x.as_strided((x.numel(),), (1,)).view(x.shape)


@pytest.mark.parametrize(
    ("wrong", "symptom", "form"),
    [
        (lambda x: x.neg().double(), "wrong dtype", None),
        (lambda x: x.neg().unsqueeze(0), "wrong shape", None),
        (lambda x: x.neg().cpu(), "wrong device", None),
        (lambda x: x.neg().to("hpu:1"), "wrong device", None),
        (lambda x: (x.neg(), x), "wrong result", None),
        (lambda x: x.neg_(), "wrong aliasing", None),
        (lambda x: x.neg_().clone(), "changed input", None),
        (overrun, "stray write", None),
        (lambda x: x.neg() * 1.001, "wrong values", None),
        (lambda x: x.neg().half().float(), "wrong values", None),
        (lambda x: x.neg().nan_to_num(), "wrong values", "special_values"),
        (lambda x: x.neg() * (33 not in x.shape), "wrong values", "block_size"),
        (lambda x: (flat(x) if x.dim() and x.stride(-1) == 2 else x).neg(), "wrong values", "sliced"),
        (lambda x: x.neg() if x.numel() else 1 / 0, "ZeroDivisionError: division by zero", "zero_size"),
    ],
)
def test_each_kind_of_fault_is_found(check, wrong, symptom, form):
    with pytest.raises(FailedCase) as failure:
        check(torch.neg, wrong, pointwise=True, portable_nan=True)
    assert failure.value.symptom == symptom
    assert form in (None, failure.value.form)


def test_integers_that_pass_through_a_float_are_found(check):
    with pytest.raises(FailedCase, match="large_integers"):
        check(torch.abs, lambda x: x.double().abs().long(), torch.arange(-6, 6))


def test_a_wrong_gradient_is_found(check):
    with pytest.raises(FailedCase, match="the gradient of t0"):
        check(lambda x: x * 2, lambda x: x + x.detach(), backward=True)


def test_a_draw_that_ignores_the_seed_is_found(check):
    with pytest.raises(FailedCase, match="a second call from the same seed"):
        check(torch.rand_like, lambda x: torch.rand(x.shape).to(x.device))


def test_the_smallest_failing_input_is_shown(check):
    samples = torch.ones(50), torch.tensor([1.0, 2.0]), torch.ones(1)
    with pytest.raises(FailedCase) as failure:
        check(torch.neg, lambda x: x.neg() * (len(x) == 1), *samples, structured=True)
    assert failure.value.call == "f(t0)\n  t0: float32[2] strides=[1] = [1, 2]"


def test_summing_in_another_order_is_no_fault(check):
    values = torch.randn(4000, generator=torch.Generator().manual_seed(0)) * 100
    cancelling = torch.cat([values, -values.flip(0)])
    assert cancelling.sum() != cancelling.view(-1, 8).t().contiguous().sum(1).sum()
    check(torch.sum, lambda x: x.view(-1, 8).t().contiguous().sum(1).sum(), cancelling, structured=True)


def test_being_more_precise_than_cpu_is_no_fault(check):
    def lossy(x):
        return (x + 300) - 300

    check(
        lossy,
        lambda x: lossy(x.double()).to(x.dtype),
        torch.randn(40).bfloat16(),
        pointwise=True,
        structured=True,
    )


def test_another_order_of_equal_elements_is_no_fault_but_a_repeated_index_is(check):
    def backwards(x):
        values, indices = x.flip(-1).sort(stable=True)
        return values, len(x) - 1 - indices

    options = {"canonical": CANONICAL["sort"], "structured": True}
    check(torch.sort, backwards, torch.tensor([1.0, 0.0, 1.0]), **options)
    with pytest.raises(FailedCase):
        check(torch.sort, lambda x: (x.sort()[0], x.sort()[1].clamp(max=0)), torch.ones(3), **options)


def test_a_layout_that_cpu_itself_mistakes_says_nothing(check):
    check(lambda x: flat(x).neg(), lambda x: x.neg() * x.is_contiguous(), structured=True)


def test_a_test_with_no_case_that_cpu_accepts_is_skipped_and_says_why(check):
    with pytest.raises(unittest.SkipTest, match=r"CPU refuses it \(ZeroDivisionError"):
        check(lambda x: 1 / 0, torch.neg)


@pytest.mark.parametrize("form", LAYOUTS)
def test_a_layout_is_built_on_the_device_with_the_same_values(form):
    values = torch.arange(24.0).view(2, 3, 1, 4)
    tensor = awkward(values, form).place(torch.device("hpu")).tensor
    repeated = {
        "expanded": values[:1],
        "expanded_inner": values[..., :1],
        "expanded_fully": values[0, 0, 0, 0],
    }
    expected = repeated.get(form, values)
    assert torch.equal(tensor.cpu(), expected.expand_as(values))
    assert ((tensor.stride(), tensor.storage_offset()) == (values.stride(), 0)) == (form == "contiguous")
