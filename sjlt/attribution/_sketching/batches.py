"""Sketches the batches of a data set, each on the quickest path that is right for it."""

import contextlib
import functools
import warnings
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.purpose import PLAIN, Purpose
from sjlt.attribution._capture.tap import NeedsSlowPath
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._engine.errors import GraphIsSpent, NotPlain, NotRepeatable, StrayGradients
from sjlt.attribution._engine.forward import Forward, Loss
from sjlt.attribution._engine.rounding import tolerance
from sjlt.attribution._engine.step import Step
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._randomness import preserved_randomness
from sjlt.attribution._ranks.torch_private import ddp_without_collectives
from sjlt.attribution._sketching import compiled
from sjlt.attribution._sketching.audit import Audit, Disagreement, Reference, on_same_graph
from sjlt.attribution._sketching.bounds import checking_indices
from sjlt.attribution._sketching.history import Histories, History
from sjlt.attribution._sketching.replay import Replay
from sjlt.attribution._sketching.sketching import Sketching
from sjlt.attribution._sketching.slow import sketch_of_sum, sketch_slowly
from sjlt.attribution._torch_private import is_compiler_error

INDEPENDENT = "The sketches are right all the same"
DEPENDENT = (
    "Each sketch is the gradient of its loss. But the batch does not split into samples with those "
    "losses, and if they interact, a sketch depends on its batch"
)
UNCHECKED = (
    "Earlier batches with this loss went unchecked, so discard their sketches. To make them "
    'safely, pass audit="always" to GradientSketcher'
)
AUDIT_MEMORY = (
    "This batch is audited against plain autograd, which takes a little more memory than an "
    "uncompiled training step. Use a smaller batch"
)


class UncheckedSketchesError(RuntimeError):
    """An audit has failed, so the sketches that none has checked may be wrong."""


