"""Backward passes of our own, which leave no trace in any `.grad`."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sjlt.attribution import _torch_private as private
from sjlt.attribution._capture import tap
from sjlt.attribution._capture.sites import Site
from sjlt.attribution._engine.errors import NotPlain
from sjlt.attribution._engine.forward import Forward
from sjlt.attribution._engine.functions import repeatable
from sjlt.attribution._engine.graph import Graph
from sjlt.attribution._engine.streams import HomeStreams
from sjlt.attribution._model import preserved_gradients

# Takes a site's layout, and then what its tap reports.
SiteReceiver = Callable[[int, Site, Tensor, list[Tensor]], None]
# By tap, what the receiver gets in place of the layout.
Numbers = dict[Any, int] | None
# Takes the index of a parameter, and a term of its ordinary gradient.
GradientReceiver = Callable[[int, Tensor], None]


def reports_for(
    graph: Graph, receiver: SiteReceiver, streams: HomeStreams, numbers: Numbers = None
) -> dict[Any, tap.Report]:
    """Compiled code must have been checked to have the samples first."""

    def report(layout: int, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        streams.run(lambda: receiver(layout, site, delta, saved), [delta, *saved])

    layouts = dict.fromkeys([None, *graph.taps], 1) if graph.is_compiled else numbers or graph.taps
    return {node: functools.partial(report, layout) for node, layout in layouts.items()}


class OwnPass:
    """With `on_site`, the taps report, and `on_gradient` gets only the stray gradients.

    Without it, this is a pass of plain autograd, and `on_gradient` gets all of them.
    """

    def __init__(
        self,
        forward: Forward,
        on_site: SiteReceiver | None,
        on_gradient: GradientReceiver,
        keeps_graph: bool,
        needs_samples_first: bool = False,  # in all that hooks and custom Functions hide
        numbers: Numbers = None,
    ) -> None:
        self._forward = forward
        self._trainable = forward.trainable
        self._on_site = on_site
        self._on_gradient = on_gradient
        self._keeps_graph = keeps_graph
        self._needs_samples_first = needs_samples_first
        self._numbers = numbers
        self._streams = HomeStreams(forward.trainable.devices)
        self._reports: dict[Any, tap.Report] = {}
        self._filled_leaves: list[tuple[weakref.ref[Tensor], Tensor | None]] = []  # with `.grad`

    def run(self, weights: Tensor) -> None:
        forward = self._forward
        description = tap.BackwardPass(
            self._reports,
            gives_ordinary_gradients=self._on_site is None,
            gives_sample_gradients=self._on_site is not None,
            run_inner=self._run_inner,
        )
        # A custom Function may fill `.grad` itself.
        may_be_written = self._trainable.parameters if forward.graph.functions else []
        changed_before = forward.capture.changed_gradients
        with contextlib.ExitStack() as stack:
            stack.callback(self._reports.clear)
            stack.callback(self._restore_leaves)
            stack.enter_context(preserved_gradients([*may_be_written, *forward.retaining_tensors]))
            if forward.graph.functions:
                stack.enter_context(private.grad_through_checkpoints())
            with tap.running(description), forward.capture.running():
                self._run_graph(forward.graph, [forward.root], [weights])
            for index, parameter in enumerate(may_be_written):
                if parameter.grad is not None:
                    self._hand_over(index, parameter.grad)
        if self._needs_samples_first and forward.capture.changed_gradients != changed_before:
            raise NotPlain("a hook changes a gradient")

    def _run_inner(self, outputs: list[Tensor], gradients: Any) -> None:
        """In place of the pass that a reentrant checkpoint or another custom Function starts."""
        with private.no_torch_function():
            roots = [get_gradient_edge(output) for output in outputs]
        graph = Graph(roots, self._forward.samples, self._trainable)
        if self._on_site is not None and graph.is_compiled:
            raise NotPlain("a custom Function hides compiled code")
        if self._needs_samples_first and not graph.has_samples_first:
            raise NotPlain("a custom Function hides code that may move rows")
        for leaf, gradient in self._run_graph(graph, roots, gradients).items():
            # A checkpoint reads its inputs' gradients from here.
            if gradient is not None and not isinstance(leaf, nn.Parameter):
                self._filled_leaves.append((weakref.ref(leaf), leaf.grad))
                leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient

    def _restore_leaves(self) -> None:
        """Those that are still alive are the user's, and no checkpoint's inputs."""
        for reference, gradient in reversed(self._filled_leaves):
            leaf = reference()
            if leaf is not None:
                leaf.grad = gradient

    def _run_graph(
        self, graph: Graph, roots: list[GradientEdge], gradients: Any
    ) -> dict[Tensor, Tensor | None]:
        """Returns the gradients of the leaves that are not ours, if anything needs them."""
        if self._on_site is None:
            parameters = dict(enumerate(self._trainable.parameters))
            leaves = list(parameters.values())
        else:
            self._reports.update(reports_for(graph, self._on_site, self._streams, self._numbers))
            parameters = graph.strays
            leaves = [*parameters.values(), self._trainable.anchor]
        # Asking for a Function's inputs makes it run, and it may hide parameters.
        is_inner = graph is not self._forward.graph
        others = list(graph.other_leaves) if graph.functions or is_inner else []
        if graph.functions and self._on_site is None:
            leaves.append(self._trainable.anchor)
        leaves += others

        with contextlib.ExitStack() as stack:
            if self._keeps_graph:
                for node in graph.functions:
                    stack.enter_context(repeatable(node))
            for node in graph.wrappers:
                stack.enter_context(private.without_all_reduce(node))
            with private.no_torch_function():
                # A call without tensors does not come to the capture, which thus stays on for
                # the Functions that run the model again.
                edges = [get_gradient_edge(leaf) for leaf in leaves]
            handed_over: set[int] = set()
            if not is_inner:
                stack.enter_context(self._handing_over_on_arrival(parameters, handed_over))
            found = torch.autograd.grad(
                roots, edges, gradients, retain_graph=self._keeps_graph, allow_unused=True
            )

        for index, gradient in zip(parameters, found, strict=False):
            if gradient is not None and index not in handed_over:
                self._hand_over(index, gradient)
        return dict(zip(others, found[len(found) - len(others) :], strict=True))

    @contextlib.contextmanager
    def _handing_over_on_arrival(
        self, parameters: dict[int, Tensor], handed_over: set[int]
    ) -> Iterator[None]:
        """Autograd would hold all gradients to the end. Hooks leave it zeros that take no room."""
        own_pass_ids = []

        def note_start(gradients: Any) -> None:
            own_pass_ids.append(private.running_pass_id())

        def hand_over(index: int, gradient: Tensor | None) -> Tensor | None:
            # A custom Function may take a gradient for its own ends.
            if gradient is None or private.running_pass_id() not in own_pass_ids:
                return None
            self._hand_over(index, gradient)
            handed_over.add(index)
            if gradient.layout != torch.strided:
                return None
            with private.no_torch_function():
                return gradient.new_zeros(()).expand(gradient.shape)

        with contextlib.ExitStack() as stack:
            with private.no_torch_function():
                stack.enter_context(self._forward.root.node.register_prehook(note_start))
                for index, parameter in parameters.items():
                    hook = functools.partial(hand_over, index)
                    stack.enter_context(parameter.register_hook(hook))
            yield

    def _hand_over(self, index: int, gradient: Tensor) -> None:
        with private.no_torch_function(), private.no_autocast(), torch.no_grad():
            dense = gradient.to_dense()
            self._streams.run(lambda: self._on_gradient(index, dense), [dense])
