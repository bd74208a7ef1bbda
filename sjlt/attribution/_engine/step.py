"""The backward passes for one batch, which find each site's owners and feed a consumer."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution import _torch_private as private
from sjlt.attribution._capture.rows import Rows
from sjlt.attribution._capture.sites import Site
from sjlt.attribution._capture.tap import NeedsSlowPath, Report
from sjlt.attribution._engine import errors
from sjlt.attribution._engine.consumer import Consumer
from sjlt.attribution._engine.forward import Forward
from sjlt.attribution._engine.owners import Owners, grouped
from sjlt.attribution._engine.passes import (
    GradientReceiver,
    Numbers,
    OwnPass,
    SiteReceiver,
    reports_for,
)
from sjlt.attribution._engine.rounding import are_same_losses
from sjlt.attribution._engine.streams import HomeStreams
from sjlt.attribution._engine.tracing import SAMPLES, Parts, Trace, trace


class Step:
    def __init__(
        self,
        forward: Forward,
        always_measures_owners: bool = False,
        run_again: Callable[[], Forward] | None = None,
        spares_graph: bool = False,
    ) -> None:
        """Unless it `always_measures_owners`, it hopes that what the graph hides is plain. If that
        turns out wrong, `feed` raises NotPlain.

        `run_again` is for a graph that allows only one backward pass. Each further pass then gets
        a new graph, and so does the first if it `spares_graph` for someone else.
        """
        self.forward = forward
        self._always_measures_owners = always_measures_owners
        self._run_again = run_again
        self._is_graph_used = spares_graph and run_again is not None
        self._is_reached = False
        # The parameters whose gradient goes past the taps, and cannot be told apart by sample.
        # Compiled code takes all its parameters as inputs, so there only a pass can tell.
        self._strays = set() if forward.graph.is_compiled else set(forward.graph.strays)

    @property
    def measures_owners(self) -> bool:
        """Unless the indices and masks show them."""
        forward = self.forward
        if forward.graph.is_compiled:
            return False
        if self._always_measures_owners and forward.hides_steps and forward.samples > 1:
            return True
        return forward.may_select_samples or not forward.graph.is_plain

    def check_strays(self) -> None:
        if self._strays:
            names = errors.listed(self.forward.trainable.names, self._strays)
            raise errors.StrayGradients(f"no fast path serves {names}")

    def feed(self, consumer: Consumer, weights: Tensor, keeps_graph: bool) -> None:
        """Hands over each site of a pass in which the losses have these weights."""
        forward = self.forward
        if forward.samples == 0:
            return
        # Otherwise the owners come first, as they may show that the loss breaks the contract.
        if not forward.loss_count_differs_from_batch:
            self.check_strays()
        if not self.measures_owners:
            self._feed_by_layouts(consumer, weights, keeps_graph)
        elif (found := self._trace()) is not None:
            self._feed_by_trace(consumer, weights, keeps_graph, found)
        else:
            self._feed_by_owners(consumer, weights)

    def reports_to(self, consumer: Consumer, streams: HomeStreams) -> dict[Any, Report]:
        """For a pass that someone else runs, over a graph that needs no measuring."""
        receiver = functools.partial(self._take_by_layout, consumer)
        return reports_for(self.forward.graph, receiver, streams)

    def plain_gradients(
        self, receiver: GradientReceiver, weights: Tensor, keeps_graph: bool
    ) -> None:
        """The ordinary gradient of the weighted losses. The graph must have kept its weights."""

        def receive(index: int, gradient: Tensor) -> None:
            self._is_reached = True
            receiver(index, gradient)

        self._run_pass(weights, None, receive, keeps_graph)
        self._check_reached()

    def _feed_by_layouts(self, consumer: Consumer, weights: Tensor, keeps_graph: bool) -> None:
        forward = self.forward
        trusts_layouts = forward.samples > 1
        receiver = functools.partial(self._take_by_layout, consumer)
        self._run_tapped_pass(weights, receiver, keeps_graph, trusts_layouts)
        if forward.graph.is_compiled and self._strays:
            raise errors.NotPlain("compiled code uses a parameter without a tap")
        self.check_strays()
        self._check_reached()

    def _take_by_layout(
        self, consumer: Consumer, layout: int, site: Site, delta: Tensor, saved: list[Tensor]
    ) -> None:
        if delta.numel():
            consumer.take(site, Rows(self.forward.samples, layout), delta, saved)

    def _trace(self) -> Trace | None:
        forward = self.forward
        # Only measuring tells a broken contract from a stray gradient.
        if forward.hides_steps or forward.may_select_samples or self._strays:
            return None
        if self._run_again is not None:  # a pass may get another graph
            return None
        with private.no_torch_function(), private.no_autocast():
            return trace(forward)

    def _feed_by_trace(
        self, consumer: Consumer, weights: Tensor, keeps_graph: bool, found: Trace
    ) -> None:
        samples = self.forward.samples
        all_parts = list(found.parts.values())

        @functools.cache
        def rows_of(parts: Parts, count: int, device: torch.device) -> Rows:
            if parts.vector == SAMPLES and len(parts.axes) == 1:
                return Rows(samples, parts.axes[0].layout)
            owners = parts.owners_of_rows(found.vectors, count)
            return grouped(owners, samples, not consumer.needs_all_samples, device)

        def take(number: int, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
            if not delta.numel():
                return
            rows = rows_of(all_parts[number], math.prod(site.rows), delta.device)
            if rows.order is not None:  # less is then gathered
                delta = consumer.compact(site, delta)
            if rows.groups:
                consumer.take(site, rows, delta, saved)

        numbers = {tap: number for number, tap in enumerate(found.parts)}
        self._run_tapped_pass(weights, take, keeps_graph, numbers=numbers)
        self.check_strays()
        self._check_reached()

    def _feed_by_owners(self, consumer: Consumer, weights: Tensor) -> None:
        owners = Owners(self.forward, consumer)
        self._measure(owners, weights)
        balancing = owners.balancing_weights()
        if balancing is not None:
            check = Owners(self.forward, consumer, only_checks=True)
            self._measure(check, weights * balancing.to(weights))
            owners.shared_sites += check.shared_sites
        self._check_contract(owners)
        self.check_strays()
        self._check_reached()
        if not owners.is_finite:  # then the owners are not known
            raise errors.NotFinite("a gradient is not finite")
        if owners.shared_sites:
            shared = {index for site in owners.shared_sites for index in site.parameters}
            names = errors.listed(self.forward.trainable.names, shared)
            raise NeedsSlowPath(f"several losses share rows in the layers of {names}")

    def _measure(self, owners: Owners, weights: Tensor) -> None:
        for number, tags in enumerate(owners.tags.passes):
            note = functools.partial(owners.note_tagged, number)
            self._run_tapped_pass(weights * tags.to(weights), note, keeps_graph=True)
        self._run_tapped_pass(weights, owners.add, keeps_graph=True)
        with private.no_torch_function(), private.no_autocast(), torch.no_grad():
            owners.finish()

    def _check_contract(self, owners: Owners) -> None:
        forward = self.forward
        samples, model_rows = forward.samples, forward.model_rows
        if owners.most_model_rows == 1 and samples < model_rows:
            raise ValueError(errors.SELECTED.format(samples, model_rows))
        has_tokens_first = any(
            len(shape) > 1 and shape[0] > 1 and shape[1] == samples
            for shape in forward.batch_shapes
        )
        shares_model_rows = any(
            site.rows[:1] == (model_rows,) and not site.rule.is_repetition
            for site in owners.shared_sites
        )
        if forward.loss_count_differs_from_batch and shares_model_rows and not has_tokens_first:
            if forward.graph.has_mark(errors.OF_PACKED_TEXTS):
                raise ValueError(errors.PACKED_TEXTS_MIX.format(samples))
            raise ValueError(errors.OF_TOKENS.format(samples, model_rows))

    def _check_reached(self) -> None:
        if not self._is_reached:
            raise RuntimeError(errors.UNREACHED)

    def _run_tapped_pass(
        self,
        weights: Tensor,
        receiver: SiteReceiver,
        keeps_graph: bool,
        needs_samples_first: bool = False,
        numbers: Numbers = None,
    ) -> None:
        def on_site(layout: int, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
            self._is_reached = True
            receiver(layout, site, delta, saved)

        def on_stray(index: int, gradient: Tensor) -> None:
            self._strays.add(index)

        self._run_pass(weights, on_site, on_stray, keeps_graph, needs_samples_first, numbers)

    def _run_pass(
        self,
        weights: Tensor,
        on_site: SiteReceiver | None,
        on_gradient: GradientReceiver,
        keeps_graph: bool,
        needs_samples_first: bool = False,
        numbers: Numbers = None,
    ) -> None:
        forward = self.forward
        is_repeated = self._is_graph_used
        self._is_graph_used = True
        if self._run_again is not None:
            keeps_graph = False
            if is_repeated:
                forward = self._run_again()
                if not are_same_losses(forward.losses, self.forward.losses, self.forward.dtypes):
                    raise errors.NotRepeatable
        backward = OwnPass(forward, on_site, on_gradient, keeps_graph, needs_samples_first, numbers)
        try:
            backward.run(weights.to(forward.losses))
        except (NeedsSlowPath, torch.OutOfMemoryError):
            raise
        except Exception as error:  # selective checkpoints and offloading each fail in their way
            if is_repeated and self._run_again is None:
                raise errors.GraphIsSpent(str(error)) from error
            raise
