"""The ops that common models call, found by training each for a step on CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from harness._inputs.case import Case, leaves

_MAX_ELEMENTS = 10_000  # of a call that is kept


class CallLog(TorchDispatchMode):
    """Notes each op that reaches a kernel, and keeps the first of its calls that has something to compute."""

    def __init__(self, calls: dict[OpOverload, Case]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls = calls
        self.seen: set[OpOverload] = set()

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        self.seen.add(func)
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        usable = all(each.layout is torch.strided and 0 < each.numel() < _MAX_ELEMENTS for each in tensors)
        if usable and func not in self.calls:
            case = Case.of(args, kwargs)
            copies = tuple(each.with_values(each.values.clone()) for each in case.operands)
            result = func(*args, **kwargs or {})
            self.calls[func] = case.replace(operands=copies)  # only once CPU has accepted it
            return result
        return func(*args, **kwargs or {})


def _classify(
    model: nn.Module, inputs: torch.Tensor, optimizer: Callable[..., torch.optim.Optimizer]
) -> None:
    stepper = optimizer(model.parameters(), lr=0.1, foreach=False)
    logits = model(inputs)
    loss = F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.int64))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=False)
    stepper.step()
    loss.item(), logits.argmax(1)


class _Sequence(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.embed, self.layer, self.head = nn.Embedding(8, 8), layer, nn.Linear(8, 3)

    def forward(self, tokens: torch.Tensor) -> object:
        hidden = self.layer(self.embed(tokens))
        return self.head((hidden[0] if isinstance(hidden, tuple) else hidden)[:, -1])


class _Decoder(nn.Module):
    """A block as in Llama: RMS norm, rotary positions, causal attention and a gated activation."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.project, self.gate = nn.RMSNorm(8), nn.Linear(8, 24, bias=False), nn.Linear(8, 16)

    def forward(self, x: torch.Tensor) -> object:
        angles = torch.arange(x.shape[1]).float()[:, None]

        def rotated(part: torch.Tensor) -> torch.Tensor:
            return part * angles.cos() + torch.cat([-part[..., 4:], part[..., :4]], -1) * angles.sin()

        query, key, value = self.project(self.norm(x)).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
        gate, up = self.gate(x).chunk(2, -1)
        return x + F.silu(gate) * up


def _convnet() -> nn.Module:
    features = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))


def ops_by_model(calls: dict[OpOverload, Case]) -> dict[str, set[OpOverload]]:
    """`calls` gains a sample of each op."""
    tokens = torch.arange(6).view(2, 3)
    encoder = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True)
    jobs: dict[str, tuple[nn.Module, torch.Tensor, Callable[..., torch.optim.Optimizer]]] = {
        "mlp": (
            nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 3)),
            torch.randn(2, 4),
            torch.optim.Adam,
        ),
        "convnet": (_convnet(), torch.randn(2, 2, 6, 6), torch.optim.SGD),
        "lstm": (_Sequence(nn.LSTM(8, 8, batch_first=True)), tokens, torch.optim.Adam),
        "encoder": (_Sequence(encoder), tokens, torch.optim.AdamW),
        "decoder": (_Sequence(_Decoder()), tokens, torch.optim.AdamW),
    }
    used = {}
    with without_cpu_shortcuts():
        for name, job in jobs.items():
            with CallLog(calls) as log:
                _classify(*job)
            used[name] = {op for op in log.seen if op.namespace == "aten"}
    return used


def without_cpu_shortcuts() -> contextlib.ExitStack:
    """CPU's fused kernels would hide the ops that another device is asked for."""
    stack = contextlib.ExitStack()
    stack.enter_context(sdpa_kernel(SDPBackend.MATH))
    stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
    torch._C._set_mkldnn_enabled(False)
    return stack
