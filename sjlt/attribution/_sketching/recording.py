"""Sketches during training, from the user's own backward pass if that can serve.

It serves if the graph is plain, nothing but the recorded losses sends a gradient into it, and each
loss has a weight that can be divided out. If not, we run passes of our own as theirs reaches the
losses.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt.attribution import _torch_private as private
from sjlt.attribution._capture.purpose import TRAINING
from sjlt.attribution._capture.tap import NeedsSlowPath, Report
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._engine.errors import UNREACHED, GraphIsSpent, NotFinite, NotRepeatable
from sjlt.attribution._engine.forward import Forward, Loss
from sjlt.attribution._engine.graph import upstream
from sjlt.attribution._engine.step import Step
from sjlt.attribution._engine.streams import HomeStreams
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._randomness import preserved_randomness
from sjlt.attribution._ranks.torch_private import ddp_without_collectives
from sjlt.attribution._sketching.audit import Audit, Disagreement, on_same_graph
from sjlt.attribution._sketching.history import History
from sjlt.attribution._sketching.replay import Replay
from sjlt.attribution._sketching.sketching import Sketching

MAX_WEIGHT = 2.0**30  # and its inverse is the least. Further out, a gradient might leave its range.
LOSS_SCALE_BACKOFF = 2.0**6


class _Offer(NamedTuple):
    """A pass of the user's that is running, and that reaches the taps only through the losses."""

    reports: dict[Any, Report]
    streams: HomeStreams


class Recording:
    """One call of `record`, from the forward pass to the sketches."""

    def __init__(self, plan: Plan, trainable: Trainable, history: History) -> None:
        self._plan = plan
        self._trainable = trainable
        self._history = history
        self._step: Step | None = None  # until there is a result
        self._offer: _Offer | None = None
        self._served: Sketching | None = None  # by the user's pass that is running
        self.result: Tensor | Exception | None = None

    @property
    def is_pending(self) -> bool:
        return self._step is not None

    def run(self, loss: Loss, batch: Any) -> Tensor:
        replay = Replay(self._trainable, loss, batch, self._history)
        try:
            forward = replay.forward(TRAINING)
            run_again = None
            if forward.capture.allows_one_pass:
                run_again = _in_backward_pass(replay, self._plan.devices)
            step = Step(
                forward, always_measures_owners=True, run_again=run_again, spares_graph=True
            )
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
        # Errors are kept for `collect`, as one now would leave `.grad` half done. They are made
        # anew, as a traceback would hold the graph.
        try:
            self._sketch(step, weights)
        except (NeedsSlowPath, Disagreement, GraphIsSpent, NotRepeatable) as error:
            self._conclude(_refusal(str(error)))
        except ValueError as error:
            self._conclude(ValueError(str(error)))

    def _sketch(self, step: Step, weights: Tensor) -> None:
        if not _can_serve(step, weights):
            self._conclude(self._sketch_with_loss_scale(step, weights))
            return
        offer = self._offer
        if offer is None or self._history.is_audit_due():
            try:
                # With these weights, an audit checks the numbers that the user's pass would give.
                self._conclude(self._sketch_in_own_passes(step, weights, loss_scale=1.0))
                return
            except NotRepeatable:
                if offer is None:
                    raise
                self._history.give_up_audits()
        self._served = self._sketching(step, weights.clone(), is_checked=False)
        offer.reports.update(step.reports_to(self._served.consumer, offer.streams))
        self._history.count_unchecked()

    def _sketch_with_loss_scale(self, step: Step, users_weights: Tensor) -> Tensor:
        """float16 needs the scale of the user's GradScaler, unless that makes it overflow."""
        forward = step.forward
        scale = _loss_scale(users_weights) if torch.float16 in forward.dtypes else 1.0
        while True:
            try:
                weights = torch.full_like(forward.losses, scale)
                return self._sketch_in_own_passes(step, weights, scale)
            except NotFinite:
                if scale == 1:  # the owners are not known
                    zeros = self._sketching(step, weights, is_checked=False).finish()[0]
                    return torch.full_like(zeros, math.nan)
            scale = max(1.0, scale / LOSS_SCALE_BACKOFF)

    def _sketch_in_own_passes(self, step: Step, weights: Tensor, loss_scale: float) -> Tensor:
        is_audited = self._history.is_audit_due() and step.forward.samples > 0
        sketching = self._sketching(step, weights, is_checked=is_audited)
        with preserved_randomness(self._plan.devices):  # a backward pass may draw too
            step.feed(sketching.consumer, weights, keeps_graph=True)
        result, of_gradients = sketching.finish()
        if loss_scale > 1 and not result.isfinite().all():
            raise NotFinite("the scaled gradients overflow")
        if is_audited:
            audit = Audit(self._plan, step, weights, of_gradients, self._history.batches)
            if audit.run(*on_same_graph(step, loss_scale)):
                self._history.count_checked()
                return result
        self._history.count_unchecked()
        return result

    def _sketching(self, step: Step, weights: Tensor, is_checked: bool) -> Sketching:
        samples = step.forward.samples
        return Sketching(self._plan, samples, is_checked, in_training=True, weights=weights)

    def _conclude(self, result: Tensor | Exception | None) -> None:
        if self._step is not None:
            for tap in self._step.forward.graph.taps:
                if tap.site is not None and tap.site.is_computed:  # it holds a copy of a weight
                    tap.site = None
        self._step = None
        self.result = result


def _can_serve(step: Step, weights: Tensor) -> bool:
    forward = step.forward
    if step.measures_owners or forward.hides_steps or torch.float16 in forward.dtypes:
        return False
    sizes = weights.abs().tolist()
    return len(sizes) > 0 and all(1 / MAX_WEIGHT <= size <= MAX_WEIGHT for size in sizes)


def _loss_scale(weights: Tensor) -> float:
    """The power of two at or under the largest weight, and at least 1."""
    largest = max(weights.abs().tolist(), default=1.0)
    if not 1 < largest < math.inf:
        return 1.0
    return 2.0 ** math.floor(math.log2(largest))


def _in_backward_pass(replay: Replay, devices: list[torch.device]) -> Callable[[], Forward]:
    """The function calls the loss again in a backward pass, with the autocast that is on now."""
    device_types = {device.type for device in devices}
    autocasts = [
        (each, torch.get_autocast_dtype(each), torch.is_autocast_enabled(each))
        for each in device_types
    ]

    def run_again() -> Forward:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(ddp_without_collectives())
            for device_type, dtype, is_enabled in autocasts:
                stack.enter_context(torch.autocast(device_type, dtype, is_enabled))
            return replay.forward(TRAINING)

    return run_again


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
