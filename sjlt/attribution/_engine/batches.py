"""Sketches the batches of a data set, each on the quickest path that is right for it."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.mode import Capture
from sjlt.attribution._capture.tap import NeedsSlowPath
from sjlt.attribution._engine.slow import sketch_slowly
from sjlt.attribution._engine.step import Loss, NotPlain, Step
from sjlt.attribution._methods.plan import Sums
from sjlt.attribution._model import random_rewinder


class BatchSketcher:
    def __init__(self, capture: Capture, loss: Loss, plain_graphs: set[Hashable]) -> None:
        """`plain_graphs` has the compiled graphs that are known to have the samples first."""
        self._capture, self._tapper, self._plan = capture, capture.tapper, capture.tapper.plan
        self._loss, self._plain_graphs = loss, plain_graphs
        self._is_cautious = False  # run uncompiled, and measure what checkpoints hide
        self._warned: set[bool] = set()
        self.dtypes: set[torch.dtype] = {each.dtype for each in self._plan.parameters}  # so far

    def sketch(self, batch: Any) -> Tensor:
        rewind = random_rewinder(self._plan.devices)
        try:
            with self._eagerly() if self._is_cautious else contextlib.nullcontext():
                return self._sketch_quickly(batch, rewind)
        except NeedsSlowPath as error:
            reason, may_retry = str(error), isinstance(error, NotPlain) and not self._is_cautious
        rewind()
        self._is_cautious |= may_retry
        return self.sketch(batch) if may_retry else self._sketch_slowly(batch, reason)

    def _sketch_quickly(self, batch: Any, rewind: Callable[[], None]) -> Tensor:
        step = Step(self._capture, self._loss, batch)
        self.dtypes |= step.graph.dtypes
        if step.graph.is_compiled and step.samples:
            key = step.graph.signature(), step.samples, *(each[0] for each in step.shapes)
            if key not in self._plain_graphs:
                rewind()
                self._check_uncompiled(batch, step.samples)
                self._plain_graphs.add(key)
        return step.sketch(Sums(self._plan, step.samples), self._is_cautious, keeps_graph=False)

    def _check_uncompiled(self, batch: Any, samples: int) -> None:
        """A forward pass that saves nothing shows what compiled code hides."""
        dropping = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda none: none)
        with self._eagerly(acts_compiled=True), dropping:
            step = Step(self._capture, self._loss, batch)
        graph = step.graph
        hides_more = graph.functions or graph.is_compiled or self._capture.has_hooks
        if hides_more or step.samples != samples or not graph.has_samples_first:
            raise NotPlain

    def _sketch_slowly(self, batch: Any, reason: str) -> Tensor:
        with self._eagerly(uses_taps=False):
            sketches, is_independent = sketch_slowly(self._capture, self._loss, batch)
        if is_independent not in self._warned and False not in self._warned:
            self._warned.add(is_independent)
            message = f"taking the slow path, one loss at a time, as {reason}. " + (
                "The sketches are right all the same"
                if is_independent
                else "Each sketch is the gradient of its loss. But the batch does not split into "
                "samples with those losses, and if they interact, a sketch depends on its batch"
            )
            warnings.warn(message, stacklevel=5)
        return sketches

    @contextlib.contextmanager
    def _eagerly(self, uses_taps: bool = True, acts_compiled: bool = False) -> Iterator[None]:
        self._tapper.uses_taps, self._tapper.acts_compiled = uses_taps, acts_compiled
        try:
            with torch.compiler.set_stance("force_eager"):
                yield
        finally:
            self._tapper.uses_taps, self._tapper.acts_compiled = True, False
