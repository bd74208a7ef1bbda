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
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from sjlt.attribution import _torch_private as private
from sjlt.attribution._capture import checks, indexing, sources
from sjlt.attribution._capture.broadcasts import run_broadcast
from sjlt.attribution._capture.calls import NAMED_READERS, READERS, Call
from sjlt.attribution._capture.sources import Recipe, Tracked
from sjlt.attribution._capture.tap import NeedsSlowPath
from sjlt.attribution._capture.tapper import Tapper

# Half of a model's calls only ask about a tensor.
QUERIES = {Tensor.size, Tensor.dim} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
ATTENTION = torch.nn.functional.multi_head_attention_forward
BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
WATCHED = {Tensor.register_hook, Tensor.retain_grad, ATTENTION} | indexing.MARKED
WATCHED |= BACKWARDS | checks.DROPOUTS | checks.BATCH_NORMS

# A mode gets this function as one call. A copy that does not look for modes shows us its steps.
_without_modes = ATTENTION.__globals__ | {"has_torch_function": lambda tensors: False}
_attention_steps = FunctionType(ATTENTION.__code__, _without_modes, None, ATTENTION.__defaults__)


def with_edges(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """One of BACKWARDS, its roots and its options, with edges in place of tensors.

    Such a call does not come to a mode, and so leaves it on. A checkpoint runs the model again
    during the pass, and must find the capture as it did the first time.
    """

    def edges(values: Any) -> list[Any]:
        values = values.values() if isinstance(values, dict) else values
        values = [values] if isinstance(values, Tensor) else values
        return [get_gradient_edge(each) if isinstance(each, Tensor) else each for each in values]

    options = kwargs | {"inputs": args[1]} if args[1:] else dict(kwargs)
    if func is Tensor.backward:
        func, options["grad_tensors"] = torch.autograd.backward, options.pop("gradient")
    options["inputs"] = edges(options["inputs"] if options["inputs"] is not None else ()) or None
    return func, edges(args[0]), options


class Capture(TorchFunctionMode):
    def __init__(self, tapper: Tapper) -> None:
        super().__init__()
        self.tapper = tapper
        self.is_on = False
        # Of the user's hooks and `retain_grad` in the latest forward pass.
        self.has_hooks = self.has_changed_gradient = False
        self.retained: list[Tensor] = []
        # During a user's backward pass: the numbers of each recording's nodes, and its batch size.
        self.recorded: dict[range, int] = {}
        # Runs the backward passes that a custom Function starts inside ours.
        self.inner_backward: Callable[[Any, Any], None] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        was_on, self.is_on = self.is_on, True
        try:
            with contextlib.nullcontext() if was_on else self:
                yield
        finally:
            self.is_on = was_on

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            if sources.name_of(func) == "tag_activation_checkpoint":
                return func(self._capturing(args[0]), *args[1:], **kwargs)
        elif func in QUERIES or (self.recorded and not self._is_in_recorded()):
            return func(*args, **kwargs)
        elif func in WATCHED:
            return self._run_watched(func, args, kwargs)
        return self._run(func, args, kwargs)

    def _is_in_recorded(self) -> bool:
        """The pass may also recompute checkpoints that had no taps."""
        number = private.running_node_number()
        for numbers, batch in self.recorded.items():
            if number in numbers:
                self.tapper.batch = batch
                return True
        return self.tapper.is_own_pass

    def _run_watched(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in BACKWARDS:
            return self._run_backward(func, args, kwargs)
        if func is ATTENTION:
            with self:
                return _attention_steps(*args, **kwargs)
        if func in checks.BATCH_NORMS:
            checks.check_batch_norm(func, args, kwargs)
        elif func in checks.DROPOUTS and not self.tapper.keeps_gradients:
            checks.check_dropout(func, args, kwargs)
        elif func is Tensor.retain_grad:
            self.retained.append(args[0])
        elif func is Tensor.register_hook and not _is_of_fsdp(args[1]):
            self.has_hooks = True
            if self.tapper.source_of(args[0]):
                raise NeedsSlowPath("the loss puts a gradient hook on a weight")
            return func(args[0], functools.partial(self._run_hook, args[1]))
        result = self._run(func, args, kwargs)
        if func in indexing.MARKED:
            indexing.mark(func, args, kwargs, result)
        return result

    def _run_hook(self, hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
        version, result = private.version_of(gradient), hook(gradient)
        is_replaced = result is not None and result is not gradient
        self.has_changed_gradient |= is_replaced or private.version_of(gradient) != version
        return result

    def _run_backward(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_detached = not self.tapper.keeps_gradients
        if is_detached and self.tapper.may_track(sources.tensors_in(args, kwargs)):
            raise NeedsSlowPath("the loss holds a gradient")
        func, roots, options = with_edges(func, args, kwargs)
        with self:
            if self.inner_backward and func is torch.autograd.backward:
                return self.inner_backward(roots, options)
            return func(roots, **options)

    def _run(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tapper, tensors = self.tapper, sources.tensors_in(args, kwargs)
        tensors = tensors[:1] if func is Tensor.type_as or func is Tensor.to else tensors
        if not tapper.may_track(tensors):
            return func(*args, **kwargs)
        tracked: list[Tracked] = []
        is_shared = True  # no argument that needs a gradient differs between samples
        for tensor in tensors:
            if tensor.requires_grad:
                source = tapper.source_of(tensor)
                if source is not None and source.describes(tensor):
                    tracked.append((tensor, source))
                else:
                    is_shared = False
        is_recorded = (
            len(tracked) > 0 and torch.is_grad_enabled() and not private.in_func_transform()
        )
        if is_recorded:
            reader = READERS.get(func) or NAMED_READERS.get(sources.name_of(func))
            call = reader(*args, **kwargs) if reader else None
            output = None if call is None else tapper.run(func, args, kwargs, call, tracked)
            if call is not None and output is not None:
                if is_shared and self._may_be_shared(call, tracked):
                    self._record(output, Recipe(func, args, kwargs, tracked, call=call))
                return output
            output = run_broadcast(tapper, func, args, kwargs, tensors, tracked)
            if output is not None:
                self._spoil([each for each in tensors[:1] if each is output])
                return output

        result = func(*args, **kwargs)
        name = sources.name_of(func)
        if sources.changes_in_place(name, args, kwargs, result):
            self._spoil(tensors[:1] + sources.tensors_in((kwargs.get("out"),), {}))
        elif is_recorded and is_shared and not any([word in name for word in sources.ONCE]):
            if isinstance(result, Tensor):
                self._record(result, Recipe(func, args, kwargs, tracked))
            elif type(result) in (list, tuple):
                for number, each in enumerate(result):
                    self._record(each, Recipe(func, args, kwargs, tracked, number))
        return result

    def _record(self, output: Any, recipe: Recipe) -> None:
        if not isinstance(output, Tensor) or not output.requires_grad:
            return
        if (same := sources.find(recipe.inputs, output)) is not None:
            if is_compiling():  # which takes it for another object
                setattr(output, self.tapper.attribute, same[1])
        elif recipe.depth > sources.MAX_DEPTH:
            recipe.spoil()  # a change to the output may change its inputs, and would go unseen
        else:
            recipe.version = None if is_compiling() else private.version_of(output)
            setattr(output, self.tapper.attribute, recipe)

    def _spoil(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if source := self.tapper.source_of(tensor):
                source.spoil()

    def _may_be_shared(self, call: Call, tracked: list[Tracked]) -> bool:
        shape, batch = tuple(call.x.shape), self.tapper.batch
        # With as many tokens as samples, positions look like the samples' own ids.
        is_square = call.rule[0] == "Embedding" and shape[1:2] in ((), (batch,))
        operands = [each for each, _ in tracked if each is not call.x]
        can_repeat = all([self.tapper.target_of(tracked, each) is not None for each in operands])
        return batch > 1 and (is_square or shape[:1] != (batch,)) and can_repeat

    def _capturing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The compiler hands us a checkpoint as one call, and would run its function without us."""

        def captured(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return lambda *args, **kwargs: private.allowing_side_effects(captured, *args, **kwargs)


def _is_of_fsdp(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.")
