"""Tracing programs that use the device."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from harness._ranks.watchdog import watchdog
from harness._testing.suite import Suite, cases
from harness._vendor.sides import device_side

_Wrapper = Callable[[Callable[..., torch.Tensor]], Callable[..., torch.Tensor]]

_BACKENDS = ("eager", "aot_eager")
_TIMEOUT_FACTOR = 10  # times the usual limit: a backend may run a C++ compiler


def _model() -> nn.Module:
    return nn.Sequential(nn.Linear(5, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3))


def _mutating(x: torch.Tensor) -> torch.Tensor:
    x[1:].mul_(2)
    return (x.t() + torch.arange(len(x), device=x.device)).sum(0)


class Compile(Suite):
    """`torch.compile` and `torch.export` give what eager mode gives on CPU."""

    def _compiled_like_cpu(self, program: Callable[[torch.device, _Wrapper], object], **options: Any) -> None:
        """`program` takes the device, and a function to pass its code through."""
        watchdog.allow(_TIMEOUT_FACTOR)
        torch.compiler.reset()

        def compiled(fn: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
            optimized = torch.compile(fn, fullgraph=True, **options)

            def call(*args: torch.Tensor) -> torch.Tensor:
                with device_side(self.harness):  # or the compiler would trace the harness's own mode
                    return optimized(*args)

            return call

        wrappers: Iterator[_Wrapper] = iter([lambda fn: fn, compiled])
        self._like_cpu(lambda device: program(device, next(wrappers)), slack=10)

    def _trains(self, **options: Any) -> None:
        self.require("autograd")

        def program(device: torch.device, wrap: _Wrapper) -> object:
            model = _model().to(device)
            output = wrap(model)(torch.randn(4, 5).to(device))
            return output, torch.autograd.grad(output.square().mean(), list(model.parameters()))

        self._compiled_like_cpu(program, **options)

    @cases(backend=_BACKENDS)
    def test_forward_and_backward(self, backend: str) -> None:
        """A compiled model gives CPU's output and gradients."""
        self._trains(backend=backend)

    @cases(backend=_BACKENDS, quick=lambda backend: backend == "aot_eager")
    def test_views_and_mutation(self, backend: str) -> None:
        """A compiled function that writes through a view changes its input as on CPU."""

        def program(device: torch.device, wrap: _Wrapper) -> object:
            x = torch.randn(4, 6).to(device)
            return wrap(_mutating)(x[:, 1:4]), x

        self._compiled_like_cpu(program, backend=backend)

    @cases(backend=_BACKENDS, quick=False)
    def test_dynamic_shapes(self, backend: str) -> None:
        """A function compiled with `dynamic=True` is right at several sizes."""

        def program(device: torch.device, wrap: _Wrapper) -> object:
            fn = wrap(lambda x: x.softmax(1).sum(0) / len(x))
            return [fn(torch.randn(size, 3).to(device)) for size in (2, 33)]

        self._compiled_like_cpu(program, backend=backend, dynamic=True)

    @cases(quick=False)
    def test_default_backend(self) -> None:
        """`torch.compile` without a `backend` trains. It is skipped where inductor lacks the device."""
        self.require("default_compiler")
        try:
            self._trains()
        except torch._dynamo.exc.BackendCompilerFailed as error:
            from torch._inductor.codegen.common import get_scheduling_for_device

            if get_scheduling_for_device(self.device.type) is None:
                raise unittest.SkipTest(f"inductor has no code generator for {self.device.type}") from None
            if "InvalidCxxCompiler" in str(error):
                raise unittest.SkipTest("inductor needs a C++ compiler, and this machine has none") from None
            raise

    @cases(quick=False)
    def test_export(self) -> None:
        """An exported model gives CPU's output."""
        watchdog.allow(_TIMEOUT_FACTOR)
        model, inputs = _model(), torch.randn(4, 5)
        expected = model(inputs)
        with device_side(self.harness):
            exported = torch.export.export(model.to(self.device), (inputs.to(self.device),))
        self.assert_close(exported.module()(inputs.to(self.device)), expected, slack=10)
