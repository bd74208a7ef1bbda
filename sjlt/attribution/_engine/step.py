"""One call of the loss, and the backward passes over its graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from sjlt.attribution import _torch_private as private
from sjlt.attribution._capture.mode import Capture
from sjlt.attribution._capture.rows import Rows
from sjlt.attribution._capture.sites import Site
from sjlt.attribution._capture.tap import NeedsSlowPath
from sjlt.attribution._engine import errors
from sjlt.attribution._engine.functions import repeatable
from sjlt.attribution._engine.graph import Graph
from sjlt.attribution._engine.owners import Owners
from sjlt.attribution._methods.gradients import Dense
from sjlt.attribution._methods.plan import Sums
from sjlt.attribution._model import preserved_gradients, tensors_of

Loss = Callable[[Any], Tensor]
Receiver = Callable[[int, Site, Tensor, list[Tensor]], None]  # takes the site's layout first
SELECTIONS = {"IndexBackward0", "MaskedSelectBackward0", "IndexSelectBackward0"}


class NotPlain(NeedsSlowPath):
    """A part of the graph that was hidden from the walk may move rows."""


class Step:
    def __init__(self, capture: Capture, loss: Loss, batch: Any) -> None:
        self.capture, self.tapper = capture, capture.tapper
        plan = self.tapper.plan
        hooked = [index for index, each in enumerate(plan.parameters) if private.has_hooks(each)]
        if hooked and self.tapper.uses_taps:
            raise NeedsSlowPath(f"there is a gradient hook on {errors.listed(plan.names, hooked)}")
        self.tapper.batch, capture.has_hooks, capture.retained = 0, False, []
        try:
            with capture.running():
                self.losses = errors.checked_losses(loss(batch))
        finally:
            self.tapper.casts.clear()
            self._retained, capture.retained = capture.retained, []
        self.samples, self.inputs = len(self.losses), self.tapper.batch
        self.shapes = [each.shape for each in tensors_of(batch)]
        # Then the losses may be those of tokens, or of some of the samples.
        self._is_unusual = all(each[0] != self.samples for each in self.shapes) and any(self.shapes)
        if self._is_unusual and not self.samples:
            raise ValueError(errors.SELECTED.format(0, self.shapes[0][0]))
        self._root = get_gradient_edge(self.losses)
        self.graph = Graph([self._root], self.samples or 1, self.tapper)
        self.hides_steps = bool(capture.has_hooks or self.graph.functions)
        self._selects = self._is_unusual and not SELECTIONS.isdisjoint(self.graph.names)
        # The parameters whose gradient goes past the taps, and cannot be told apart by sample.
        self._takes_strays = self.samples == 1 and not self.tapper.keeps_gradients
        is_known = self.tapper.uses_taps and not (self._takes_strays or self.graph.is_compiled)
        self.strays = set(self.graph.parameters if is_known else ())
        self.has_inner_passes = self._is_reached = False

    def sketch(self, sums: Sums, is_cautious: bool, keeps_graph: bool) -> Tensor:
        """Unless it `is_cautious`, it hopes that what the graph hides is plain: see NotPlain."""
        if not self.samples:
            return sums.stacked()
        ones, whole = torch.ones_like(self.losses), [sums] if self._takes_strays else None
        owners = self.measure(sums, ones, is_cautious)
        trusts, self.capture.has_changed_gradient = owners is None and self.samples > 1, False
        self._backward(ones, self.receiver(sums, owners), whole, keeps_graph, trusts)
        has_hidden_strays = self.graph.is_compiled and self.strays
        if trusts and (self.capture.has_changed_gradient or has_hidden_strays):
            raise NotPlain
        return self.result(sums, owners)

    def sketch_sum(self, weights: Tensor, both: list[Sums], keeps_graph: bool) -> list[Tensor]:
        """For a graph without taps: the gradient of the weighted losses, as that of one sample."""
        self._backward(weights.to(self.losses), lambda *_: None, both, keeps_graph, False)
        return [self.result(sums, None) for sums in both]

    def measure(self, sums: Sums, weights: Tensor, is_cautious: bool) -> Owners | None:
        """Runs the tagged passes, unless the graph is plain."""
        graph = self.graph
        if not self._is_unusual:
            self.check_strays()
        is_trusted = not (is_cautious and self.hides_steps and self.samples > 1)
        if graph.is_compiled or (graph.is_plain and is_trusted and not self._selects):
            return None
        dtypes = graph.dtypes | {self.losses.dtype}
        owners = Owners(sums, dtypes, bool(graph.functions), self.inputs * self._selects)
        for number, tags in enumerate(owners.tags):
            receiver = functools.partial(owners.note, number)
            self._backward(weights * tags.to(weights), receiver, None, True, False)
        return owners

    def receiver(self, sums: Sums, owners: Owners | None) -> Receiver:
        def add(layout: int, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
            self._is_reached = True
            if owners:
                owners.add(layout, site, delta, saved)
            else:
                site.add_to(sums, Rows(self.samples, layout), delta, saved)

        return add

    def check_strays(self) -> None:
        if self.strays:
            names = errors.listed(self.tapper.plan.names, self.strays)
            raise NeedsSlowPath(f"no fast path serves {names}")

    def result(self, sums: Sums, owners: Owners | None) -> Tensor:
        """The (layers, samples, k) sketches, or an error if the passes cannot give them."""
        with private.no_torch_function(), private.no_autocast(), torch.no_grad():
            if owners:
                owners.finish()
                self._check_rows(owners)
            self.check_strays()
            if not self._is_reached:
                raise RuntimeError(errors.UNREACHED)
            if owners and not owners.is_finite:  # then the owners are not known
                if self.tapper.keeps_gradients:
                    return sums.stacked() * torch.nan
                raise NeedsSlowPath("a gradient is not finite")
            if owners and owners.shared:
                shared = {index for site in owners.shared for index in site.parameters}
                names = errors.listed(sums.plan.names, shared)
                raise NeedsSlowPath(f"several losses share rows in the layers of {names}")
            return sums.stacked()

    def _check_rows(self, owners: Owners) -> None:
        if owners.most_inputs == 1 and self.samples < self.inputs:
            raise ValueError(errors.SELECTED.format(self.samples, self.inputs))
        has_tokens_first = any(each[1:2] == (self.samples,) and each[0] > 1 for each in self.shapes)
        rows = [site.rows[:1] for site in owners.shared if site.description[0] != "Repeat"]
        if self._is_unusual and not has_tokens_first and (self.inputs,) in rows:
            raise ValueError(errors.OF_TOKENS.format(self.samples, self.inputs))

    @contextlib.contextmanager
    def listening(self, graph: Graph, receiver: Receiver) -> Iterator[None]:
        """Has the graph's taps report. Compiled code is checked to have the samples first."""
        layouts = dict.fromkeys([None, *graph.taps], 1) if graph.is_compiled else graph.taps
        reports = self.tapper.reports
        reports.update({tap: functools.partial(receiver, each) for tap, each in layouts.items()})
        try:
            yield
        finally:
            for tap in layouts:
                del reports[tap]

    def _backward(
        self,
        weights: Tensor,
        receiver: Receiver,
        whole: list[Sums] | None,  # takes the stray gradients
        keeps_graph: bool,
        trusts_layouts: bool,
    ) -> None:
        """A pass of our own, which leaves no trace in any `.grad`."""
        capture, tapper = self.capture, self.tapper

        def run(graph: Graph, roots: list[Any], gradients: Any) -> dict[Tensor, Tensor | None]:
            # Asking for a Function's inputs makes it run, and it may hide parameters.
            others = [*graph.other_leaves] if graph.functions or graph is not self.graph else []
            leaves = [tapper.anchor, *graph.parameters.values(), *others]
            with contextlib.ExitStack() as stack:
                stack.enter_context(self.listening(graph, receiver))
                for node in graph.functions if keeps_graph else ():
                    stack.enter_context(repeatable(node))
                for node in graph.wrappers:
                    stack.enter_context(private.without_all_reduce(node))
                with private.no_torch_function():
                    edges = [get_gradient_edge(each) for each in leaves]
                found = torch.autograd.grad(roots, edges, gradients, keeps_graph, allow_unused=True)
            for index, gradient in zip(graph.parameters, found[1:], strict=False):
                self._take_stray(index, gradient, whole)
            return dict(zip(others, found[len(leaves) - len(others) :], strict=True))

        def run_inner(roots: list[Any], options: dict[str, Any]) -> None:
            self.has_inner_passes = True
            graph = Graph(roots, self.samples, tapper)
            if graph.is_compiled or (trusts_layouts and not graph.has_samples_first):
                raise NotPlain("a custom Function hides compiled code")
            for leaf, gradient in run(graph, roots, options["grad_tensors"]).items():
                # A checkpoint reads its inputs' gradients from here.
                if gradient is not None and not isinstance(leaf, nn.Parameter):
                    leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient

        written = tapper.plan.parameters if self.graph.functions else []
        state = capture.inner_backward, tapper.is_own_pass, tapper.batch
        capture.inner_backward, tapper.is_own_pass, tapper.batch = run_inner, True, self.inputs
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(preserved_gradients([*written, *self._retained]))
                if self.graph.functions:
                    stack.enter_context(private.grad_through_checkpoints())
                with capture.running():
                    run(self.graph, [self._root], [weights])
                for index, parameter in enumerate(written):  # a Function may fill `.grad` itself
                    self._take_stray(index, parameter.grad, whole)
        finally:
            capture.inner_backward, tapper.is_own_pass, tapper.batch = state
            tapper.casts.clear()

    def _take_stray(self, index: int, gradient: Tensor | None, whole: list[Sums] | None) -> None:
        if gradient is None:
            return
        self._is_reached = True
        if whole is None:
            self.strays.add(index)
        with private.no_torch_function(), private.no_autocast():
            for sums in whole or ():
                sums.add(index, Dense(gradient.to_dense()[None]))
