"""The operations that cannot move a row from one sample to another.

A layout says where the samples lie in a tensor, by one number: the product of the sizes that come
before them. So (samples, tokens, width) has the layout 1, and (tokens, samples, width) has the
layout `tokens`. Seen as (layout, samples, rest), only part [:, i] gets a gradient from loss i.

Leaving an operation out of this file is always safe.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from sjlt.attribution._capture.indexing import KEEPS_ROWS
from sjlt.attribution._torch_private import saved_argument

UNKNOWN = 0
SAMPLES_FIRST = 1

# By kind, the names of their nodes in the autograd graph, less "Backward0". `_input_dim` says what
# each kind does with the samples. The flat ones have one input, and keep its elements' order.
_OPERATIONS = {
    "flat": "(Unsafe)?View|ReshapeAlias|Squeeze|Unsqueeze|Alias|Clone|ToCopy|NativeDropout|Neg|Abs"
    "|Exp|Expm1|Log|Log1P|Log2|Log10|Sqrt|Rsqrt|Reciprocal|Sin|Cos|Tanh?|Erf|Sigmoid|LogSigmoid"
    "|Relu|LeakyRelu|Elu|Gelu|Silu|Mish|Softplus|Hard(tanh|swish|sigmoid)|Threshold|NanToNum",
    "broadcast": "Add|Sub|Rsub|Mul|Div|Pow|Addcmul|Addcdiv|Lerp|Where|MaskedFill|Maximum|Minimum"
    "|Clamp(Min|Max)?|Logaddexp|Xlogy|Expand|Repeat|(Mse|SmoothL1|Huber)Loss"
    "|BinaryCrossEntropy(WithLogits)?|PreluKernel",
    "along": "(Log|Safe)?Softmax|Cat|Gather|IndexSelect|Scatter(Add)?|Cumsum|Sort|Topk|Flip|Roll",
    "resize": "Slice|(Unsafe)?Split(WithSizes)?|Glu",
    "reduce": "Sum|Mean|Amax|Amin|Max|Min|Var|Std|VarMean|Logsumexp|LinalgVectorNorm|Select|Unbind",
    "reduce last": "SjltCrossEntropy",
    "stack": "Stack",
    "transpose": "T|Transpose",
    "permute": "Permute",
    "product": "Mm|Bmm|Addmm|Baddbmm",
    "grouped product": "GroupedMm",
    "batched": r"Convolution|(Adaptive)?(Avg|Max)Pool\dD(WithIndices)?|Upsample\w+\dD(Aa)?"
    r"|(Reflection|Replication)Pad\dD|NativeGroupNorm|NllLoss(2D)?|Im2Col|Mv|ViewAs(Real|Complex)",
    "attention": r"ScaledDotProduct(Flash|Efficient|Cudnn)Attention(ForCpu)?",
    "feature norm": "NativeLayerNorm|FusedRmsNorm",
    "batch norm": "(Native|Cudnn)BatchNorm",
    "pad": "ConstantPadNd",
    "marked": "Index|AsStrided",
}


@functools.cache
def kind_of(name: str) -> str | None:
    for kind, pattern in _OPERATIONS.items():
        if re.fullmatch(rf"({pattern})Backward\d?", name):
            return kind
    return None


def input_layout(
    node: Any,
    slot: int,
    layout: int,
    samples: int,
    result_shape: Sequence[int],
    input_shape: Sequence[int],
) -> int:
    """The layout of the node's input in `slot`, from that of its result."""
    dim = _dim_of_samples(result_shape, layout, samples)
    if dim is None:
        return UNKNOWN
    input_dim = _input_dim(node, dim, slot, len(result_shape), len(input_shape))
    if input_dim is None or not 0 <= input_dim < len(input_shape):
        return UNKNOWN
    layout_within_dim = layout // math.prod(result_shape[:dim])
    if input_shape[input_dim] != result_shape[dim]:
        if type(node).__name__ != "RepeatBackward0" or input_shape[input_dim] == 0:
            return UNKNOWN
        # The copies come first, so the samples must lie within each.
        layout_within_dim, rest = divmod(
            layout_within_dim, result_shape[dim] // input_shape[input_dim]
        )
        if rest:
            return UNKNOWN
    return math.prod(input_shape[:input_dim]) * layout_within_dim


def _dim_of_samples(shape: Sequence[int], layout: int, samples: int) -> int | None:
    """None unless the samples lie within one dimension."""
    before = 1  # the product of the earlier sizes
    for dim, size in enumerate(shape):
        if before and layout % before == 0 and (before * size) % (layout * samples) == 0:
            return dim
        before *= size
    return None


def _input_dim(node: Any, dim: int, slot: int, rank: int, input_rank: int) -> int | None:
    """The one that holds the samples, if `dim` of the result does. Their sizes must also agree."""
    broadcast_dim = dim - rank + input_rank
    match kind_of(type(node).__name__):
        case "broadcast":
            return broadcast_dim
        case "along" if rank == input_rank:
            worked_along = _dims(node, "dim", rank) or _dims(node, "dims", rank)
            return dim if worked_along and dim not in worked_along else None
        case "resize" | "reduce" if rank == input_rank:
            return dim
        case "reduce":
            removed = _dims(node, "dim", input_rank)
            remaining = [each for each in range(input_rank) if each not in removed]
            return remaining[dim] if removed else None
        case "reduce last" if slot == 0:
            return dim
        case "stack":
            (new_dim,) = _dims(node, "dim", rank)
            if dim == new_dim:
                return None
            return dim if dim < new_dim else dim - 1
        case "transpose":
            named = _dims(node, "dim0", rank) + _dims(node, "dim1", rank)
            first, second = named or (0, rank - 1)
            return {first: second, second: first}.get(dim, dim)
        case "permute":
            return _dims(node, "dims", rank)[dim]
        case "product":
            factor = slot + 2 - len(node.next_functions)  # they are the last two inputs
            if factor < 0:  # the term that is added
                return broadcast_dim
            is_batch_dim = dim < rank - 2
            return dim if is_batch_dim or dim == rank - 2 + factor else None
        case "grouped product" if slot == 0 and rank == input_rank == 2:
            return dim if dim == 0 else None
        case "batched" if dim == 0 and slot == 0:
            return dim
        case "attention" if dim == 0 and rank == input_rank:
            return dim
        case "feature norm" if slot == 0:
            return dim if dim < rank - len(saved_argument(node, "normalized_shape")) else None
        case "batch norm" if slot == 0:  # also instance norm, with the samples among the channels
            return dim if dim == 1 or not saved_argument(node, "training") else None
        case "pad":
            start = 2 * (rank - 1 - dim)  # the last dimension's margins come first
            margins = saved_argument(node, "pad")[start : start + 2]
            return None if any(margins) else dim
        case "marked" if dim == 0 and KEEPS_ROWS in node.metadata:
            return dim
    return None


def _dims(node: Any, name: str, rank: int) -> list[int]:
    saved = saved_argument(node, name)
    if saved is None:
        return []
    dims = saved if isinstance(saved, tuple) else (saved,)
    # PyTorch gives a negative dimension as an unsigned number.
    signed = [dim if dim < 2**63 else dim - 2**64 for dim in dims]
    return [dim % rank for dim in signed]
