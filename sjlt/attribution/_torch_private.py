"""The private names of PyTorch that attribution needs, each with its reason."""

import contextlib
from collections.abc import Callable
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
# The torch function mode that leaving any mode would remove.
innermost_mode = torch.overrides._get_current_function_mode


def version_of(tensor: Tensor) -> int:
    """Counts the changes in place, also those through a view."""
    return int(tensor._version)


def is_computed(node: Node) -> bool:
    """Whether the running backward pass needs this node. One for an input's gradient may not."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # it refuses to say for the leaves that torch.autograd.grad was asked for
        return True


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


def unwrapped_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Skips the wrapper that serves torch.func, which takes as long as the call itself."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def compiling_backward_early() -> contextlib.AbstractContextManager[Any]:
    """Compiled during a pass that keeps its graph, it would never reuse saved tensors' memory."""
    from torch._functorch import config

    is_offered = hasattr(config, "force_non_lazy_backward_lowering")  # from PyTorch 2.9 on
    changes = {"force_non_lazy_backward_lowering": True} if is_offered else {}
    patch: contextlib.AbstractContextManager[Any] = config.patch(changes)
    return patch


def allowing_donated_buffers() -> contextlib.AbstractContextManager[Any]:
    """Lets compiled code keep its graph, although it overwrites the tensors that it saved."""
    from torch._functorch import config

    patch: contextlib.AbstractContextManager[Any] = config.patch(donated_buffer=False)
    return patch


def is_recomputed(node: Any) -> bool:
    """Whether a checkpoint computes a custom function's saved tensors anew for each pass."""
    hooks = (getattr(saved, "unpack_hook", None) for saved in node._raw_saved_tensors)
    return any(getattr(hook, "__module__", "") == "torch.utils.checkpoint" for hook in hooks)


def allowing_side_effects(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In a checkpoint, the compiler counts entering and leaving a mode as a side effect."""
    allow = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return allow(function, *args, **kwargs)


def grad_through_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Reentrant checkpoints refuse torch.autograd.grad, as they cannot return inner gradients."""
    return mock.patch.object(torch.autograd, "_is_checkpoint_valid", lambda: True)
