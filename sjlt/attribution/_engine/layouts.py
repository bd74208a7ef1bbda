"""The operations that cannot move a row from one sample to another.

A tensor has the layout m if, flattened to (m, samples, rest), only its part [:, i] gets a gradient
from loss i. So (samples, tokens, width) has the layout 1, and (tokens, samples, width) has the
layout `tokens`. Leaving an operation out of this file is always safe.
"""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from sjlt.attribution._capture.indexing import KEEPS_ROWS
from sjlt.attribution._torch_private import saved_argument

UNKNOWN = 0

# The names of their nodes in the autograd graph. The flat ones keep the order of the elements.
_OPERATIONS = {
    "flat": "(Unsafe)?View|ReshapeAlias|Squeeze|Unsqueeze|Alias|Clone|ToCopy|NativeDropout|Neg|Abs"
    "|Exp|Expm1|Log|Log1P|Log2|Log10|Sqrt|Rsqrt|Reciprocal|Sin|Cos|Tanh?|Erf|Sigmoid|LogSigmoid"
    "|Relu|LeakyRelu|Elu|Gelu|Silu|Mish|Softplus|Hard(tanh|swish|sigmoid)|Threshold|NanToNum",
    "broadcast": "Add|Sub|Rsub|Mul|Div|Pow|Addcmul|Addcdiv|Lerp|Where|MaskedFill|Maximum|Minimum"
    "|Clamp(Min|Max)?|Logaddexp|Xlogy|Expand|Repeat|(Mse|SmoothL1|Huber)Loss"
    "|BinaryCrossEntropy(WithLogits)?",
    "along": "(Log|Safe)?Softmax|Cat|Gather|IndexSelect|Scatter(Add)?|Cumsum|Sort|Topk|Flip|Roll",
    "resize": "Slice|(Unsafe)?Split(WithSizes)?|Glu",
    "reduce": "Sum|Mean|Amax|Amin|Max|Min|Var|Std|VarMean|Logsumexp|LinalgVectorNorm|Select|Unbind",
    "stack": "Stack",
    "transpose": "T|Transpose",
    "permute": "Permute",
    "product": "Mm|Bmm|Addmm|Baddbmm",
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
    kinds = (key for key, own in _OPERATIONS.items() if re.fullmatch(rf"({own})Backward\d", name))
    return next(kinds, None)


def input_layout(
    node: Any, slot: int, layout: int, samples: int, result: Sequence[int], own: Sequence[int]
) -> int:
    """From the layout and shape of a node's result, for the input of the shape `own` in `slot`."""
    before = 1
    for dim, size in enumerate(result):
        if before and layout % before == 0 and (before * size) % (layout * samples) == 0:
            source = _input_dim(node, dim, slot, len(result), len(own))
            is_alike = source is not None and 0 <= source < len(own) and own[source] == size
            return math.prod(own[:source]) * (layout // before) if is_alike else UNKNOWN
        before *= size
    return UNKNOWN


def _input_dim(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    """The one that holds the samples, if `dim` of the result does. Their sizes must also agree."""
    match kind_of(type(node).__name__):
        case "broadcast":
            return dim - rank + own_rank
        case "along" if dims := _dims(node, "dim", rank) or _dims(node, "dims", rank):
            return dim if dim not in dims and rank == own_rank else None
        case "resize" | "reduce" if rank == own_rank:
            return dim
        case "reduce" if removed := _dims(node, "dim", own_rank):
            return [each for each in range(own_rank) if each not in removed][dim]
        case "stack" if dim != (new := _dims(node, "dim", rank)[0]):
            return dim - (dim > new)
        case "transpose":
            first, second = _dims(node, "dim0", rank) + _dims(node, "dim1", rank) or (0, rank - 1)
            return {first: second, second: first}.get(dim, dim)
        case "permute":
            return _dims(node, "dims", rank)[dim]
        case "product" if (factor := slot + 2 - len(node.next_functions)) >= 0:
            return dim if dim < rank - 2 or dim == rank - 2 + factor else None
        case "product":  # the term that is added
            return dim - rank + own_rank
        case "batched" if dim == slot == 0:
            return dim
        case "attention" if dim == 0 and rank == own_rank:
            return dim
        case "feature norm" if not slot:
            return dim if dim < rank - len(saved_argument(node, "normalized_shape")) else None
        case "batch norm" if not slot:  # also instance norm, with the samples among the channels
            return dim if dim == 1 or not saved_argument(node, "training") else None
        case "pad" if not any(saved_argument(node, "pad")[2 * (rank - 1 - dim) :][:2]):
            return dim
        case "marked" if dim == 0 and KEEPS_ROWS in node.metadata:
            return dim
    return None


def _dims(node: Any, name: str, rank: int) -> list[int]:
    """PyTorch gives a negative dimension as an unsigned number."""
    saved = saved_argument(node, name)
    dims = saved if isinstance(saved, tuple) else () if saved is None else (saved,)
    return [(dim if dim < 2**63 else dim - 2**64) % rank for dim in dims]
