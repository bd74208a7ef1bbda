"""The capture: it sees each operation of a forward pass, and puts a tap after those with a rule.

A use of a parameter that it cannot tap is left to autograd, so that its gradient arrives at the
parameter itself. Such a gradient is called stray, and is never missed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.jit import ScriptModule
from torch.overrides import TorchFunctionMode

from sjlt.attribution import _torch_private as private
from sjlt.attribution._capture import arguments, checks, indexing, moves, norm_gradients
from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._capture.calls import READERS
from sjlt.attribution._capture.purpose import Purpose
from sjlt.attribution._capture.tap import NeedsSlowPath, running_pass
from sjlt.attribution._capture.tapper import Tapper
from sjlt.attribution._capture.tracking import run_tracked
from sjlt.attribution._capture.trainable import Trainable

# Half of a model's calls only ask about a tensor.
QUERIES = {Tensor.size, Tensor.dim} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
# The properties of a tensor that give a view of it.
VIEW_PROPERTIES = "T", "H", "mT", "mH", "real", "imag"
VIEW_GETTERS = {getattr(Tensor, name).__get__ for name in VIEW_PROPERTIES}
ATTENTION = torch.nn.functional.multi_head_attention_forward
BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
# In uncompiled code, these calls need more than a tap.
WATCHED = {
    Tensor.register_hook,
    Tensor.retain_grad,
    ATTENTION,
    *BACKWARDS,
    *VIEW_GETTERS,
    *indexing.MARKED,
    *checks.DROPOUTS,
    *norm_gradients.NORMS,
}

# A mode gets this function as one call. A copy that does not look for modes shows us its steps.
_without_modes = ATTENTION.__globals__ | {"has_torch_function": lambda tensors: False}
_attention_steps = FunctionType(ATTENTION.__code__, _without_modes, None, ATTENTION.__defaults__)


class Capture(TorchFunctionMode):
    """It serves one call of the loss, and the backward passes over that call's graph."""

    def __init__(self, trainable: Trainable, purpose: Purpose, batch_tensors: list[Tensor]) -> None:
        super().__init__()
        self.trainable = trainable
        self.purpose = purpose
        self.tapper = Tapper(trainable, purpose)
        self._batch_ids = {id(tensor) for tensor in batch_tensors}
        # What it has seen of the user's hooks on tensors.
        self.has_hooks = False
        self.changed_gradients = 0
        self._retaining_gradients: list[Tensor] = []
        self._notes: indexing.Notes | None = indexing.Notes()
        # In training, where a failed second pass would be the user's. Elsewhere we can just try.
        self.allows_one_pass = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if private.is_active(self):
            yield
            return
        with contextlib.ExitStack() as stack:
            if self.purpose.is_uncompiled or not private.CAN_SKIP_FRAMES:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            model = self.trainable.model
            if self.purpose.uses_taps and not isinstance(model, ScriptModule):
                note_input = self.tapper.note_model_input
                stack.enter_context(model.register_forward_pre_hook(note_input, with_kwargs=True))
            stack.callback(self.tapper.drop_casts)
            stack.enter_context(self)
            yield

    def take_retaining_tensors(self) -> list[Tensor]:
        """Those on which the loss called `retain_grad`. Kept here, they would close a cycle."""
        tensors = self._retaining_gradients
        self._retaining_gradients = []
        return tensors

    def take_notes(self) -> indexing.Notes:
        notes = self._notes
        assert notes is not None
        self._notes = None
        return notes

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return self._run_traced(func, args, kwargs)
        if func in QUERIES:
            return func(*args, **kwargs)
        if self.purpose.in_training and private.saves_for_one_pass():
            self.allows_one_pass = True
        if func in WATCHED:
            return self._run_watched(func, args, kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        purpose = self.purpose
        if purpose.uses_taps and self.trainable.any_has_source(args, kwargs):
            self._follow_checkpoint()
            tensors = arguments.operands_of(func, args, kwargs)
            result = run_tracked(self.tapper, func, args, kwargs, tensors)
        elif kwargs.get("non_blocking"):
            result = moves.run_non_blocking(func, args, kwargs, self._batch_ids)
        else:
            result = func(*args, **kwargs)
        if purpose.observer is not None:
            tensors = arguments.operands_of(func, args, kwargs)
            purpose.observer.note_call(func, args, kwargs, tensors, result)
        return result

    def _run_traced(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        name = arguments.name_of(func)
        if name == "tag_activation_checkpoint":
            return func(self._capturing(args[0]), *args[1:], **kwargs)
        is_getter = name in VIEW_PROPERTIES and not hasattr(func, "overloads")
        if is_getter or not self.purpose.uses_taps:  # the first as in `_run_watched`
            return func(*args, **kwargs)
        if func in READERS:
            args = tuple([self._with_transpose_seen(arg) for arg in args])
        tensors = arguments.operands_of(func, args, kwargs)
        if all([self.trainable.source_of(tensor) is None for tensor in tensors]):
            return func(*args, **kwargs)
        return run_tracked(self.tapper, func, args, kwargs, tensors)

    def _with_transpose_seen(self, arg: Any) -> Any:
        """The compiler shows us no property. So this makes `weight.T` again, by a call."""
        if not (isinstance(arg, Tensor) and arg.requires_grad and arg.dim() == 2):
            return arg
        if arg.stride(0) != 1 or self.trainable.source_of(arg) is not None:
            return arg
        base = private.base_of(arg)
        if base is None or base.dim() != 2 or self.trainable.source_of(base) is None:
            return arg
        if base.shape[::-1] != arg.shape or base.stride()[::-1] != arg.stride():
            return arg
        return self._run_traced(torch.t, (base,), {})

    def _run_watched(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        if func in BACKWARDS:
            return self._run_backward(func, args, kwargs)
        if func in VIEW_GETTERS and private.compiler_is_running():
            # It is only looking at the value, and would count on any recipe that we left there.
            return func(*args, **kwargs)
        if func is ATTENTION:
            with self:
                return _attention_steps(*args, **kwargs)
        if func is Tensor.register_hook and not _is_of_fsdp(args[1]):
            return self._register_hook(*args)
        if func in checks.BATCH_NORMS:
            checks.check_batch_norm(func, args, kwargs)
        elif func in checks.DROPOUTS and not self.purpose.in_training:
            checks.check_dropout(func, args, kwargs)
        elif func is Tensor.retain_grad and running_pass.get() is None:
            self._retaining_gradients.append(args[0])
        result = self._run(func, args, kwargs)
        if func in indexing.MARKED:
            # What a checkpoint computes again is never walked.
            indexing.mark(func, args, kwargs, result, self._notes or indexing.Notes())
        elif func in norm_gradients.NORMS:
            norm_gradients.lay_out_like_input(func, args[0] if args else kwargs["input"], result)
        return result

    def _register_hook(self, tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        self.has_hooks = True
        if self.purpose.uses_taps and self.trainable.source_of(tensor) is not None:
            raise NeedsSlowPath("the loss puts a gradient hook on a weight")
        return tensor.register_hook(functools.partial(self._run_hook, hook))

    def _run_hook(self, hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
        version = private.version_of(gradient)
        result = hook(gradient)
        is_replaced = result is not None and result is not gradient
        if is_replaced or private.version_of(gradient) != version:
            self.changed_gradients += 1
        return result

    def _run_backward(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        """A backward pass that the loss starts, or that a custom Function starts inside ours."""
        if self.purpose.uses_taps and not self.purpose.in_training:
            asks_for_weights = self.trainable.any_has_source(args, kwargs)
            if asks_for_weights or kwargs.get("create_graph"):
                raise NeedsSlowPath("the loss holds a gradient")
        outer_pass = running_pass.get()
        if outer_pass is None or outer_pass.run_inner is None or func is torch.autograd.grad:
            return func(*args, **kwargs)
        gradients = kwargs["gradient" if func is Tensor.backward else "grad_tensors"]
        with self:
            outer_pass.run_inner(arguments.tensors_in(args[:1]), gradients)
        return None

    def _follow_checkpoint(self) -> None:
        """A checkpoint that has taps must get the same ones when it runs again, in any pass."""
        checkpoint = private.running_checkpoint()
        if checkpoint is None or hasattr(checkpoint, self.trainable.attribute):
            return
        setattr(checkpoint, self.trainable.attribute, True)
        checkpoint.recompute_fn = functools.partial(
            self._recompute, checkpoint.recompute_fn, self.tapper.batch_size
        )

    def _recompute(self, function: Callable[..., Any], batch_size: int, *args: Any) -> Any:
        self.tapper.batch_size = batch_size
        with self.running():
            return function(*args)

    def _capturing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The compiler hands us a checkpoint as one call, and would run its function without us."""

        def captured(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return lambda *args, **kwargs: private.allowing_side_effects(captured, *args, **kwargs)


# After a graph break, the compiler would compile it for one `func`, and reuse that for others.
private.compile_only_inline(Capture.__torch_function__)


def _is_of_fsdp(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.")
