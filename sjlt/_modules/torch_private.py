"""The private names of PyTorch that this layer needs, apart from the hooks that it overrides."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree

from sjlt._backend.torch_private import is_tracing

Kind = TypeVar("Kind", bound=Tensor)

# Calls a function without its subclasses' `__torch_function__`, in a way that compilers can trace.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
# Whether two tensors share memory. Comparing addresses fails for tensors that have none.
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
# Whether a torch.func transform made the tensor. No public function says.
is_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
# Nothing public walks through nested arguments.
map_instances = _pytree.tree_map_only
# How many dispatch modes are on, of which make_fx is one.
count_modes = torch._C._len_torch_dispatch_stack


def as_class(kind: type[Kind], tensor: Tensor) -> Kind:
    """The public `as_subclass` makes a view, which would keep replaced data alive."""
    return Tensor._make_subclass(kind, tensor)


def is_traced_input(tensor: Tensor) -> bool:
    """Whether a tracer knows this very tensor, and would take an alias of it for a constant."""
    if is_dynamo_compiling():
        # The compiler takes the public is_exporting() to be true. PyTorch 2.6 has neither.
        return getattr(torch.compiler, "_is_exporting_flag", True)
    if count_modes():
        from torch.fx.experimental import proxy_tensor

        mode = proxy_tensor.get_proxy_mode()
        if mode is not None and proxy_tensor.has_proxy_slot(tensor, mode.tracer):
            return True
    return is_tracing()


def let_compiler_trace(kind: type[Tensor]) -> None:
    """From PyTorch 2.8 on, the compiler traces every subclass unasked."""
    if torch.__version__ < "2.8.dev0":
        from torch import _dynamo

        _dynamo.config.traceable_tensor_subclasses.add(kind)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Reading a buffer as an attribute would add about a tenth to the time of a small call."""
    return module._buffers


def convert(module: torch.nn.Module, fn: Callable[[Tensor], Tensor]) -> None:
    """Passes `to()` and the like on to a child, which `_apply` can only do along with buffers."""
    module._apply(fn)
