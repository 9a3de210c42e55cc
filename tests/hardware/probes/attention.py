"""Which calls each attention kernel takes, which kernel is chosen, and the layout of the result."""

from __future__ import annotations

import itertools

from tests.hardware.probes import Questions, snippets
from tests.hardware.targets import Target

_SET_UP = """
from torch.nn.attention import SDPBackend, sdpa_kernel
attend = F.scaled_dot_product_attention

def call(dtype, head=64, mask=None, keys=16, groups=4, value_head=None, dims=4, step=1, grad=False, **options):
    def make(heads, length, width):
        made = torch.rand(2, heads, length, width * step).to(device, getattr(torch, dtype))[..., ::step]
        return made.requires_grad_(grad)[(0,) * (4 - dims)]
    if mask:
        options["attn_mask"] = torch.ones(16, keys, device=device, dtype=getattr(torch, mask))
    tensors = make(4, 16, head), make(groups, keys, head), make(groups, keys, value_head or head)
    return tensors, options

def chosen(*args, **kwargs):
    tensors, options = call(*args, **kwargs)
    attend(*tensors, **options)
    return SDPBackend(torch._fused_sdp_choice(*tensors, **options)).name

def only(kernel, *args, **kwargs):
    tensors, options = call(*args, **kwargs)
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        attend(*tensors, **options)

def strides(dtype, order, **options):
    x = torch.rand([(2, 4, 16, 8)[order.index(dim)] for dim in range(4)]).to(device, getattr(torch, dtype))
    return attend(*[x.permute(order)] * 3, **options).stride()

def masked_and_causal(dtype, mask_dtype, dims=4, **options):
    x = torch.zeros(1, 1, 4, 8, device=device, dtype=getattr(torch, dtype))[(0,) * (4 - dims)]
    values = x + torch.tensor([[0], [8], [2], [4]], device=device)
    mask = torch.tensor([[True, False, True, True]] * 4, device=device)
    if mask_dtype != "bool":
        mask = torch.where(mask, 0, -torch.inf).to(x.dtype)
    return attend(x, x, values, mask, is_causal=True, **options)[..., 0].flatten().round()
"""
_VARIANTS = (
    *("", "mask='bool'", "mask='float32'", "is_causal=True", "is_causal=True, keys=32"),
    *("is_causal=True, mask='bool'", "dropout_p=0.1", "grad=True", "groups=2, enable_gqa=True", "groups=1"),
    *("value_head=32", "dims=3", "step=2", "keys=1"),
    *(f"head={size}" for size in (4, 7, 12, 128, 256, 264, 512)),
    "head=256, grad=True",
)
_CALLS = [
    f"{dtype!r}, {variant}".removesuffix(", ")
    for dtype, variant in itertools.product(("float16", "bfloat16", "float32"), _VARIANTS)
] + ["'float64'"]


def choice(target: Target) -> Questions:
    yield from snippets.ask(target, _SET_UP, [f"chosen({call})" for call in _CALLS], snippets.value)


def forced_kernel(target: Target) -> Questions:
    kernels = ("FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH")
    lines = [f"only({kernel!r}, {call})" for kernel in kernels for call in _CALLS if "'float16'" not in call]
    yield from snippets.ask(target, _SET_UP, lines, snippets.runs)


def layouts(target: Target) -> Questions:
    cases = itertools.product(
        ("bfloat16", "float32", "float64"),
        ((0, 1, 2, 3), (0, 2, 1, 3), (1, 2, 0, 3)),
        ("", ", dropout_p=0.1", ", is_causal=True"),
    )
    lines = [f"strides({dtype!r}, {order}{options})" for dtype, order, options in cases]
    yield from snippets.ask(target, _SET_UP, lines, snippets.value)


def mask_with_is_causal(target: Target) -> Questions:
    cases = itertools.product(("bfloat16", "float32", "float64"), ("bool", "float"), (4, 3))
    yield from snippets.ask(target, _SET_UP, [f"masked_and_causal{case}" for case in cases], snippets.value)
