"""Has plain autograd add up 16-bit gradients in float32, as the fast path does.

Some of PyTorch's kernels round after each row. Once their sum is 256 times a term, a bfloat16 one
stops growing.
"""

from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._torch_private import TorchDispatchMode, pytree

aten = torch.ops.aten
SUMS_OVER_ROWS = {
    aten.native_layer_norm_backward,
    aten.native_group_norm_backward,
    aten.native_batch_norm_backward,
    aten.convolution_backward,
    aten.embedding_dense_backward,
    aten.index_put,
}


class WideSums(TorchDispatchMode):
    supports_higher_order_operators = True  # which it passes on as they are

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "overloadpacket", None) not in SUMS_OVER_ROWS or not _is_narrow(args[0]):
            return func(*args, **kwargs)
        dtype = args[0].dtype
        result = func(*pytree.tree_map_only(Tensor, widened, args), **kwargs)
        return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(dtype), result)


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float16, torch.bfloat16)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_narrow(tensor) else tensor
