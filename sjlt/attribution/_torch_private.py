"""The private names of PyTorch that attribution needs, each with its reason."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch, _pytree, checkpoint

from sjlt.attribution._model import replaced

# The base of every batch normalisation layer, the synchronised and lazy ones included.
BatchNorm = nn.modules.batchnorm._BatchNorm
# The layers that format 1 treats as convolutions.
Convolution = nn.modules.conv._ConvNd
# Our own work must go past the capture and past autocast. The public ways are far slower.
no_torch_function = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast
# A selective checkpoint counts the operations that it sees, and must not see ours.
no_torch_dispatch = torch._C._DisableTorchDispatch
# Tells a backward pass from one that a custom Function starts inside it.
running_pass_id = torch._C._current_graph_task_id
# torch.compiler.disable would load the compiler as sjlt is imported.
never_compiled = torch._compile._disable_dynamo
# The public pytree needs another package.
pytree = _pytree
# Only this kind of mode sees the operations of a backward pass.
TorchDispatchMode = _python_dispatch.TorchDispatchMode

# The names of the nodes that PyTorch's own custom Functions leave in a graph.
COMPILED_GRAPH = "CompiledFunctionBackward"
COMPILED = COMPILED_GRAPH, "ApplyTemplateBackward"
REENTRANT = "CheckpointFunctionBackward"
# Those of DDP and FSDP2 return their inputs.
PASS_THROUGH = "_DDPSinkBackward", "RegisterPostBackwardFunctionBackward"

# Before PyTorch 2.8, nothing shows which hooks on saved tensors are in force.
SHOWS_HOOKS = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
# Without this, as in PyTorch 2.6, the compiler can make wrong code of the capture.
CAN_SKIP_FRAMES = hasattr(torch._C._dynamo.eval_frame, "_FrameExecStrategy")


def in_transform() -> bool:
    """Under torch.func or forward-mode AD, tensors carry more than a tap can follow."""
    if torch._C._are_functorch_transforms_active():
        return True
    return torch.autograd.forward_ad._current_level >= 0


def current_stream_handle(device_index: int) -> int:
    """Each site asks this, and making a torch.cuda.Stream takes several microseconds."""
    handle: int = torch._C._cuda_getCurrentRawStream(device_index)
    return handle


def is_active(mode: TorchFunctionMode) -> bool:
    """PyTorch takes a mode off its stack while the mode handles a call."""
    return mode in torch.overrides._get_current_function_mode_stack()


def version_of(tensor: Tensor | None) -> int:
    """Counts the changes in place, also those through a view."""
    if tensor is None or tensor.is_inference():
        return 0
    return int(tensor._version)


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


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


def compile_only_inline(function: Callable[..., Any]) -> None:
    """Keeps the compiler from taking the function, or any that it calls, as a frame of its own.

    The compiler still traces it as part of a caller.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if CAN_SKIP_FRAMES:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def compiler_is_running() -> bool:
    """Unlike `is_compiling`, it also holds in code that the compiler runs and does not trace."""
    return torch._guards.CompileContext.try_get() is not None


def is_compiler_error(error: Exception) -> bool:
    return type(error).__module__.startswith(("torch._dynamo.", "torch._inductor."))


def running_checkpoint() -> Any:
    """The record of the non-reentrant checkpoint whose forward pass is running, or None.

    Its attribute `recompute_fn` runs that forward pass again.
    """
    if not SHOWS_HOOKS:
        return _checkpoint_on_call_stack()
    pack = _pack_hook()
    if getattr(pack, "__module__", None) != checkpoint.__name__:
        return None
    if "frame" not in pack.__code__.co_freevars:  # it is being recomputed
        return None
    return pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents


def _checkpoint_on_call_stack() -> Any:
    caller = inspect.currentframe()
    while caller is not None:
        if caller.f_globals is vars(checkpoint) and "gen" in caller.f_locals:
            return caller.f_locals["gen"].gi_frame.f_locals["new_frame"]
        caller = caller.f_back
    return None


def saves_for_one_pass() -> bool:
    """Whether what is saved now may be gone after one backward pass.

    Selective checkpoints drop it, and so may hooks from another library, such as for offloading.
    """
    if _has_foreign_hooks():
        return True
    if not torch._C._len_torch_dispatch_stack():
        return False
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == checkpoint.__name__ for mode in modes)


def _has_foreign_hooks() -> bool:
    if SHOWS_HOOKS:
        pack = _pack_hook()
        return pack is not None and not str(getattr(pack, "__module__", "")).startswith("torch.")
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("which fails if there are any"):
            return False
    except RuntimeError:
        return _checkpoint_on_call_stack() is None


def _pack_hook() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def grad_through_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """Reentrant checkpoints refuse torch.autograd.grad, and have no switch for that."""
    return replaced(torch.autograd, "_is_checkpoint_valid", lambda: True)


def without_all_reduce(node: Any) -> contextlib.AbstractContextManager[Any]:
    """With a static graph, DDP reduces at the end of the first pass, which must be the user's."""
    if not hasattr(node, "ddp_weakref"):
        return contextlib.nullcontext()
    return replaced(node.ddp_weakref(), "_static_graph_delay_allreduce_enqueued", True)
