"""What the harness knows about particular OpInfo entries. Names may end in a wildcard."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable

import torch

from harness._inputs.layouts import LAYOUTS


def _names(text: str) -> Callable[[str], bool]:
    """`F.` is short for `nn.functional.`."""
    patterns = text.replace("F.", "nn.functional.").split()
    expression = re.compile("|".join(map(fnmatch.translate, patterns)))
    return lambda name: expression.match(name) is not None


_ARITHMETIC = """
    add sub rsub mul div.* true_divide floor_divide remainder fmod pow eq ne lt le gt ge
    bitwise_and bitwise_or bitwise_xor
"""
_ACTIVATIONS = """
    sigmoid tanh F.relu F.relu6 F.leaky_relu F.gelu F.silu F.elu F.hardtanh F.hardswish F.hardsigmoid
    F.softplus F.threshold F.mish
"""
_REDUCTIONS = """
    sum mean prod amax amin aminmax argmax argmin all any max.reduction_* min.reduction_*
    logsumexp linalg.vector_norm cumsum cumprod
"""
_SELECTIONS = "sort argsort topk median softmax log_softmax where clamp masked_fill nonzero"
_MOVES = """
    clone cat stack flip roll repeat tril triu fill zero_ gather scatter index_select index_put __getitem__
    masked_select constant_pad_nd F.embedding
"""

# The kernels that vendors write first, and by hand. They get every form, in every common dtype.
hand_written = _names(f"""
    {_ARITHMETIC} {_ACTIVATIONS} {_REDUCTIONS} {_SELECTIONS} {_MOVES}
    abs neg sign sqrt rsqrt reciprocal exp log log1p sin cos erf floor ceil round trunc isnan
    logical_not logical_and logical_or bitwise_not maximum minimum clamp_min clamp_max lerp addcmul addcdiv
    var std var_mean conj_physical mm bmm mv dot addmm baddbmm addmv matmul scatter_add index_add arange full
    F.linear F.conv1d F.conv2d F.conv_transpose2d F.max_pool2d F.avg_pool2d F.adaptive_avg_pool2d
    F.layer_norm F.batch_norm F.group_norm F.rms_norm F.interpolate.nearest F.interpolate.bilinear
    F.mse_loss F.nll_loss F.cross_entropy F.scaled_dot_product_attention
""")

takes_scalars = _names(f"{_ARITHMETIC} maximum minimum atan2 copysign")

promotes = _names(f"""
    {_ARITHMETIC} maximum minimum fmax fmin atan2 copysign logical_and logical_or logical_xor where cat stack
    clamp addcmul addcdiv
""")

# Beside the real elementwise ops and the plain reductions.
portable_nan = _names(f"""
    {_REDUCTIONS} {_SELECTIONS} {_MOVES} cummax cummin kthvalue nanmedian msort equal allclose isin
    mm bmm mv dot addmm baddbmm addmv matmul F.linear F.gelu F.leaky_relu F.max_pool?d F.avg_pool?d
    F.adaptive_max_pool?d F.mse_loss F.l1_loss F.nll_loss F.cross_entropy F.layer_norm var std pow
    nansum nanmean count_nonzero addcmul addcdiv scatter_add index_add scatter_reduce.am?? index_reduce.am??
""")

uninitialised = _names("empty* new_empty* resize_ resize_as_")

_FACTORISING = """
    linalg.cholesky* linalg.cond linalg.det linalg.eig* linalg.householder_product linalg.inv* linalg.l*
    linalg.matrix_* linalg.norm* linalg.pinv* linalg.polar linalg.qr
    linalg.slogdet linalg.solve* linalg.svd* linalg.tensor* cholesky* lu* svd* pca_lowrank qr geqrf ormqr
    pinverse logdet triangular_solve matrix_exp norm.nuc
"""

# Other values would make a matrix singular, a cast undefined, or CPU's kernel read out of bounds.
# That goes for all of torch's private ops, which trust their callers.
structured = _names(f"""
    {_FACTORISING} _[a-z]* torch.* sparse.*
    max_pool2d_with_indices_backward F.max_unpool* F.ctc_loss F.embedding_bag F.fractional_max_pool*
    F.multilabel_margin_loss native_batch_norm native_group_norm
    searchsorted bucketize multinomial bernoulli histogram* histc istft
    linspace.* logspace.* tensor_split byte char short int long
""")

counts = _names("""
    bincount repeat_interleave F.one_hot combinations unravel_index pow __rpow__ float_power ldexp lcm
    *_shift special.*polynomial* special.zeta *polygamma* igamma* mvlgamma*
""")

unique_indices = _names("scatter index_copy index_put put")

picks_one = _names("sort msort topk kthvalue median nanmedian mode masked.median *quantile")

# Their kernels exist on CPU alone, so that no accelerator is expected to have them.
cpu_only = _names("histogram histogramdd sparse.mm.reduce *_for_cpu")

# Forms on which CPU's own kernels are wrong, or write out of bounds, and so cannot be the reference.
_CPU_MISHANDLES: tuple[tuple[Callable[[str], bool], set[str]], ...] = (
    (_names("F.multi_margin_loss F.pixel_unshuffle"), {"zero_size"}),
    # A dilated window may then lie wholly in the padding, and its index outside the input.
    (_names("F.max_pool?d"), {"size_one"}),
    # With no heads, the kernel of torch 2.9 divides by zero and ends the process.
    (_names("F.scaled_dot_product_attention"), {"zero_size"} if torch.__version__ < "2.13" else set()),
    # `tril_` and `triu_` mistake the strides of batch dimensions, and factorisations call them.
    (_names(f"tril triu {_FACTORISING}"), {"reversed", "channels_last", "odd_unit_stride"}),
)


_RETURN_EXTRAS = _names("*batch_norm_legit native_batch_norm _batch_norm_with_update linalg.lstsq")


def returns_extras(name: str, low_precision: bool) -> bool:
    """Whether all but its first output are statistics or workspaces, whose shape or dtype a device picks."""
    return _RETURN_EXTRAS(name) or (low_precision and name in ("native_layer_norm", "native_group_norm"))


# With `out=` and a strided tensor, CPU reads statistics that it has not computed.
_OUT_NEEDS_CONTIGUOUS = _names("*batch_norm_legit native_batch_norm")


def forms_to_avoid(name: str, *, out: bool = False) -> frozenset[str]:
    if out and _OUT_NEEDS_CONTIGUOUS(name):
        return frozenset(LAYOUTS) - {"contiguous", "offset"}
    return frozenset(form for applies, forms in _CPU_MISHANDLES if applies(name) for form in forms)


# Operands that torch wants on CPU, by position.
ON_HOST = {"tensor_split": 1}

# They take no dense tensor, or return none.
NEEDS = {"to_sparse": "sparse", "sparse.sampled_addmm": "sparse_compressed"}
