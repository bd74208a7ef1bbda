"""Sketches the batches of a data set, each on the quickest path that is right for it."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.purpose import Purpose
from sjlt.attribution._capture.tap import NeedsSlowPath
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._engine.errors import NotPlain, StrayGradients
from sjlt.attribution._engine.forward import Forward, Loss
from sjlt.attribution._engine.step import Step
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._randomness import random_rewinder
from sjlt.attribution._sketching.sketching import Sketching
from sjlt.attribution._sketching.slow import sketch_slowly

INDEPENDENT = "The sketches are right all the same"
DEPENDENT = (
    "Each sketch is the gradient of its loss. But the batch does not split into samples with those "
    "losses, and if they interact, a sketch depends on its batch"
)


class BatchSketcher:
    def __init__(
        self, plan: Plan, trainable: Trainable, loss: Loss, plain_graphs: set[Hashable]
    ) -> None:
        """`plain_graphs` has the compiled graphs that are known to have the samples first."""
        self._plan = plan
        self._trainable = trainable
        self._loss = loss
        self._plain_graphs = plain_graphs
        self._always_measures_owners = False  # and runs uncompiled
        self._warnings: set[str] = set()
        self.dtypes: set[torch.dtype] = {each.dtype for each in plan.parameters}  # so far

    def sketch(self, batch: Any) -> Tensor:
        rewind = random_rewinder(self._plan.devices)
        while True:
            try:
                return self._sketch_quickly(batch, rewind)
            except NeedsSlowPath as error:
                reason = str(error)
                may_retry = isinstance(error, NotPlain) and not self._always_measures_owners
            rewind()
            if not may_retry:
                return self._sketch_slowly(batch, reason)
            self._always_measures_owners = True

    def _sketch_quickly(self, batch: Any, rewind: Callable[[], None]) -> Tensor:
        purpose = Purpose(is_uncompiled=self._always_measures_owners)
        forward = Forward(self._trainable, purpose, self._loss, batch)
        self.dtypes |= forward.graph.dtypes
        if forward.graph.is_compiled and forward.samples:
            first_sizes = [shape[0] for shape in forward.batch_shapes]
            key = forward.graph.signature(), forward.samples, *first_sizes
            if key not in self._plain_graphs:
                rewind()
                self._check_uncompiled(batch, forward.samples)
                self._plain_graphs.add(key)
        sketching = Sketching(self._plan, forward.samples, is_checked=False)
        step = Step(forward, self._always_measures_owners)
        try:
            step.feed(sketching.consumer, torch.ones_like(forward.losses), keeps_graph=False)
        except StrayGradients:
            if forward.samples > 1:
                raise
            rewind()
            return sketch_slowly(self._plan, self._trainable, self._loss, batch).sketches
        return sketching.finish()[0]

    def _check_uncompiled(self, batch: Any, samples: int) -> None:
        """A forward pass that saves nothing shows what compiled code hides."""
        purpose = Purpose(is_uncompiled=True, mimics_compiler=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda none: none):
            forward = Forward(self._trainable, purpose, self._loss, batch)
        graph = forward.graph
        hides_more = forward.hides_steps or graph.is_compiled
        if hides_more or forward.samples != samples or not graph.has_samples_first:
            raise NotPlain("compiled code may move rows")

    def _sketch_slowly(self, batch: Any, reason: str) -> Tensor:
        sketches, is_independent = sketch_slowly(self._plan, self._trainable, self._loss, batch)
        consequence = INDEPENDENT if is_independent else DEPENDENT
        if self._warnings.isdisjoint({consequence, DEPENDENT}):
            self._warnings.add(consequence)
            message = f"taking the slow path, one loss at a time, as {reason}. {consequence}"
            warnings.warn(message, stacklevel=5)
        return sketches
