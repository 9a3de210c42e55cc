"""One form that fails hides no other, and can be left out or excused."""

import pytest
import torch

from fakeaccel._pytest.harness import Fake
from harness import HarnessError
from harness._inputs.form_log import FailedCase
from harness._run.catalog import as_at_level, catalog
from harness._run.verdicts import GapClosed, run_test
from harness._vendor.device import load
from harness._vendor.form_names import FORMS

ID = "ops/forward/sin/float32"


class Partial(Fake):
    """Its `sin` takes no negative view, and turns NaN into 0."""

    def on_device(self):
        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                if func is torch.sin and args[0].is_neg():
                    raise NotImplementedError("lazy negation")
                result = func(*args, **kwargs or {})
                return result.nan_to_num() if func is torch.sin else result

        return Mode()


def tried(test_id=ID, level="quick", **declarations):
    device = load(type("Acme", (Partial,), declarations))
    (entry,) = as_at_level([entry for entry in catalog(device) if entry.id == test_id], level)
    trial = entry.trial()
    try:
        run_test(device, entry, trial)
    except (Exception, pytest.xfail.Exception) as error:
        return error, trial.forms
    return None, trial.forms


def having(outcome, forms):
    return {form for form, found in forms.items() if found == outcome}


def test_each_form_has_its_own_outcome():
    error, forms = tried()
    assert having("failed", forms) == {"neg_view", "special_values"}
    assert having("passed", forms) > {"plain", "sliced", "zero_size", "block_size"}
    assert forms.keys() <= {"plain", *FORMS}
    assert "lazy negation" in str(error)
    assert "wrong values" in str(error)


def test_a_form_is_left_out_by_its_name_or_its_feature():
    error, forms = tried(unsupported={"negative_views", "special_values", "zero_size"})
    assert (error, having("skipped", forms)) == (None, {"neg_view", "special_values", "zero_size"})


def test_an_excused_form_excuses_no_other():
    error, forms = tried(known_gaps={"ops/*@neg_view": "later"})
    assert isinstance(error, FailedCase)
    assert (error.form, forms["neg_view"]) == ("special_values", "known_gap")


def test_a_test_whose_failures_are_all_excused_is_a_known_gap():
    error, _ = tried(
        known_gaps={"ops/*@negative_views": "later", f"{ID}@special_values": "later", "ops/*@sliced": "?"}
    )
    assert isinstance(error, pytest.xfail.Exception)
    assert str(error) == "later"


def test_a_gap_that_names_a_test_and_a_form_must_be_true():
    error, _ = tried("ops/forward/cos/float32", known_gaps={"ops/forward/cos/float32@sliced": "once"})
    assert isinstance(error, GapClosed)


def test_a_known_gap_may_pass_at_the_basic_level():
    assert tried(level="basic", known_gaps={ID: "NaN"}) == (None, {"plain": "passed"})


def test_an_unknown_form_is_refused_with_the_list():
    with pytest.raises(HarnessError, match=r"After '@' comes one of these forms: plain, offset"):
        tried(known_gaps={"ops/*@slice": "why"})
