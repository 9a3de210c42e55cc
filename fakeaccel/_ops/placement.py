"""CUDA's rules for which device each argument of an op may be on."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch._ops import OpOverload

from fakeaccel._errors import DeviceMismatchError
from fakeaccel._findings.reporting import report
from fakeaccel._ops import device_checks, library, recovered_graphs


class Place(enum.Enum):
    DEVICE = enum.auto()
    DEVICE_OR_SCALAR = enum.auto()  # a 0-dim CPU tensor is passed by value
    ANYWHERE = enum.auto()  # the kernel fetches it from the CPU
    HOST = enum.auto()


# In torch's own words, which programs match.
_INDEX_RULE = "indices should be either on cpu or on the same device as the indexed tensor"
_FUSED_OPTIMIZERS = ("_fused_adagrad", "_fused_adam", "_fused_adamw", "_fused_sgd")
# An op without a device check leaves it to a TensorIterator, which takes a 0-dim CPU tensor. These do not.
_NOT_ELEMENTWISE = {
    *("index", "_index_put_impl", "index_fill", "masked_fill", "fill", "bernoulli", "set", "is_set_to"),
    *("_nested_from_padded", "_nested_view_from_buffer", "_validate_compressed_sparse_indices"),
    *("_scaled_dot_product_flash_attention_for_cpu_backward", *_FUSED_OPTIMIZERS),
}

# By op, without a trailing underscore, and argument.
_EXCEPTIONS = {
    ("index", "indices"): Place.ANYWHERE,
    ("_index_put_impl", "indices"): Place.ANYWHERE,
    ("_index_put_impl", "values"): Place.DEVICE_OR_SCALAR,
    ("bernoulli", "p"): Place.ANYWHERE,
    ("fill", "value"): Place.DEVICE_OR_SCALAR,
    ("index_fill", "value"): Place.DEVICE_OR_SCALAR,
    ("masked_fill", "value"): Place.DEVICE_OR_SCALAR,
    ("_ctc_loss", "input_lengths"): Place.ANYWHERE,
    ("_ctc_loss", "target_lengths"): Place.ANYWHERE,
    ("_ctc_loss_backward", "input_lengths"): Place.ANYWHERE,
    ("_ctc_loss_backward", "target_lengths"): Place.ANYWHERE,
    ("_nested_from_padded", "cpu_nested_shape_example"): Place.HOST,
    **{(name, "lr"): Place.DEVICE_OR_SCALAR for name in _FUSED_OPTIMIZERS},
    ("_fused_adagrad", "state_steps"): Place.ANYWHERE,
}


def place_of(op: OpOverload, argument: str, written: bool) -> Place:
    name = op._opname if op._opname.endswith("__") else op._opname.removesuffix("_")
    if exception := _EXCEPTIONS.get((name, argument)):
        return exception
    if name.startswith("_foreach_"):
        return Place.HOST if argument == "scalars" else Place.DEVICE
    if written or name in _NOT_ELEMENTWISE or _count_operands(op) < 2:
        return Place.DEVICE
    return Place.DEVICE_OR_SCALAR if device_checks.is_unchecked(op) else Place.DEVICE


def _count_operands(op: OpOverload) -> int:
    return sum("Tensor" in str(each.type) for each in op._schema.arguments if not each.is_out)


def is_pointwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags


def tensors_in(argument: object) -> list[torch.Tensor]:
    if isinstance(argument, list | tuple):
        return [tensor for each in argument for tensor in tensors_in(each)]
    return [argument] if isinstance(argument, torch.Tensor) else []


def are_together(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether all of a call's tensors, other than those that hold sizes, are on one device."""
    named = library.by_name(op, args, kwargs)
    tensors = tensors_in([value for name, value in named.items() if name != "batch_sizes"])
    return len({each.device for each in tensors}) <= 1


def report_mismatch(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Report a call whose tensors are on devices that cannot be combined."""
    if recovered_graphs.is_in_recovered_node():
        return
    named = library.by_name(op, args, kwargs)
    placed = {
        name: list(dict.fromkeys(str(each.device) for each in tensors_in(value)))
        for name, value in named.items()
    }
    devices = sorted(
        {device for each in placed.values() for device in each}, key=lambda name: (name == "cpu", name)
    )
    where = ", ".join(f"{name} is on {' and '.join(each)}" for name, each in placed.items() if each)
    if "index" in op._opname and {*placed.get("indices", ())} - {"cpu", *placed.get("self", ())}:
        where += f": {_INDEX_RULE} ({args[0].device})"
    report(
        DeviceMismatchError,
        f"Expected all tensors to be on the same device, but found at least two devices, "
        f"{' and '.join(devices)}! In `{op._opname}`, {where}.",
        f'Move them to one device, as in .to("{devices[0]}"), or make them there with device=.',
        device=devices[0],
    )


def report_not_on_host(op: OpOverload, argument: str, tensor: torch.Tensor) -> None:
    if recovered_graphs.is_in_recovered_node():
        return
    report(
        DeviceMismatchError,
        f"`{op._opname}` takes {argument} only on the cpu, but it is on {tensor.device}.",
        "Leave it on the host, or fetch it with .cpu().",
        device=tensor.device,
    )


def report_host_generator(op: OpOverload, device: torch.device) -> None:
    report(
        DeviceMismatchError,
        f"Expected a '{device.type}' device type for generator but found 'cpu', in `{op._opname}`.",
        f'Use torch.Generator(device="{device.type}"), or draw on the CPU and move the result.',
        device=device,
    )
