"""Walks the autograd graph of the losses, and gives each tap the layout that it can prove."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sjlt.attribution._capture.tapper import Tapper
from sjlt.attribution._engine.layouts import UNKNOWN, input_layout, kind_of
from sjlt.attribution._torch_private import COMPILED, PASS_THROUGH, REENTRANT, gradient_metadata

Edge = tuple[Any, int]  # the node of the operation that made a tensor, and which result it is


class Graph:
    """Compiled code and reentrant checkpoints hide what is inside them.

    The walk takes them to have the samples first throughout, and the caller must check that.
    """

    def __init__(self, roots: list[GradientEdge], samples: int, tapper: Tapper) -> None:
        self._samples, self._tapper = samples, tapper
        self.layouts: dict[Edge, int] = {}
        self.taps: dict[Any, int] = {}  # with their layouts
        self.parameters: dict[int, Tensor] = {}  # that get a gradient past the taps, by index
        self.other_leaves: dict[Tensor, None] = {}
        self.functions: set[Any] = set()  # the nodes of custom Functions of which we know nothing
        self.names: set[str] = set()  # of the nodes
        self.dtypes: set[torch.dtype] = set()
        self.bypasses: list[Any] = []  # where Forks send the usual gradients
        self.wrappers: set[Any] = set()  # the nodes of DDP and FSDP2
        self._is_opaque = False
        self._shapes: dict[Edge, Any] = {}

        layouts = self.layouts
        pending = [((root.node, root.output_nr), 1) for root in roots]
        while pending:
            edge, layout = pending.pop()
            known = layouts.get(edge)
            if edge[0] is not None and known not in (layout, UNKNOWN):
                layouts[edge] = layout if known is None else UNKNOWN
                pending += self._inputs(edge, layouts[edge])

    @property
    def is_plain(self) -> bool:
        """Whether each tap has a layout."""
        return self._samples == 1 or (not self._is_opaque and all(self.taps.values()))

    @property
    def is_compiled(self) -> bool:
        return not self.names.isdisjoint(COMPILED)

    @property
    def has_samples_first(self) -> bool:
        """Whether the layout is 1 wherever it matters, the inputs of a checkpoint included."""
        inputs = (each for each in self.other_leaves if not isinstance(each, nn.Parameter))
        layouts = [self.layouts[get_gradient_edge(each).node, 0] for each in inputs]
        return self.is_plain and not self.parameters and {*layouts, *self.taps.values()} <= {1}

    def signature(self) -> tuple[Any, ...]:
        """Each piece of compiled code has a class of its own."""
        return tuple(
            (type(node) if node.name() == COMPILED[0] else node.name(), number, layout)
            for (node, number), layout in self.layouts.items()
        )

    def _inputs(self, edge: Edge, layout: int) -> list[tuple[Edge, int]]:
        node = edge[0]
        edges, name = node.next_functions, type(node).__name__
        self.names.add(name)
        if isinstance(node, BackwardCFunction):
            return self._through_function(edge, name, edges, layout)
        if name == "AccumulateGrad" and (leaf := node.variable) is not self._tapper.anchor:
            if (index := self._tapper.indices.get(id(leaf))) is None:
                self.other_leaves[leaf] = None
            else:
                self.parameters[index] = leaf
        if name == "ToCopyBackward0":  # for the dtypes, which the walk may not need otherwise
            self._shape(edge), self._shape(edges[0])
        kind = "flat" if self._samples == 1 else kind_of(name) if layout else None
        if kind in ("flat", None):
            return [(each, layout if kind else UNKNOWN) for each in edges]
        shape, found = self._shape(edge), []
        for slot, each in enumerate(edges):
            if shape is None or each[0] is None or (own := self._shape(each)) is None:
                found.append((each, UNKNOWN))
            elif kind == "broadcast" and own == shape:
                found.append((each, layout))
            else:
                found.append((each, input_layout(node, slot, layout, self._samples, shape, own)))
        return found

    def _through_function(self, edge: Edge, name: str, edges: Any, layout: int) -> list[Any]:
        node, number = edge
        is_own = getattr(node, "listener", None) is self._tapper
        if name == "TapBackward" and is_own:
            self.dtypes.add(node.dtype)
            fits = layout and math.prod(node.site.rows) % (layout * self._samples) == 0
            self.taps[node] = own = layout if fits else UNKNOWN
            # The walk skips the operation itself, whose use of the parameters the tap reports.
            others = 1 if self._samples == 1 else UNKNOWN
            return [(each, others if slot else own) for slot, each in enumerate(edges[2:])]
        if name == "ForkBackward" and is_own:
            self.bypasses.append(edges[0][0])
            return [(edges[1], layout)]
        if hasattr(node, "listener") and name in ("TapBackward", "ForkBackward", "RootBackward"):
            raise RuntimeError(
                "the loss must not call record, or use losses that were recorded. For two "
                "sketchers, give each a forward pass of its own"
            )
        if name in COMPILED:
            return [(each, 1) for each in edges]
        if name in PASS_THROUGH and len(gradient_metadata(node)) == len(edges):
            self.wrappers.add(node)
            return [(edges[number], layout)]
        self.functions.add(node)
        self._is_opaque |= name != REENTRANT or layout != 1
        return [(each, int(name == REENTRANT or self._samples == 1)) for each in edges]

    def _shape(self, edge: Edge) -> Any:
        if edge not in self._shapes:
            metadata = gradient_metadata(edge[0])[edge[1]]
            self.dtypes.add(metadata.dtype)
            self._shapes[edge] = None if metadata.is_nested_tensor else metadata.shape
        return self._shapes[edge]


def upstream(nodes: Iterable[Any], end: object) -> set[Any]:
    """These nodes and all that they pass a gradient to, up to the one that `end` listens to."""
    found = set(nodes) - {None}
    pending = list(found)
    while pending:
        if getattr(node := pending.pop(), "listener", None) is not end:
            new = {each for each, _ in node.next_functions if each is not None} - found
            found |= new
            pending += new
    return found
