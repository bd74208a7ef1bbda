"""The private names of PyTorch that this layer needs, apart from the hooks that it overrides."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Kind = TypeVar("Kind", bound=Tensor)

# As for nn.Parameter, it keeps a subclass as quick as a plain tensor, and out of all results.
no_torch_function: Any = torch._C._disabled_torch_function_impl

# Averages of weights call these.
foreach_copy = torch._foreach_copy_
foreach_add_quotients = torch._foreach_addcdiv_


def as_class(kind: type[Kind], tensor: Tensor) -> Kind:
    """The public `as_subclass` makes a view, which would keep replaced data alive."""
    return Tensor._make_subclass(kind, tensor)


class CountsAsPlain(torch._C._TensorMeta):
    """A metaclass whose classes compare equal to `Tensor`.

    PyTorch looks a tensor's class up in lists that nothing public extends. Without this, compiled
    code would refuse the subclass, and so would the queue that sends GPU memory to a process.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is Tensor

    def __hash__(cls) -> int:
        return hash(Tensor)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Reading a buffer as an attribute would add about a tenth to the time of a small call."""
    return module._buffers


def convert(module: torch.nn.Module, fn: Callable[[Tensor], Tensor]) -> None:
    """Passes `to()` and the like on to a child, which `_apply` can only do along with buffers."""
    module._apply(fn)
