"""An object that is not laid out as expected is refused, and left as it is."""

import _random
import types

import numpy as np
import pytest
import torch

import fakeaccel
from fakeaccel._bridge import layouts

REFUSAL = "is not laid out in memory as fakeaccel expects"


def test_a_generator_without_the_expected_field():
    memory = np.zeros(64, np.uint64)
    with pytest.raises(fakeaccel.UnsupportedError, match=f"GeneratorImpl {REFUSAL}"):
        layouts.retag_generator(types.SimpleNamespace(_cdata=memory.ctypes.data))
    assert not memory.any()


def test_a_generator_is_not_handed_out_untagged(monkeypatch):
    monkeypatch.setattr(layouts, "_CPU_KEYS", 12345)
    with pytest.raises(fakeaccel.UnsupportedError, match=REFUSAL):
        torch.Generator("hpu")


def test_a_capsule_with_other_fields():
    capsule = torch._C._to_dlpack(torch.zeros(2, 2))
    with pytest.raises(fakeaccel.UnsupportedError, match=f"DLTensor {REFUSAL}"):
        layouts.retag_capsule(capsule, 1)
    assert torch.from_dlpack(capsule).is_cpu


def test_a_capsule_of_another_struct():
    capsule = torch.zeros(0, dtype=torch.uint8).__dlpack__(max_version=(1, 0))
    with pytest.raises(fakeaccel.UnsupportedError, match=f"DLTensor {REFUSAL}"):
        layouts.retag_capsule(capsule, 1)


@pytest.mark.parametrize(("kind", "owner"), [(_random.Random, "Python's"), (np.random.MT19937, "numpy's")])
def test_a_twister_whose_state_is_elsewhere(monkeypatch, kind, owner):
    read = layouts._read_twister
    monkeypatch.setattr(
        layouts, "_read_twister", lambda each: bytes(2500) if isinstance(each, kind) else read(each)
    )
    layouts._check_twisters.cache_clear()
    with pytest.raises(fakeaccel.UnsupportedError, match=f"{owner} random number generator {REFUSAL}"):
        fakeaccel.spawn(print)
    monkeypatch.undo()
    assert fakeaccel.spawn(abs) == [0, 1]


def test_a_type_whose_proxy_holds_no_plain_dict(monkeypatch):
    class Example:
        pass

    monkeypatch.setattr(layouts.gc, "get_referents", lambda proxy: [{}])
    with pytest.raises(fakeaccel.UnsupportedError, match=f"the type Example {REFUSAL}"):
        layouts.set_type_attributes(Example, {"extra": 1})
    assert not hasattr(Example, "extra")


def test_tensors_without_a_field_for_their_index():
    memory = np.zeros(64, np.uint64)
    samples = [types.SimpleNamespace(_cdata=memory.ctypes.data, device=torch.device("hpu", 1))]
    with pytest.raises(fakeaccel.UnsupportedError, match=f"TensorImpl {REFUSAL}"):
        layouts.index_setter(samples)


def test_a_result_and_its_storage_are_on_the_operands_device():
    result = torch.ones(2, 3, device="hpu:5") + 1
    assert result.device == result.untyped_storage().device == result[0].device == torch.device("hpu", 5)
