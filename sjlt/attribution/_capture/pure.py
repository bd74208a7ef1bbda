"""The operations that may be run again: they draw no random numbers and change no state.

Leaving one out is always safe. What it computes from parameters then takes the slow path.
"""

from typing import Any

from torch import Tensor

from sjlt.attribution._capture.arguments import Args, Kwargs, name_of

_CASTS = "to type type_as float double half bfloat16 cpu cuda contiguous clone"
_SHAPES = """
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as
    broadcast_to broadcast_tensors repeat repeat_interleave tile T numpy_T mT H mH t transpose
    swapaxes swapdims permute movedim moveaxis as_strided unfold fold cat concat concatenate stack
    hstack vstack dstack block_diag split split_with_sizes tensor_split chunk unbind narrow select
    __getitem__ index_select gather take take_along_dim masked_select flip fliplr flipud roll rot90
    pad diag diag_embed diagonal tril triu atleast_1d atleast_2d atleast_3d pixel_shuffle
    pixel_unshuffle meshgrid index_put index_add index_copy index_fill scatter scatter_add
    masked_scatter slice_scatter select_scatter to_dense
"""
_ARITHMETIC = """
    add sub subtract rsub mul multiply div divide true_divide neg negative pow remainder fmod
    addcmul addcdiv lerp where masked_fill maximum minimum clamp clamp_min clamp_max clip abs sign
    sgn round floor ceil frac square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p
    logaddexp xlogy logit sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh sinc erf
    erfc erfinv lgamma hypot nan_to_num
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __div__ __rdiv__
    __neg__ __pow__ __rpow__ __mod__ __abs__
"""
_COMPLEX = """
    complex polar real imag conj angle view_as_real view_as_complex
    fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2
"""
_REDUCTIONS = """
    sum mean prod amax amin max min var std var_mean std_mean logsumexp cumsum cumprod diff norm
    linalg_norm linalg_vector_norm linalg_matrix_norm trace sort topk
"""
_PRODUCTS = """
    matmul __matmul__ __rmatmul__ mm bmm mv dot vdot inner outer ger kron addmm addmv addbmm baddbmm
    einsum tensordot linear bilinear cdist cosine_similarity inverse matrix_exp linalg_inv
    linalg_solve linalg_solve_triangular linalg_matrix_exp linalg_multi_dot linalg_cholesky
    linalg_householder_product
"""
_LAYERS = """
    relu relu6 leaky_relu prelu elu selu celu gelu silu mish glu sigmoid log_sigmoid hardtanh
    hardswish hardsigmoid softplus softsign softmax log_softmax normalize layer_norm rms_norm
    group_norm _weight_norm embedding conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d interpolate grid_sample avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
    max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    fake_quantize_per_tensor_affine fake_quantize_per_channel_affine
"""
_KINDS = _CASTS, _SHAPES, _ARITHMETIC, _COMPLEX, _REDUCTIONS, _PRODUCTS, _LAYERS
PURE_OPERATIONS = frozenset(" ".join(_KINDS).split())
# These only move numbers, so they give the same ones however they are run.
EXACT_OPERATIONS = {"view", "reshape", "squeeze", "unsqueeze", "expand", "__getitem__", "embedding"}
# By the name of an operation in place, one that gives the same value.
OUT_OF_PLACE = {"add_": Tensor.add, "sub_": Tensor.sub, "mul_": Tensor.mul, "div_": Tensor.div}


def is_pure(func: Any, args: Args, kwargs: Kwargs) -> bool:
    is_operator = hasattr(func, "overloads")
    if is_operator and not func.__module__.endswith(".aten"):  # a library may use any name
        return False
    name = name_of(func)
    if name == "scaled_dot_product_attention":
        return not attention_dropout(args, kwargs)
    if name == "batch_norm":  # with no running statistics, it serves to standardise a weight
        return args[1] is None
    return name in PURE_OPERATIONS


def attention_dropout(args: Args, kwargs: Kwargs) -> float:
    """The rate in a call of scaled_dot_product_attention."""
    rate: float = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0.0)
    return rate
