"""Sketches during training, from the user's own backward pass if that can serve.

It serves if the graph is plain, nothing but the recorded losses sends a gradient into it, and each
loss has a weight that can be divided out. If not, we run passes of our own as theirs reaches the
losses.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt.attribution import _torch_private as private
from sjlt.attribution._capture.purpose import TRAINING
from sjlt.attribution._capture.tap import NeedsSlowPath, Report
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._engine.errors import UNREACHED, NotFinite
from sjlt.attribution._engine.forward import Forward, Loss
from sjlt.attribution._engine.graph import upstream
from sjlt.attribution._engine.step import Step
from sjlt.attribution._engine.streams import HomeStreams
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._sketching.sketching import Sketching

MAX_WEIGHT = 2.0**30  # and its inverse is the least. Further out, a gradient might leave its range.


class _Offer(NamedTuple):
    """A pass of the user's that is running, and that reaches the taps only through the losses."""

    reports: dict[Any, Report]
    streams: HomeStreams


class Recording:
    """One call of `record`, from the forward pass to the sketches."""

    def __init__(self, plan: Plan, trainable: Trainable) -> None:
        self._plan = plan
        self._trainable = trainable
        self._step: Step | None = None  # until there is a result
        self._offer: _Offer | None = None
        self._served: Sketching | None = None  # by the user's pass that is running
        self.result: Tensor | Exception | None = None

    @property
    def is_pending(self) -> bool:
        return self._step is not None

    def run(self, loss: Loss, batch: Any) -> Tensor:
        try:
            forward = Forward(self._trainable, TRAINING, loss, batch)
            step = Step(forward, always_measures_owners=True)
            step.check_strays()
        except NeedsSlowPath as error:
            raise _refusal(str(error)) from None
        if not (forward.graph.taps or forward.graph.functions):
            raise RuntimeError(UNREACHED)
        self._step = step
        with private.no_torch_function():
            losses: Tensor = Root.apply(forward.losses, self, self._trainable)
        self._root = weakref.ref(losses.grad_fn)
        return losses

    def release(self) -> None:
        """The user's graph holds this object, and may live on, as in `total += losses.mean()`."""
        self._conclude(None)

    @contextlib.contextmanager
    def offered(self, roots: list[Any], reports: dict[Any, Report]) -> Iterator[None]:
        """Around an ordinary backward pass of the user's, which starts at these nodes."""
        if self._step is not None:
            graph = self._step.forward.graph
            other_paths = upstream([*roots, *graph.bypasses], end=self._root())
            if other_paths.isdisjoint(graph.taps):
                self._offer = _Offer(reports, HomeStreams(self._plan.devices))
        try:
            yield
            if self._served is not None:
                self._conclude(self._served.finish()[0])
        finally:
            self._offer = None
            self._served = None

    @private.never_compiled
    def start(self, weights: Tensor) -> None:
        """As a backward pass reaches the losses."""
        step = self._step
        if step is None:
            return
        if self._offer is not None and _can_serve(step, weights):
            samples = step.forward.samples
            self._served = Sketching(
                self._plan, samples, is_checked=False, in_training=True, weights=weights.clone()
            )
            self._offer.reports.update(step.reports_to(self._served.consumer, self._offer.streams))
            return
        # Errors are kept for `collect`, as one now would leave `.grad` half done.
        try:
            self._conclude(self._sketch_in_own_passes(step))
        except NeedsSlowPath as error:
            self._conclude(_refusal(str(error)))
        except ValueError as error:  # its traceback would hold the graph
            self._conclude(ValueError(str(error)))

    def _sketch_in_own_passes(self, step: Step) -> Tensor:
        forward = step.forward
        sketching = Sketching(self._plan, forward.samples, is_checked=False, in_training=True)
        try:
            step.feed(sketching.consumer, torch.ones_like(forward.losses), keeps_graph=True)
        except NotFinite:
            return sketching.finish()[0] * torch.nan
        return sketching.finish()[0]

    def _conclude(self, result: Tensor | Exception | None) -> None:
        self._step = None
        self.result = result


def _can_serve(step: Step, weights: Tensor) -> bool:
    forward = step.forward
    if step.measures_owners or forward.hides_steps or torch.float16 in forward.dtypes:
        return False
    sizes = weights.abs().tolist()
    return len(sizes) > 0 and all(1 / MAX_WEIGHT <= size <= MAX_WEIGHT for size in sizes)


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"cannot record, as {reason}: use sketch_dataset, which has a slow path")


class Root(torch.autograd.Function):
    """Sees the weight that a backward pass gives each loss."""

    @staticmethod
    def forward(ctx: Any, losses: Tensor, recording: Recording, trainable: Trainable) -> Tensor:
        ctx.recording = recording
        ctx.trainable = trainable
        return losses.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None, None]:
        with torch.no_grad():
            ctx.recording.start(weights)
        return weights, None, None
