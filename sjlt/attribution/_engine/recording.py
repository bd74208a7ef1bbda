"""Sketches during training, from the user's own backward pass if that can serve.

It serves if nothing but the recorded losses sends a gradient into their graph, and each of them has
a weight that can be divided out. If not, we run a pass of our own as theirs reaches the losses.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sjlt.attribution import _torch_private as private
from sjlt.attribution._capture.mode import BACKWARDS, Capture, with_edges
from sjlt.attribution._capture.tap import NeedsSlowPath
from sjlt.attribution._engine.errors import UNREACHED
from sjlt.attribution._engine.graph import upstream
from sjlt.attribution._engine.step import Loss, Step
from sjlt.attribution._methods.plan import Sums

MAX_WEIGHT = 2.0**30  # and its inverse is the least. Further out, a gradient might leave its range.


class Recording:
    def __init__(self, capture: Capture, model: nn.Module) -> None:
        self._capture, self._model, self._plan = capture, model, capture.tapper.plan
        self._step: Step | None = None  # until there is a result
        self.result: Tensor | Exception | None = None
        self._user_pass: contextlib.ExitStack | None = None  # while one that may serve is running

    def run(self, loss: Loss, batch: Any) -> Tensor:
        first = private.next_node_number()
        try:
            with self._watching():
                self._step = step = Step(self._capture, loss, batch)
            self._nodes, self._inputs = range(first, private.next_node_number()), step.inputs
            step.check_strays()
        except NeedsSlowPath as error:
            raise _refusal(str(error)) from None
        if not (step.graph.taps or step.graph.functions):
            raise RuntimeError(UNREACHED)
        with private.no_torch_function():
            losses: Tensor = Recorded.of(Root.apply(step.losses, self), [self])
        return losses

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Compiled code would hide the graph."""
        with torch.compiler.set_stance("force_eager"), self._capture.tapper.watching(self._model):
            yield

    @contextlib.contextmanager
    def during(self, roots: list[Any], is_ordinary: bool) -> Iterator[None]:
        """Around a backward pass of the user's."""
        with self._watching(), contextlib.ExitStack() as stack:
            if is_ordinary and (step := self._step):
                others = upstream([*(each.node for each in roots), *step.graph.bypasses], self)
                self._user_pass = stack if others.isdisjoint(step.graph.taps) else None
            self._capture.recorded[self._nodes] = self._inputs
            try:
                with self._capture.running():
                    yield
            finally:
                self._user_pass = None
                self._capture.recorded.pop(self._nodes, None)

    def start(self, weights: Tensor) -> None:
        """As a backward pass reaches the losses."""
        step = self._step
        if step is None:
            return
        has_range = torch.float16 not in step.graph.dtypes | {weights.dtype}
        stack = self._user_pass if has_range else None
        with self._watching(), self._keeping_errors():
            sizes = weights.abs().tolist() if stack else []
            if stack and sizes and all(1 / MAX_WEIGHT <= each <= MAX_WEIGHT for each in sizes):
                sums = Sums(self._plan, step.samples, True, weights=weights.clone())
                owners = step.measure(sums, weights, True)
                # One sample gets no tagged pass, which would show what the hidden steps do.
                if not (step.has_inner_passes or (step.hides_steps and step.samples == 1)):
                    stack.enter_context(step.listening(step.graph, step.receiver(sums, owners)))
                    stack.push(functools.partial(self._finish, step, sums, owners))
                    return
            sums = Sums(self._plan, step.samples, in_training=True)
            self._step, self.result = None, step.sketch(sums, is_cautious=True, keeps_graph=True)

    def _finish(self, step: Step, sums: Sums, owners: Any, failure: Any, *details: Any) -> None:
        if failure is None:
            with self._keeping_errors():
                self._step, self.result = None, step.result(sums, owners)

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        """For `collect`, as an error now would leave `.grad` half done."""
        try:
            yield
        except NeedsSlowPath as error:
            self._step, self.result = None, _refusal(str(error))
        except ValueError as error:  # its traceback would hold the graph
            self._step, self.result = None, ValueError(str(error))


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"cannot record, as {reason}: use sketch_dataset, which has a slow path")


class Root(torch.autograd.Function):
    """Sees the weight that a backward pass gives each loss."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, recording: Recording) -> Tensor:
        ctx.listener = recording
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        with torch.no_grad():
            ctx.listener.start(weights)
        return weights, None


class Recorded(Tensor):
    """Recorded losses, and what is computed from them. They show us a backward pass start."""

    plain: Tensor
    recordings: list[Recording]

    @staticmethod
    def of(value: Any, recordings: list[Recording]) -> Any:
        if type(value) is not Tensor or value.grad_fn is None:
            return value
        recorded = value.as_subclass(Recorded)
        recorded.plain, recorded.recordings = value, recordings
        return recorded

    @classmethod
    @private.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        pytree = private.pytree
        old: list[Any] = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Recorded)]
        args, kwargs = pytree.tree_map_only(Recorded, lambda x: x.plain, (args, kwargs or {}))
        recordings = list(dict.fromkeys(own for each in old for own in each.recordings))
        if func not in BACKWARDS:
            result = func(*args, **kwargs)
            wrap = functools.partial(cls.of, recordings=recordings)
            return result if type(result) is torch.Size else pytree.tree_map(wrap, result)
        func, roots, options = with_edges(func, args, kwargs)
        is_ordinary = not (options["inputs"] or options["create_graph"])
        with contextlib.ExitStack() as stack:
            for recording in recordings:
                stack.enter_context(recording.during(roots, is_ordinary))
            return func(roots, **options)
