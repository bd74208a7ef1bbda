"""The operations that cannot move a row from one sample to another.

A tensor has the layout m if, flattened to (m, samples, rest), only its part [:, i] gets a gradient
from loss i. So (samples, tokens, width) has the layout 1, and (tokens, samples, width) has the
layout `tokens`. Each function here takes a result's dimension that holds the samples, and gives
the dimension of an input that then holds them, or None. Leaving an operation out is always safe.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from sjlt.attribution._capture.indexing import KEEPS_ROWS
from sjlt.attribution._torch_private import saved_argument

UNKNOWN = 0

Shape = Sequence[int]
# Takes the node, that dimension, the input's place, and the ranks of the result and the input.
Follow = Callable[[Any, int, int, int, int], int | None]


def input_layout(
    follow: Follow, node: Any, slot: int, layout: int, samples: int, result: Shape, own: Shape
) -> int:
    before = 1
    for dim, size in enumerate(result):
        if layout % before == 0 and (before * size) % (layout * samples) == 0:
            source = follow(node, dim, slot, len(result), len(own))
            is_alike = source is not None and 0 <= source < len(own) and own[source] == size
            return math.prod(own[:source]) * (layout // before) if is_alike else UNKNOWN
        before *= size
        if not before:
            break
    return UNKNOWN


def _dims(node: Any, name: str, rank: int) -> list[int]:
    """PyTorch gives a negative dimension as an unsigned number."""
    saved = saved_argument(node, name)
    dims = saved if isinstance(saved, tuple) else () if saved is None else (saved,)
    return [(dim if dim < 2**63 else dim - 2**64) % rank for dim in dims]


def flat(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    """Stands for operations that keep the order of the elements, and so the layout."""
    return dim


def broadcast(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    return dim - rank + own_rank


def _along(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    dims = _dims(node, "dim", rank) or _dims(node, "dims", rank)
    return dim if dims and dim not in dims and rank == own_rank else None


def _same_dim(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    """For operations that change the size of any dimension along which they move or mix."""
    return dim


def _reduce(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    if rank == own_rank:
        return dim
    removed = _dims(node, "dim", own_rank)
    return [each for each in range(own_rank) if each not in removed][dim] if removed else None


def _stack(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    (new,) = _dims(node, "dim", rank)
    return None if dim == new else dim - (dim > new)


def _transpose(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    first, second = _dims(node, "dim0", rank) + _dims(node, "dim1", rank) or (0, rank - 1)
    return {first: second, second: first}.get(dim, dim)


def _permute(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    return _dims(node, "dims", rank)[dim]


def _product(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    """Of the last two inputs. One before them is added."""
    factor = slot + 2 - len(node.next_functions)
    if factor < 0:
        return dim - rank + own_rank
    return dim if dim < rank - 2 or dim == rank - 2 + factor else None


def _batched(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    return 0 if dim == slot == 0 else None


def _attention(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    return 0 if dim == 0 and rank == own_rank else None


def _feature_norm(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    is_row = dim < rank - len(saved_argument(node, "normalized_shape"))
    return dim if slot == 0 and is_row else None


def _batch_norm(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    """Instance normalisation runs as this, with the samples among the channels."""
    return dim if dim == 1 == slot + 1 or not (slot or saved_argument(node, "training")) else None


def _pad(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    return None if any(saved_argument(node, "pad")[2 * (rank - 1 - dim) :][:2]) else dim


def _index(node: Any, dim: int, slot: int, rank: int, own_rank: int) -> int | None:
    return 0 if dim == 0 and KEEPS_ROWS in node.metadata else None


# By the name of the operation's node in the autograd graph.
_OPERATIONS: dict[Follow, str] = {
    flat: "(Unsafe)?View|ReshapeAlias|Squeeze|Unsqueeze|Alias|Clone|ToCopy|NativeDropout|Neg|Abs"
    "|Exp|Expm1|Log|Log1P|Log2|Log10|Sqrt|Rsqrt|Reciprocal|Sin|Cos|Tanh?|Erf|Sigmoid|LogSigmoid"
    "|Relu|LeakyRelu|Elu|Gelu|Silu|Mish|Softplus|Hard(tanh|swish|sigmoid)|Threshold|NanToNum",
    broadcast: "Add|Sub|Rsub|Mul|Div|Pow|Addcmul|Addcdiv|Lerp|Where|MaskedFill|Maximum|Minimum"
    "|Clamp(Min|Max)?|Logaddexp|Xlogy|Expand|Repeat|(Mse|SmoothL1|Huber)Loss"
    "|BinaryCrossEntropy(WithLogits)?",
    _along: "(Log|Safe)?Softmax|Cat|Gather|IndexSelect|Scatter(Add)?|Cumsum|Sort|Topk|Flip|Roll",
    _same_dim: "Slice|(Unsafe)?Split(WithSizes)?|Glu",
    _reduce: "Sum|Mean|Amax|Amin|Max|Min|Var|Std|VarMean|Logsumexp|LinalgVectorNorm|Select|Unbind",
    _stack: "Stack",
    _transpose: "T|Transpose",
    _permute: "Permute",
    _product: "Mm|Bmm|Addmm|Baddbmm",
    _batched: r"Convolution|(Adaptive)?(Avg|Max)Pool\dD(WithIndices)?|Upsample\w+\dD(Aa)?"
    r"|(Reflection|Replication)Pad\dD|NativeGroupNorm|NllLoss(2D)?|Im2Col|Mv|ViewAs(Real|Complex)",
    _attention: r"ScaledDotProduct(Flash|Efficient|Cudnn)Attention(ForCpu)?",
    _feature_norm: "NativeLayerNorm|FusedRmsNorm",
    _batch_norm: "(Native|Cudnn)BatchNorm",
    _pad: "ConstantPadNd",
    _index: "Index",
}


@functools.cache
def follower(name: str) -> Follow | None:
    matching = (
        follow
        for follow, names in _OPERATIONS.items()
        if re.fullmatch(rf"(?:{names})Backward\d", name)
    )
    return next(matching, None)
