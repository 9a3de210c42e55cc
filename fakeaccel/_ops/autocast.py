"""`torch.autocast` with CUDA's policies, as listed in torch's `ATen/autocast_mode.h`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fakeaccel._identity import identity
from fakeaccel._ops import cast_cache, library

LOWER_PRECISION = """
    _convolution.deprecated _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm
    baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
    rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
    nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
    multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
    binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d
    _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa
    upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa linalg_matrix_sqrth
"""
FLOAT32_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
# torch.nn leaves these fused paths only under CUDA's autocast. The policies give the dtypes of its slow path.
FAST_PATHS = {"_native_multi_head_attention": LOWER_PRECISION, "_transformer_encoder_layer_fwd": FLOAT32}
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(library.key_set(identity.key("Autocast"))):
        return torch._C._dispatch_call_boxed(library.find_op(name)._handle, *args, **kwargs)


def _is_eligible(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.dtype is not torch.float64
        and identity.is_ours(value.device)
    )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(each, dtype) for each in value]
    if not _is_eligible(value) or value.dtype is dtype:
        return value
    return cast_cache.cast(value, dtype)


def _call_as(dtype: torch.dtype, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch._C.DisableTorchFunction():
        cast = [_cast(each, dtype) for each in args]
    return _call(name, *cast, **kwargs)


def _lower_precision(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _call_as(torch.get_autocast_dtype(identity.name), name, args, kwargs)


def _float32(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _call_as(torch.float32, name, args, kwargs)


def _float32_result(name: str, /, *args: Any, **kwargs: Any) -> Any:
    position = next(
        at for at, each in enumerate(library.find_op(name)._schema.arguments) if each.name == "dtype"
    )
    if _is_eligible(args[0]) and len(args) <= position and kwargs.get("dtype") is None:
        kwargs["dtype"] = torch.float32
    return _call(name, *args, **kwargs)


def _widest(name: str, /, *args: Any, **kwargs: Any) -> Any:
    lower = torch.get_autocast_dtype(identity.name)
    found = {each.dtype for each in args if _is_eligible(each)}
    if found - {lower, torch.float32}:
        raise RuntimeError("Unexpected floating ScalarType in at::autocast::prioritize")
    return _call_as(torch.float32 if torch.float32 in found else lower, name, args, kwargs)


def _norm(tensor: Tensor, p: Any = 2) -> Any:
    return _call("norm.ScalarOpt_dtype", tensor, p, dtype=_norm_dtype(tensor))


def _norm_along(tensor: Tensor, p: Any, dim: list[int], keepdim: bool = False) -> Any:
    return _call("norm.ScalarOpt_dim_dtype", tensor, p, dim, keepdim, dtype=_norm_dtype(tensor))


def _norm_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float32 if _is_eligible(tensor) else tensor.dtype


def _refuse_binary_cross_entropy(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. Give the "
        "logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss, or turn autocast off for the loss."
    )


def register() -> None:
    key = identity.key("Autocast")
    policies: dict[str, Callable[..., Any]] = {
        LOWER_PRECISION: _lower_precision,
        FLOAT32: _float32,
        FLOAT32_RESULT: _float32_result,
        WIDEST: _widest,
    }
    for names, policy in policies.items():
        for name in filter(library.exists, names.split()):
            library.register(name, functools.partial(policy, name), key)
    for name, like in FAST_PATHS.items():
        library.register(name, functools.partial(policies[like], name), key)
    library.register("norm.Scalar", _norm, key)
    library.register("norm.ScalarOpt_dim", _norm_along, key)
    library.register("binary_cross_entropy", _refuse_binary_cross_entropy, key)
    library.register_fallback(torch.library.fallthrough_kernel, key)
