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

from sjlt.attribution._capture.mode import BACKWARDS, Capture, with_edges
from sjlt.attribution._capture.tap import NeedsSlowPath
from sjlt.attribution._engine.errors import UNREACHED, RowsError
from sjlt.attribution._engine.graph import upstream
from sjlt.attribution._engine.step import Loss, NotFinite, NotPlain, Step
from sjlt.attribution._methods.plan import Sums
from sjlt.attribution._torch_private import (
    has_hooks,
    next_node_number,
    no_autocast,
    no_torch_function,
    pytree,
    register_first_hook,
    version_of,
)

MAX_WEIGHT = 2.0**30  # and its inverse is the least. Further out, a gradient might leave its range.


class Recording:
    def __init__(self, capture: Capture, model: nn.Module) -> None:
        self._capture, self._model, self._plan = capture, model, capture.tapper.plan
        self._step: Step | None = None  # until there is a result
        self.result: Tensor | Exception | None = None
        self.hooks = contextlib.ExitStack()
        self._user_pass: contextlib.ExitStack | None = None  # while one that may serve is running

    def run(self, loss: Loss, batch: Any) -> Tensor:
        first = next_node_number()
        try:
            with self._watching():
                self._step = step = Step(self._capture, loss, batch)
            self._nodes, self._inputs = range(first, next_node_number()), step.inputs
            if step.graph.parameters and step.samples > 1:
                step.strays.update(step.graph.parameters)
                step.check(None)
        except NeedsSlowPath as error:
            raise _refusal(str(error)) from None
        if not (step.graph.taps or step.graph.parameters or step.graph.functions):
            raise RuntimeError(UNREACHED)
        for name, parameter in zip(self._plan.names, self._plan.parameters, strict=True):
            if has_hooks(parameter):
                self._check_hooks(name, parameter)
        with no_torch_function():
            losses: Tensor = Recorded.of(Root.apply(step.losses, self), [self])
        return losses

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Compiled code would hide the graph."""
        with torch.compiler.set_stance("force_eager"), self._capture.tapper.watching(self._model):
            yield

    def _check_hooks(self, name: str, parameter: Tensor) -> None:
        """Hooks that only look, as for logging, are harmless."""
        before: list[tuple[Tensor, int]] = []

        def after(gradient: Tensor) -> None:
            first, version = before.pop()
            if gradient is not first or version_of(gradient) != version:
                self.result = _refusal(f"a hook changes the gradient of {name}")

        first = register_first_hook(parameter, lambda own: before.append((own, version_of(own))))
        self.hooks.enter_context(first)
        self.hooks.enter_context(parameter.register_hook(after))

    @contextlib.contextmanager
    def during(self, roots: list[Any], is_ordinary: bool) -> Iterator[None]:
        """Around a backward pass of the user's."""
        with self._watching(), contextlib.ExitStack() as stack:
            if is_ordinary and self._step and self._is_alone(self._step, roots):
                self._user_pass = stack
            self._capture.recorded[self._nodes] = self._inputs
            try:
                with self._capture.running():
                    yield
            finally:
                self._user_pass = None
                self._capture.recorded.pop(self._nodes, None)

    def _is_alone(self, step: Step, roots: list[Any]) -> bool:
        others = upstream([*(each.node for each in roots), *step.graph.bypasses], self)
        return others.isdisjoint(step.graph.taps)

    def start(self, weights: Tensor) -> None:
        """As a backward pass reaches the losses."""
        step = self._step
        if step is None:
            return
        has_range = torch.float16 not in step.graph.dtypes | {weights.dtype}
        stack = self._user_pass if has_range and not step.graph.parameters else None
        with self._watching(), self._keeping_refusals():
            if stack and step.samples and _can_divide(weights):
                sums = Sums(self._plan, step.samples, True, weights=weights.clone())
                owners = step.measure(sums, weights, True)
                # One sample needs no tagged pass, which would have shown a pass within the pass.
                if not (step.has_inner_passes or (step.graph.functions and step.samples == 1)):
                    stack.enter_context(step.listening(step.graph, step.receiver(sums, owners)))
                    stack.push(functools.partial(self._finish, step, sums, owners))
                    return
            sums = Sums(self._plan, step.samples, True)
            if step.samples:
                step.sketch(sums, True, keeps_graph=True)
            self._keep(sums)

    def _finish(self, step: Step, sums: Sums, owners: Any, failure: Any, *details: Any) -> None:
        if failure is None:
            with self._keeping_refusals():
                step.check(owners)
                self._keep(sums)

    def _keep(self, sums: Sums) -> None:
        with no_torch_function(), no_autocast(), torch.no_grad():
            self._end(sums.stacked())

    def _end(self, result: Tensor | Exception) -> None:
        self._step, self.result = None, result if self.result is None else self.result

    @contextlib.contextmanager
    def _keeping_refusals(self) -> Iterator[None]:
        """For `collect`, as an error now would leave `.grad` half done."""
        step = self._step
        assert step
        try:
            yield
        except NotFinite:
            self._end(Sums(self._plan, step.samples, is_linear=True).stacked() * torch.nan)
        except (NeedsSlowPath, NotPlain) as error:
            self._end(_refusal(str(error) or "the loss hides compiled code"))
        except RowsError as error:
            self._end(ValueError(str(error)))  # without the traceback, which holds the graph


def _can_divide(weights: Tensor) -> bool:
    return all(1 / MAX_WEIGHT <= abs(each) <= MAX_WEIGHT for each in weights.tolist())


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
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        old: list[Any] = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Recorded)]
        args, kwargs = pytree.tree_map_only(Recorded, lambda x: x.plain, (args, kwargs or {}))
        recordings = list(dict.fromkeys(own for each in old for own in each.recordings))
        if func not in BACKWARDS:
            result = func(*args, **kwargs)
            if type(result) is tuple:
                return tuple(cls.of(each, recordings) for each in result)
            return cls.of(result, recordings)
        func, roots, options = with_edges(func, args, kwargs)
        is_ordinary = not (options["inputs"] or options["create_graph"])
        with contextlib.ExitStack() as stack:
            for recording in recordings:
                stack.enter_context(recording.during(roots, is_ordinary))
            return func(roots, **options)
