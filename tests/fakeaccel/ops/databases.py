"""torch's OpInfo and ModuleInfo entries, run on the device and on the CPU."""

import copy
import functools
import itertools
import warnings

import torch
from torch.testing._internal.common_methods_invocations import (
    foreach_binary_op_db,
    foreach_other_op_db,
    foreach_pointwise_op_db,
    foreach_reduce_op_db,
    foreach_unary_op_db,
    op_db,
)
from torch.testing._internal.common_modules import module_db

from fakeaccel._machine.state import channels
from tests.fakeaccel.ops.mirror import assert_same, is_dense, mirror, tensors_in

OPS = {
    op.full_name: op
    for op in (
        *op_db,
        *(*foreach_unary_op_db, *foreach_binary_op_db, *foreach_pointwise_op_db),
        *(*foreach_reduce_op_db, *foreach_other_op_db),
    )
    if op.supported_dtypes("cpu")
}
MODULES = {module.name: module for module in module_db}
SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)

# They draw, though they take no generator.
SEEDED = ("native_dropout", "_scaled_dot_product_fused_attention_overrideable")
# Their results are uninitialised, so only the shapes compare.
UNINITIALISED = ("empty", "new_empty", "resize_")


def dtypes_of(name):
    return sorted(OPS[name].supported_dtypes("cpu"), key=str)


def tolerance_of(name, dtype):
    # Here torch's own Python accumulates more widely on the CPU than on any other device.
    chunked = "linear_cross_entropy.chunked" in name or name == "nn.LinearCrossEntropyLoss"
    return {"atol": 0.05, "rtol": 0.05} if chunked and dtype.itemsize == 2 else {}


def spread(samples, limit):
    samples = list(samples)
    return samples[:: -(-len(samples) // limit)] if limit and samples else samples


def compare(call, arguments, device, *, values=True, backward=True, layouts=True, **tolerance):
    """Make one call on both sides. Returns CPU's result, or None if the CPU refuses the call."""
    on_cpu, on_device = mirror(arguments, "cpu"), mirror(arguments, device)
    try:
        expected = call(*on_cpu)
    except Exception:
        return None
    draws = []

    def note_draw(activity, reads, writes):
        if "Generator" in str(activity.detail._schema) or activity.name in SEEDED:
            draws.append(activity)

    with channels.kernel.observed(before=note_draw):
        actual = call(*on_device)
    options = {"values": values and not draws, "layouts": layouts, **tolerance}
    assert_same((actual, tensors_in(on_device)), (expected, tensors_in(on_cpu)), **options)
    if backward and any(each.requires_grad for each in tensors_in(expected)):
        try:
            gradients = gradients_of(expected, on_cpu)
        except Exception:
            return expected
        assert_same(gradients_of(actual, on_device), gradients, **options | {"layouts": False})
    return expected


def gradients_of(results, arguments):
    results = [each for each in tensors_in(results) if each.requires_grad]
    results = [each if is_dense(each) else each.to_dense() for each in results]
    weights = [
        torch.linspace(0.5, 1.5, each.numel()).reshape(each.shape).to(each.device, each.dtype)
        for each in results
    ]
    leaves = [each for each in tensors_in(arguments) if each.requires_grad and each.is_leaf]
    return torch.autograd.grad(results, leaves, weights, allow_unused=True)


def check_op(name, dtype, device, limit=None):
    """Forward, backward, in place, `out=`, non-contiguous and sparse. Returns how many calls were compared."""
    op, compared = OPS[name], 0
    options = {"values": not name.startswith(UNINITIALISED), **tolerance_of(name, dtype)}
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)

    def variant(function):
        return lambda first, args, kwargs: function(first, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in spread(op.sample_inputs(device, dtype, requires_grad=differentiable), limit):
            dense = all(map(is_dense, tensors_in((sample.input, sample.args))))
            for each in (sample, sample.noncontiguous()) if dense else (sample,):
                result = compare(variant(op.op), (each.input, each.args, each.kwargs), device, **options)
                compared += result is not None
            arguments = sample.input, sample.args, sample.kwargs
            with torch.no_grad():
                if op.inplace_variant and not sample.broadcasts_input:
                    compare(variant(op.inplace_variant), arguments, device, backward=False, **options)
                if op.supports_out and tensors_in(result):
                    for out in outputs_for(result, device):
                        with_out = sample.input, sample.args, sample.kwargs | {"out": out}
                        compare(variant(op.op), with_out, device, backward=False, **options)
        for sample in spread(sparse_samples(op, dtype, device), limit):
            for function in filter(None, (op.op, op.inplace_variant)):
                arguments = sample.input, sample.args, sample.kwargs
                compared += compare(variant(function), arguments, device, **options) is not None
    return compared


def outputs_for(result, device):
    """`out=` tensors that fit, that are strided, and that have to grow."""
    makers = (
        lambda each: torch.zeros(each.shape, dtype=each.dtype, device=device),
        lambda each: torch.zeros((*each.shape, 2), dtype=each.dtype, device=device)[..., 1],
        lambda each: torch.zeros(0, dtype=each.dtype, device=device),
    )
    for make in makers:
        outputs = [make(each) for each in tensors_in(result)]
        yield outputs[0] if isinstance(result, torch.Tensor) else tuple(outputs)


def sparse_samples(op, dtype, device):
    for layout in SPARSE_LAYOUTS:
        if not op.supports_sparse_layout(layout):
            continue
        # The samples come from the CPU, where their generators know which ones work.
        for sample in itertools.islice(op.sample_inputs("cpu", dtype), 8):
            first = sample.input
            if isinstance(first, torch.Tensor) and is_dense(first) and first.dim() == 2 and first.numel():
                blocks = {"blocksize": (1, 1)} if layout in SPARSE_LAYOUTS[3:] else {}
                try:
                    sample.input = first.to_sparse(layout=layout, **blocks)
                except RuntimeError:
                    continue
                yield sample.transform(lambda each: each.to(device) if torch.is_tensor(each) else each)


def check_module(name, dtype, device, limit=None):
    """Forward and backward, in training and in evaluation. Returns how many calls were compared."""
    info, compared = MODULES[name], 0
    options = {"backward": False, **tolerance_of(name, dtype)}
    torch.manual_seed(0)
    for training in (True, False):
        samples = info.module_inputs_func(
            info, device=device, dtype=dtype, requires_grad=True, training=training
        )
        for sample in spread(samples, limit):
            if sample.forward_input is None:
                continue
            args, kwargs = mirror((sample.constructor_input.args, sample.constructor_input.kwargs), "cpu")
            inputs = sample.forward_input.args, sample.forward_input.kwargs
            make = functools.partial(info.module_cls, *args, **kwargs)

            def call(marker, args, kwargs, make=make, training=training):
                torch.manual_seed(0)
                twin = copy.deepcopy(make)().to(marker.device, dtype).train(training)
                result = twin(*args, **kwargs)
                if not any(each.requires_grad for each in tensors_in(result)):
                    return result
                leaves = (args, kwargs, list(twin.parameters()))
                return result, gradients_of(result, leaves), list(twin.buffers())

            marker = torch.zeros((), device=device)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                compared += compare(call, (marker, *inputs), device, **options) is not None
    return compared
