"""The capture: it sees each operation of a forward pass, and puts a tap after those with a rule.

A use of a parameter that it cannot tap is left to autograd, so that its gradient arrives at the
parameter itself. Such a gradient is called stray, and is never missed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from sjlt.attribution._capture import sources
from sjlt.attribution._capture.broadcasts import run_broadcast
from sjlt.attribution._capture.calls import READERS, Call
from sjlt.attribution._capture.sources import Parameter, Recipe, Tracked
from sjlt.attribution._capture.tapper import Tapper
from sjlt.attribution._torch_private import allowing_side_effects, in_func_transform, version_of

# Half of a model's calls only ask about a tensor.
QUERIES = {Tensor.size, Tensor.dim} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
TRANSPOSES = {getattr(Tensor, name).__get__ for name in ("T", "mT")} | {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis")
}


class Capture(TorchFunctionMode):
    def __init__(self, tapper: Tapper) -> None:
        super().__init__()
        self.tapper = tapper

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        compiling = is_compiling()
        if not compiling and func in QUERIES:
            return func(*args, **kwargs)
        if compiling and sources.name_of(func) == "tag_activation_checkpoint":
            return func(self._capturing(args[0]), *args[1:], **kwargs)
        tensors = sources.tensors_in(args, kwargs)
        if self.tapper.may_track(tensors):
            return self.handle(func, args, kwargs, tensors)
        if func is torch.autograd.backward:
            # A checkpoint runs the model again, and must find us as it did the first time. Given
            # edges, the function does not come back here.
            edges = [get_gradient_edge(each) for each in args[0]]
            with self:
                return func(edges, **kwargs)
        result = func(*args, **kwargs)
        if not compiling and func in TRANSPOSES:
            self.tapper.note_transpose(tensors[0], result)
        return result

    def handle(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        """Runs a call in which some of the tensors may have a source."""
        tapper = self.tapper
        tracked: list[Tracked] = []
        is_shared = True  # no argument that needs a gradient differs between samples
        for tensor in tensors:
            if tensor.requires_grad:
                source = tapper.source_of(tensor)
                if source is not None and source.describes(tensor):
                    tracked.append((tensor, source))
                else:
                    is_shared = False
        is_recorded = len(tracked) > 0 and torch.is_grad_enabled() and not in_func_transform()
        if is_recorded:
            reader = READERS.get(func)
            call = reader(*args, **kwargs) if reader else None
            output = None if call is None else tapper.run(func, args, kwargs, call, tracked)
            if call is not None and output is not None:
                if is_shared and self._may_be_shared(call):
                    self._record(output, Recipe(func, args, kwargs, tracked, call=call))
                return output
            output = run_broadcast(tapper, func, args, kwargs, tensors, tracked, is_shared)
            if output is not None:
                self._spoil([each for each in tensors[:1] if each is output])
                return output

        result = func(*args, **kwargs)
        name = sources.name_of(func)
        if sources.changes_in_place(name, args, kwargs, result):
            self._spoil(tensors[:1] + sources.tensors_in((kwargs.get("out"),), {}))
        elif is_recorded and is_shared and not any([word in name for word in sources.RANDOM]):
            if isinstance(result, Tensor):
                self._record(result, Recipe(func, args, kwargs, tracked))
            elif type(result) in (list, tuple):
                for number, each in enumerate(result):
                    self._record(each, Recipe(func, args, kwargs, tracked, number))
        is_parameter = any([isinstance(source, Parameter) for _, source in tracked])
        if not is_compiling() and func in TRANSPOSES and not is_parameter:
            tapper.note_transpose(tensors[0], result)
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
            recipe.version = None if is_compiling() else version_of(output)
            setattr(output, self.tapper.attribute, recipe)

    def _spoil(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if isinstance(source := self.tapper.source_of(tensor), Recipe):
                source.spoil()

    def _may_be_shared(self, call: Call) -> bool:
        shape, batch = tuple(call.x.shape), self.tapper.batch
        # With as many tokens as samples, positions look like the samples' own ids.
        is_square = call.rule[0] == "Embedding" and shape[1:2] in ((), (batch,))
        return batch > 1 and (is_square or shape[:1] != (batch,))

    def _capturing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The compiler hands us a checkpoint as one call, and would run its function without us."""

        def captured(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return lambda *args, **kwargs: allowing_side_effects(captured, *args, **kwargs)
