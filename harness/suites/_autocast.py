"""Mixed precision."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from harness._testing.suite import Suite, cases, expect

Call = Callable[[torch.Tensor], torch.Tensor]  # takes a [4, 4] matrix
_LOW = (torch.bfloat16, torch.float16)

# What CPU's, CUDA's and XPU's lists agree on.
_LOWERED: dict[str, Call] = {
    "mm": lambda x: torch.mm(x, x),
    "matmul": lambda x: x[None] @ x,
    "bmm": lambda x: torch.bmm(x[None], x[None]),
    "addmm": lambda x: torch.addmm(x[0], x, x),
    "baddbmm": lambda x: torch.baddbmm(x[None], x[None], x[None]),
    "einsum": lambda x: torch.einsum("ij,jk->ik", x, x),
    "multi_dot": lambda x: torch.linalg.multi_dot([x, x, x]),
    "linear": lambda x: F.linear(x, x, x[0]),
    "conv1d": lambda x: F.conv1d(x[None], x[:, :, None], x[0]),
    "conv2d": lambda x: F.conv2d(x[None, None], x[None, None, :2, :2]),
    "conv_transpose2d": lambda x: F.conv_transpose2d(x[None, None], x[None, None, :2, :2]),
    "prelu": lambda x: F.prelu(x - 1, x[0]),
    "attention": lambda x: F.scaled_dot_product_attention(x[None, None], x[None, None], x[None, None]),
}
_WIDENED: dict[str, Call] = {
    "mse_loss": lambda x: F.mse_loss(x, x.t()),
    "l1_loss": lambda x: F.l1_loss(x, x.t()),
    "smooth_l1_loss": lambda x: F.smooth_l1_loss(x, x.t()),
    "nll_loss": lambda x: F.nll_loss(x, torch.arange(4, device=x.device)),
    "binary_cross_entropy_with_logits": lambda x: F.binary_cross_entropy_with_logits(x, x / 2),
    "prod": lambda x: x.prod(),
    "cdist": lambda x: torch.cdist(x, x.t()),
}
_WIDENED_ON_CUDA: dict[str, Call] = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, (4,)),
    "group_norm": lambda x: F.group_norm(x, 1),
    "sum": lambda x: x.sum(),
    "sum_dim": lambda x: x.sum(1),
    "cumsum": lambda x: x.cumsum(1),
    "exp": lambda x: x.exp(),
    "log": lambda x: x.log(),
    "pow": lambda x: x.pow(3),
    "rsqrt": lambda x: x.rsqrt(),
    "softplus": F.softplus,
}


class Autocast(Suite):
    """`torch.autocast` and `GradScaler`."""

    def _matrix(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Values that every dtype holds exactly."""
        return (torch.randint(8, 48, (4, 4)) / 32).to(dtype)

    def _check(self, call: Call, given: torch.dtype, autocast: torch.dtype, result: torch.dtype) -> None:
        matrix = self._matrix()
        with torch.autocast(self.device.type, dtype=autocast):
            actual = call(matrix.to(self.device, given))
        self.assert_close(actual, call(matrix).to(result), slack=4)

    @cases(call=_LOWERED, dtype=_LOW)
    def test_lowers(self, call: str, dtype: torch.dtype) -> None:
        """Matrix products and convolutions run in the autocast dtype."""
        self._check(_LOWERED[call], torch.float32, dtype, dtype)

    @cases(call=[*_WIDENED, *_WIDENED_ON_CUDA], dtype=_LOW)
    def test_widens(self, call: str, dtype: torch.dtype) -> None:
        """Losses and other ops that need precision run in float32."""
        if call in _WIDENED_ON_CUDA:
            self.require("cuda_autocast_policy")
        self._check((_WIDENED | _WIDENED_ON_CUDA)[call], dtype, dtype, torch.float32)

    @cases(dtype=_LOW)
    def test_leaves_the_rest_alone(self, dtype: torch.dtype) -> None:
        """Other ops, and ops outside an enabled region, keep their usual dtypes."""
        wide, low = self._matrix().to(self.device), self._matrix(dtype).to(self.device)
        with torch.autocast(self.device.type, dtype=dtype):
            results = [wide + wide, low.relu(), wide + low, torch.cat([low, wide]), low.long().sum()]
            with torch.autocast(self.device.type, enabled=False):
                results.append(wide @ wide)
        results.append(wide @ wide)
        expected = [
            torch.float32,
            dtype,
            torch.float32,
            torch.float32,
            torch.int64,
            torch.float32,
            torch.float32,
        ]
        self.assert_equal([result.dtype for result in results], expected)

    def test_leaves_float64_alone(self) -> None:
        """A float64 matrix product is not cast down."""
        self.require(torch.float64, torch.bfloat16)
        self._check(_LOWERED["mm"], torch.float64, torch.bfloat16, torch.float64)

    @cases(dtype=_LOW)
    def test_trains(self, dtype: torch.dtype) -> None:
        """The gradients are float32, and each step sees the weights that the last one left."""
        self.require("autograd")
        inputs, expected = self._matrix(), self._matrix()
        weight = expected.to(self.device, copy=True).requires_grad_()
        for _ in range(2):
            with torch.autocast(self.device.type, dtype=dtype):
                output = F.linear(inputs.to(self.device), weight)
            (gradient,) = torch.autograd.grad(output.float().sum(), weight)
            self.assert_close(
                [output, gradient.to(dtype)],
                [(inputs @ expected.t()).to(dtype), inputs.sum(0).expand(4, 4).to(dtype)],
            )
            self.assert_equal(gradient.dtype, torch.float32)
            weight.data.add_(1)
            expected += 1

    def _scaled_step(
        self, scaler: torch.amp.GradScaler, weight: torch.Tensor, gradient: torch.Tensor
    ) -> None:
        optimizer = torch.optim.SGD([weight], lr=1.0)
        optimizer.zero_grad()
        scaler.scale((weight * gradient.to(self.device)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    def test_scaler_unscales_and_grows(self) -> None:
        """`GradScaler` unscales the gradients, and doubles its scale at each growth interval."""
        self.require("grad_scaler", "autograd")
        scaler = torch.amp.GradScaler(self.device.type, init_scale=8.0, growth_interval=2)
        weight, gradient, scales = (
            torch.zeros(33, device=self.device, requires_grad=True),
            torch.randn(33),
            [],
        )
        for _ in range(4):
            self._scaled_step(scaler, weight, gradient)
            scales.append(scaler.get_scale())
        self.assert_close((weight, scales), (-4 * gradient, [8.0, 16.0, 16.0, 32.0]))

    @cases(value=["inf", "-inf", "nan"])
    def test_scaler_skips_a_step_that_overflows(self, value: str) -> None:
        """One gradient that is not finite skips the step and halves the scale."""
        self.require("grad_scaler", "autograd")
        scaler = torch.amp.GradScaler(self.device.type, init_scale=8.0)
        weight, gradient = torch.zeros(33, device=self.device, requires_grad=True), torch.ones(33)
        gradient[-1] = float(value)
        self._scaled_step(scaler, weight, gradient)
        self.assert_equal(weight, torch.zeros(33))
        expect(
            math.isclose(scaler.get_scale(), 4.0), f"the scale went from 8 to {scaler.get_scale()}, not to 4"
        )
