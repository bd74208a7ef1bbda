"""The private names of PyTorch that attribution needs, each with its reason."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

# The base of every batch normalisation layer, the synchronised and lazy ones included.
BatchNorm = nn.modules.batchnorm._BatchNorm
# The layers that format 1 treats as convolutions.
Convolution = nn.modules.conv._ConvNd
# Our own work must go past the capture and past autocast. The public ways are far slower.
no_torch_function = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast
# Under torch.func, tensors are wrappers that a tap cannot follow.
in_func_transform = torch._C._are_functorch_transforms_active
# Tells backward passes apart, and is -1 outside them.
backward_pass_id = torch._C._current_graph_task_id


def is_computed(node: Node) -> bool:
    """Whether the running backward pass needs this node. One for an input's gradient may not."""
    return bool(torch._C._will_engine_execute_node(node))


def after_backward_pass(callback: Callable[[], None]) -> None:
    """Runs only if the pass ends without an exception."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def register_first_hook(tensor: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Ahead of the user's hooks, which may replace the gradient."""
    handle: RemovableHandle = tensor.register_hook(hook)
    hooks: Any = tensor._backward_hooks
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)
    return handle


def gradient_metadata(node: Any) -> list[Any]:
    """The shape and dtype of each result of a node's operation."""
    return list(node._input_metadata)


def saved_argument(node: Node, name: str) -> Any:
    """An argument of a node's operation, such as its `dim`, or None."""
    return getattr(node, f"_saved_{name}", None)


def running_ddp() -> nn.Module | None:
    """The DistributedDataParallel whose forward pass is running. No module knows its wrapper."""
    wrapper: nn.Module | None = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return wrapper


@contextlib.contextmanager
def repeatable_backward() -> Iterator[None]:
    """Keeps compiled code from reusing its saved tensors' memory, which allows only one pass."""
    from torch._functorch import config

    with config.patch(donated_buffer=False):
        yield


def allowing_side_effects(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In a checkpoint, the compiler counts entering and leaving a mode as a side effect."""
    allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return allow(function, *args, **kwargs)


def grad_through_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Reentrant checkpoints refuse torch.autograd.grad, as they cannot return inner gradients."""
    return mock.patch.object(torch.autograd, "_is_checkpoint_valid", lambda: True)
