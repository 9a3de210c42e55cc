"""The functions that stand in for torch's factories are not to be told from the originals."""

import copy
import inspect
import pickle

import torch


def test_a_factory_passes_for_the_builtin():
    assert inspect.isbuiltin(torch.zeros) and torch.zeros.__name__ == "zeros"
    assert "Returns a tensor filled with the scalar value `0`" in torch.zeros.__doc__
    assert pickle.loads(pickle.dumps(torch.zeros)) is copy.deepcopy(torch.zeros) is torch.zeros
    assert {torch._C.TensorBase.to: "found"}[torch.Tensor.to] == "found"


def test_a_function_mode_is_given_the_public_function():
    class Log(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen = []
    with Log():
        torch.tensor([1]).to("hpu").new_tensor([2])
    assert [id(each) for each in seen] == [id(torch.tensor), id(torch.Tensor.to), id(torch.Tensor.new_tensor)]
