"""The private names of PyTorch that attribution needs, each with its reason."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils import _pytree

# The base of every batch normalisation layer, the synchronised and lazy ones included.
BatchNorm = nn.modules.batchnorm._BatchNorm
# The layers that format 1 treats as convolutions.
Convolution = nn.modules.conv._ConvNd
# Our own work must go past the capture and past autocast. The public ways are far slower.
no_torch_function = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast
# Under torch.func, tensors are wrappers that a tap cannot follow.
in_func_transform = torch._C._are_functorch_transforms_active
# Autograd numbers its nodes as it makes them.
next_node_number = torch._C._autograd._get_sequence_nr
# torch.compiler.disable would load the compiler as sjlt is imported.
never_compiled = torch._compile._disable_dynamo
# The public pytree needs another package.
pytree = _pytree

# The names of the nodes that PyTorch's own custom Functions leave in a graph.
COMPILED = "CompiledFunctionBackward", "ApplyTemplateBackward"
REENTRANT = "CheckpointFunctionBackward"
# Those of DDP and FSDP2 return their inputs.
PASS_THROUGH = "_DDPSinkBackward", "RegisterPostBackwardFunctionBackward"


def version_of(tensor: Tensor | None) -> int:
    """Counts the changes in place, also those through a view."""
    return 0 if tensor is None or tensor.is_inference() else int(tensor._version)


def running_node_number() -> int:
    node: Any = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def gradient_metadata(node: Any) -> Any:
    """The shape and dtype of each result of a node's operation."""
    return node._input_metadata


def saved_argument(node: Node, name: str) -> Any:
    """An argument of a node's operation, such as its `dim`, or None."""
    return getattr(node, f"_saved_{name}", None)


def unwrapped_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Skips the wrapper that serves torch.func, which takes as long as the call itself."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def allowing_side_effects(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In a checkpoint, the compiler counts entering and leaving a mode as a side effect."""
    allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return allow(function, *args, **kwargs)


def grad_through_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Reentrant checkpoints refuse torch.autograd.grad, and have no switch for that."""
    return mock.patch.object(torch.autograd, "_is_checkpoint_valid", lambda: True)


def without_all_reduce(node: Any) -> contextlib.AbstractContextManager[Any]:
    """With a static graph, DDP reduces at the end of the first pass, which must be the user's."""
    if not hasattr(node, "ddp_weakref"):
        return contextlib.nullcontext()
    name = "_static_graph_delay_allreduce_enqueued"
    return mock.patch.object(node.ddp_weakref(), name, True, create=True)
