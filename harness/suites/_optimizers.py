"""Optimizers, with the multi-tensor kernels that they rest on."""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import torch

from harness._inputs.operands import Placed, awkward, random_values
from harness._testing.suite import Params, Suite, cases

# Options that take other paths through each optimizer, beside its defaults.
_OPTIONS: dict[str, dict[str, object]] = {
    "SGD": {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "weight_decay": 0.1, "maximize": True},
    "AdamW": {"betas": (0.8, 0.9), "weight_decay": 0.3, "eps": 0.1},
    "Adadelta": {"weight_decay": 0.1},
    "Adafactor": {"weight_decay": 0.1},
    "Adagrad": {"lr_decay": 0.1, "weight_decay": 0.1},
    "Adamax": {"weight_decay": 0.1},
    "ASGD": {"t0": 1, "weight_decay": 0.1},
    "NAdam": {"weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {"betas": (0.5, 0.9), "weight_decay": 0.1},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Rprop": {"etas": (0.25, 1.5)},
}
_FOREACH: dict[str, tuple[object, ...]] = {  # "list" stands for a further list of tensors
    "add": ("list",),
    "sub": (2.5,),
    "mul": ([2.0, -1.0, 0.5, 3.0],),
    "div": ("list",),
    "neg": (),
    "abs": (),
    "maximum": ("list",),
    "lerp": ("list", 0.25),
    "addcmul": ("list", "list", 0.5),
    "addcdiv": ("list", "list", 0.5),
    "zero": (),
    "copy": ("list",),
}
_SHAPES = ((3, 11), (33,), (), (2, 3, 2, 2))


def _implementations() -> Iterator[Params]:
    for name in _OPTIONS:
        accepted = inspect.signature(getattr(torch.optim, name)).parameters
        for implementation in ("single", "foreach", "fused"):
            if implementation == "single" or implementation in accepted:
                yield {"optimizer": name, "implementation": implementation}


def _parameters(device: torch.device, dtype: torch.dtype = torch.float32) -> list[torch.nn.Parameter]:
    values = [random_values(shape, dtype) for shape in _SHAPES]
    values[-1] = values[-1].contiguous(memory_format=torch.channels_last)
    return [torch.nn.Parameter(each.to(device)) for each in values]


def _give_gradients(parameters: list[torch.nn.Parameter]) -> None:
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter).copy_(random_values(parameter.shape, parameter.dtype))


class Optimizers(Suite):
    """A few steps of each optimizer, in each implementation, against the plainest one on CPU."""

    _replayable = True

    @cases(
        _implementations,
        dtype=[torch.float32, torch.float64],
        quick=lambda dtype, **_: dtype is torch.float32,
    )
    def test_steps(self, optimizer: str, implementation: str, dtype: torch.dtype) -> None:
        """The optimizer gives CPU's parameters after a few steps, with default and other options."""
        if implementation == "fused":
            self.require("fused_optimizers")
        choices = iter(
            [{"foreach": False}, {"foreach": False} if implementation == "single" else {implementation: True}]
        )

        def program(device: torch.device) -> object:
            choice, results = next(choices), []
            for options in ({}, _OPTIONS[optimizer]):
                parameters = _parameters(device, dtype)
                stepper = getattr(torch.optim, optimizer)(parameters, lr=0.1, **options, **choice)
                for _ in range(7 if optimizer == "RAdam" else 3):  # RAdam changes its rule after five
                    _give_gradients(parameters)
                    stepper.step()
                results.append(parameters)
            return results

        # Some keep their step sizes in float32, whatever the parameters are.
        self._like_cpu(program, slack=4 if dtype is torch.float32 else 4000)

    def test_lbfgs(self) -> None:
        """One step of LBFGS finds the minimum of a quadratic."""
        self.require("autograd")
        target = torch.tensor([1.0, -2.0, 3.0])
        point, goal = torch.zeros(3, device=self.device, requires_grad=True), target.to(self.device)
        optimizer = torch.optim.LBFGS([point])

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            loss = (point - goal).square().sum()
            loss.backward()
            return loss

        optimizer.step(closure)
        self.assert_close(point, target, slack=100)

    @cases(function=_FOREACH, form=["contiguous", "sliced"])
    def test_foreach(self, function: str, form: str) -> None:
        """A `_foreach` function and its in-place variant give CPU's results, with no stray write."""
        bare = self._support.why_not("strided_views") is not None
        if form != "contiguous":
            self.require("strided_views")

        def program(device: torch.device) -> object:
            def placed() -> list[Placed]:
                return [
                    awkward(random_values(shape, torch.float32), form).place(device, bare)
                    for shape in _SHAPES
                ]

            targets = placed()
            tensors = [each.tensor for each in targets]
            rest = [
                [each.tensor for each in placed()] if arg == "list" else arg for arg in _FOREACH[function]
            ]
            pure = function not in ("zero", "copy") and getattr(torch, f"_foreach_{function}")(tensors, *rest)
            getattr(torch, f"_foreach_{function}_")(tensors, *rest)
            return pure, [each.tensor if bare else each.memory for each in targets], rest

        self._like_cpu(program)

    @cases(norm=["1", "2", "inf"], implementation=["single", "foreach"])
    def test_clip_grad_norm(self, norm: str, implementation: str) -> None:
        """`clip_grad_norm_` gives CPU's total norm and clipped gradients."""

        def program(device: torch.device) -> object:
            parameters = _parameters(device)
            _give_gradients(parameters)
            total = torch.nn.utils.clip_grad_norm_(
                parameters, 1.0, float(norm), foreach=implementation == "foreach"
            )
            return total, [parameter.grad for parameter in parameters]

        self._like_cpu(program, slack=4)