class BatchSketcher:
    def __init__(
        self,
        plan: Plan,
        trainable: Trainable,
        loss: Loss,
        loss_key: Hashable,
        histories: Histories,
        plain_graphs: compiled.PlainGraphs,
    ) -> None:
        self._plan = plan
        self._trainable = trainable
        self._loss = loss
        self._loss_key = loss_key
        self._histories = histories
        self._plain_graphs = plain_graphs
        # Each of these is given up for good once a batch shows that the model needs it.
        self._is_uncompiled = False  # which also measures the owners wherever steps are hidden
        self._runs_loss_for_each_pass = False
        self._warned_of: set[str] = set()
        self.dtypes: set[torch.dtype] = {each.dtype for each in plan.parameters}  # so far

    def sketch(self, batch: Any) -> Tensor:
        """(layers, samples, k)"""
        history = self._histories.of(self._loss_key, batch)
        replay = Replay(self._trainable, self._loss, batch, history)
        slow_reason = history.disagreement
        messages: list[str] = []
        # Each new attempt starts outside the `except`, whose traceback holds the last one's graph.
        with ddp_without_collectives():
            while True:
                try:
                    if slow_reason is None:
                        sketches = self._sketch_quickly(replay, history)
                    else:
                        sketches = self._sketch_slowly(replay, slow_reason, messages)
                    break
                except GraphIsSpent:
                    self._runs_loss_for_each_pass = True
                except NeedsSlowPath as error:
                    if slow_reason is not None:  # no path is left
                        raise RuntimeError(f"cannot sketch this batch, as {error}") from None
                    if isinstance(error, NotPlain) and not self._is_uncompiled:
                        self._is_uncompiled = True
                    else:
                        slow_reason = str(error)
                except Disagreement as error:
                    slow_reason = self._after_disagreement(error, history, messages)
                except torch.OutOfMemoryError as error:
                    if slow_reason is None and history.is_audit_due():
                        raise torch.OutOfMemoryError(f"{error}\n{AUDIT_MEMORY}") from error
                    raise
                except Exception as error:
                    if self._is_uncompiled or not is_compiler_error(error):
                        raise
                    self._is_uncompiled = True
                    cause = str(error).strip().partition("\n")[0]
                    messages.append(f"running uncompiled, as the compiler failed: {cause}")
        for message in messages:
            warnings.warn(message, stacklevel=4)
        return sketches

    def sketch_first(self, batch: Any, samples: int) -> tuple[Tensor, float]:
        """Of the first sample's gradient, by plain autograd, and the error of rounding."""
        replay = Replay(self._trainable, self._loss, batch, History("never"))
        with ddp_without_collectives():
            with checking_indices(self._plan.devices):  # as the batch may be a part of one
                step = replay.step(PLAIN, self._runs_loss_for_each_pass)
            if step.forward.samples != samples:
                raise ValueError(f"{samples} samples gave {step.forward.samples} losses")
            is_first = torch.arange(samples, device="cpu") == 0
            _, sketch = sketch_of_sum(self._plan, step, is_first, keeps_graph=False)
        return sketch, tolerance(step.forward.dtypes)

    def _after_disagreement(
        self, error: Disagreement, history: History, messages: list[str]
    ) -> str | None:
        """The reason for the slow path, unless uncompiled code gets its own chance first."""
        if error.is_compiled and not history.has_unchecked_batches:
            self._is_uncompiled = True
            messages.append(f"running uncompiled, as in compiled code {error}")
            return None
        history.disagreement = str(error)
        if history.has_unchecked_batches:
            raise UncheckedSketchesError(f"{error}. {UNCHECKED}") from None
        return history.disagreement

    def _sketch_quickly(self, replay: Replay, history: History) -> Tensor:
        is_audited = history.is_audit_due()
        # Only uncompiled code can be audited without running the loss again.
        is_uncompiled = self._is_uncompiled or (is_audited and not history.is_repeatable)
        purpose = Purpose(keeps_weights=is_audited, is_uncompiled=is_uncompiled)
        forward = replay.forward(purpose)
        self.dtypes |= forward.graph.dtypes
        if forward.samples == 0:
            return Sketching(self._plan, 0, is_checked=False).finish()[0]
        if not forward.graph.is_compiled:
            return self._sketch_uncompiled(forward, replay, history)
        if is_audited and forward.graph.taps:
            # The gradients of weights that uncompiled parts have kept would look stray.
            del forward
            forward = replay.forward(Purpose(is_uncompiled=self._is_uncompiled))
        return self._sketch_compiled(forward, replay, history)

    def _sketch_uncompiled(self, forward: Forward, replay: Replay, history: History) -> Tensor:
        purpose = forward.capture.purpose
        is_audited = purpose.keeps_weights
        run_again = (lambda: replay.forward(purpose)) if self._runs_loss_for_each_pass else None
        step = Step(forward, always_measures_owners=self._is_uncompiled, run_again=run_again)
        sketching = Sketching(self._plan, forward.samples, is_checked=is_audited)
        ones = torch.ones_like(forward.losses)
        try:
            step.feed(sketching.consumer, ones, keeps_graph=is_audited)
        except StrayGradients:
            if forward.samples > 1:
                raise
            # The ordinary gradient is that of the only sample.
            if is_audited:
                return sketch_of_sum(self._plan, step, ones, keeps_graph=False)[0]
            return sketch_slowly(self._plan, replay, self._runs_loss_for_each_pass).sketches
        result, of_gradients = sketching.finish()
        if is_audited and self._audit_uncompiled(step, of_gradients, replay, history):
            history.count_checked()
        else:
            history.count_unchecked()
        return result

    def _audit_uncompiled(
        self, step: Step, sketches: Tensor, replay: Replay, history: History
    ) -> bool:
        with contextlib.suppress(GraphIsSpent, NotRepeatable):
            return self._audit(step, sketches, on_same_graph(step), history)
        forward = step.forward
        run_again = functools.partial(replay.forward, forward.capture.purpose)
        step = Step(forward, self._is_uncompiled, run_again, spares_graph=True)
        try:
            return self._audit(step, sketches, on_same_graph(step), history)
        except NotRepeatable:
            history.give_up_audits()
            return False

    def _sketch_compiled(self, forward: Forward, replay: Replay, history: History) -> Tensor:
        first_sizes = [shape[0] for shape in forward.batch_shapes]
        key = forward.graph.signature(), forward.samples, *first_sizes
        if key not in self._plain_graphs:
            with preserved_randomness(self._plan.devices):
                self._plain_graphs[key] = compiled.check_samples_first(replay, forward.samples)
        forward.dtypes |= self._plain_graphs[key]
        self.dtypes |= forward.dtypes
        code = forward.graph.compiled_code()
        is_audited = history.is_repeatable and history.is_audit_due(code)
        step = Step(forward, run_again=lambda: replay.forward(Purpose()))
        sketching = Sketching(self._plan, forward.samples, is_checked=is_audited)
        step.feed(sketching.consumer, torch.ones_like(forward.losses), keeps_graph=False)
        result, of_gradients = sketching.finish()
        is_checked = False
        if is_audited:
            references = compiled.references(replay, forward)
            try:
                is_checked = self._audit(step, of_gradients, references, history)
            except NotRepeatable:
                history.is_repeatable = False
            if not history.is_repeatable:
                return self._sketch_quickly(replay, history)
        if is_checked:
            history.count_checked(code)
        else:
            history.count_unchecked()
        return result

    def _audit(
        self,
        step: Step,
        sketches: Tensor,
        references: tuple[Reference, Reference],
        history: History,
    ) -> bool:
        ones = torch.ones_like(step.forward.losses)
        return Audit(self._plan, step, ones, sketches, history.batches).run(*references)

    def _sketch_slowly(self, replay: Replay, reason: str, messages: list[str]) -> Tensor:
        sketches, is_independent = sketch_slowly(self._plan, replay, self._runs_loss_for_each_pass)
        consequence = INDEPENDENT if is_independent else DEPENDENT
        if self._warned_of.isdisjoint({consequence, DEPENDENT}):
            self._warned_of.add(consequence)
            messages.append(f"taking the slow path, one loss at a time, as {reason}. {consequence}")
        return sketches
