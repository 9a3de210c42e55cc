"""A backend of the kind that torchax is: a wrapper subclass that works only inside a mode, with no module."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import harness
from harness import suites
from tests.harness.vendors import without_databases

DEVICE = torch.device("xla", 0)


class Boxed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device="meta")
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("outside the mode")

    @property
    def device(self):
        return DEVICE


def is_ours(leaf):
    return isinstance(leaf, Boxed) or (isinstance(leaf, (str, torch.device)) and str(leaf).startswith("xla"))


def unboxed(leaf):
    return leaf.inner if isinstance(leaf, Boxed) else "cpu" if is_ours(leaf) else leaf


class Mode(TorchFunctionMode):
    def __init__(self, kernels):
        self.kernels = kernels

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, leaves = func.__name__, tree_leaves((args, kwargs))
        if name in ("device", "__get__", "untyped_storage", "stride", "is_neg", "is_conj"):
            return func(*args, **kwargs or {})
        if not any(map(is_ours, leaves)):
            raise RuntimeError(f"{name} on CPU was called inside the mode")
        inner_args, inner_kwargs = tree_map(unboxed, (args, kwargs or {}))
        result = self.kernels.get(name, func)(*inner_args, **inner_kwargs)
        if name == "cpu":
            return result.clone()
        boxes = {id(leaf.inner): leaf for leaf in leaves if isinstance(leaf, Boxed)}

        def boxed(leaf):
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return (
                boxes[id(leaf)]
                if id(leaf) in boxes
                else Boxed(leaf.clone(memory_format=torch.contiguous_format))
            )

        return tree_map(boxed, result)


def no_lowering(*args, **kwargs):
    raise LookupError("no lowering")


class Own(harness.Suite):
    def test_tanh(self):
        values = torch.arange(3.0)
        self.assert_close(values.to(self.device).tanh(), values.tanh())


class Subclassed(harness.DeviceHarness):
    device_type = "xla"
    kernels = {}  # noqa: RUF012

    def on_device(self):
        return Mode(self.kernels)


class Faulty(Subclassed):
    kernels = {"tanh": torch.sigmoid, "mm.default": no_lowering}  # noqa: RUF012
    suites = (without_databases(suites.Ops), without_databases(suites.Modules), Own)
