"""Every module of torch's ModuleInfo database, and moving modules to the device."""

from __future__ import annotations

import copy
from collections.abc import Iterator

import torch
from torch import nn

from harness._inputs.check import check_cases
from harness._inputs.plan import ROTATING, plainest, plan
from harness._testing.suite import Params, Suite, cases, expect, on_cpu
from harness._vendor.sides import host_side
from harness.suites._dtypes import FLOATS


def _modules() -> Iterator[Params]:
    from harness._inputs.moduleinfo import MODULES

    for name, info in MODULES.items():
        for dtype in sorted(info.dtypes, key=str):
            yield {"op": name, "dtype": dtype}


def _quick(op: str, dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and "Lazy" not in op and op != "nn.Transformer"


def _tied() -> nn.Sequential:
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    return model


class Modules(Suite):
    """Outputs, updated buffers and gradients of modules against CPU's."""

    _replayable = True

    @cases(_modules, quick=_quick)
    def test_forward(self, op: str, dtype: torch.dtype) -> None:
        """The module named `op` gives CPU's outputs and updated buffers."""
        self._check(op, dtype, backward=False)

    @cases(_modules, quick=_quick)
    def test_backward(self, op: str, dtype: torch.dtype) -> None:
        """The module named `op` gives CPU's gradients for its inputs and parameters."""
        self.require("autograd")
        self._check(op, dtype, backward=True)

    def _check(self, name: str, dtype: torch.dtype, *, backward: bool) -> None:
        with host_side():
            from harness._inputs.moduleinfo import samples_of, subject_of

            subject = subject_of(name, dtype)
            with on_cpu("building the inputs"):
                chosen = samples_of(name, dtype, backward, limit=8 if dtype is torch.float32 else 3)
                if self._trial.basic:
                    chosen = plainest(subject, chosen)
                else:
                    chosen = plan(subject, chosen, ROTATING._replace(samples=8, forms=3))
            check_cases(self, subject, chosen, backward=backward)

    @cases(layer=["LSTM", "GRU", "RNN"])
    def test_packed_sequence(self, layer: str) -> None:
        """A bidirectional recurrent layer gives CPU's output and gradients on a packed sequence."""
        self.require("autograd")

        def program(device: torch.device) -> object:
            model = getattr(nn, layer)(3, 4, num_layers=2, bidirectional=True).to(device)
            packed = nn.utils.rnn.pack_padded_sequence(
                torch.randn(5, 3, 3).to(device), torch.tensor([5, 3, 2])
            )
            output = nn.utils.rnn.pad_packed_sequence(model(packed)[0])[0]
            return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))

        self._like_cpu(program, slack=10)

    @cases(dtype=FLOATS)
    def test_running_statistics(self, dtype: torch.dtype) -> None:
        """Batch norm accumulates CPU's statistics in training, and uses them in evaluation."""

        def program(device: torch.device) -> object:
            model = nn.BatchNorm2d(3, momentum=0.3).to(device, dtype)
            for _ in range(3):
                model((torch.randn(2, 3, 2, 2) * 2 + 1).to(device, dtype))
            return model.state_dict(), model.eval()(torch.randn(2, 3, 2, 2).to(device, dtype))

        self._like_cpu(program, slack=4)

    def test_to_moves_parameters_buffers_and_gradients(self) -> None:
        """`Module.to` moves parameters, buffers and gradients, with their values."""
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        model(torch.randn(5, 3)).square().sum().backward()
        expected = copy.deepcopy([model.state_dict(), [parameter.grad for parameter in model.parameters()]])
        model.to(self.device)
        self.assert_equal(
            [model.state_dict(), [parameter.grad for parameter in model.parameters()]], expected
        )

    def test_to_keeps_weights_tied(self) -> None:
        """A parameter that two modules share stays shared on the device and back on CPU."""
        model = _tied()
        for device in (self.device, torch.device("cpu")):
            model.to(device)
            expect(
                model[1].weight is model[0].weight, f"moving the module to {device.type} untied its weights"
            )

    def test_optimizer_made_before_to_still_trains(self) -> None:
        """An optimizer made before `Module.to` updates the moved parameters."""
        self.require("autograd")

        def program(device: torch.device) -> object:
            model = _tied()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            model.to(device)(torch.tensor([1, 3], device=device)).square().mean().backward()
            optimizer.step()
            return model.state_dict()

        self._like_cpu(program, slack=4)

    def test_load_state_dict_from_cpu(self) -> None:
        """A state dict on CPU loads into a channels-last module on the device."""
        source, model = nn.Conv2d(2, 3, 2), nn.Conv2d(2, 3, 2).to(self.device)
        model.weight.data = model.weight.data.contiguous(memory_format=torch.channels_last)
        model.load_state_dict(source.state_dict())
        self.assert_equal(model.state_dict(), source.state_dict())
