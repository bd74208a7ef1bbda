"""The private names of PyTorch that this layer needs."""

from typing import TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

Kind = TypeVar("Kind", bound=Tensor)

# What the public `forward_ad.unpack_dual` shows to a subclass.
unpack_dual = torch._unpack_dual
# Calls a function without its subclasses' `__torch_function__`.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# Nothing public walks through nested arguments.
map_instances = _pytree.tree_map_only


def as_class(kind: type[Kind], tensor: Tensor) -> Kind:
    """The public `as_subclass` refuses a sparse tensor."""
    return Tensor._make_subclass(kind, tensor)


def coo_indices(x: Tensor) -> Tensor:
    """The public `indices()` refuses a tensor that is not coalesced."""
    return x._indices()


def stored_values(x: Tensor) -> Tensor:
    """The public `values()` refuses uncoalesced COO. For COO, the result has no gradient."""
    return x._values() if x.layout == torch.sparse_coo else x.values()


def unchecked_coo(
    indices: Tensor, values: Tensor, size: tuple[int, ...], coalesced: bool
) -> Tensor:
    """The public constructor warns about invariant checks, even if told to leave them out."""
    tensor: Tensor = torch.ops.aten._sparse_coo_tensor_unsafe.default(
        indices, values, size, dtype=values.dtype, device=values.device, is_coalesced=coalesced
    )
    return tensor
