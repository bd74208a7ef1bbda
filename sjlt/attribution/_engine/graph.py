"""Walks the autograd graph of the losses, and gives each tap the layout that it can prove."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sjlt._core.cross_entropy import SjltCrossEntropy
from sjlt.attribution import _torch_private as private
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._engine import errors
from sjlt.attribution._engine.layouts import SAMPLES_FIRST, UNKNOWN, input_layout, kind_of

Edge = tuple[Any, int]  # the node of the operation that made a tensor, and which result it is
Inputs = list[tuple[Edge, int]]  # of a node, with their layouts

# The nodes that the sketcher adds to a graph. Each has the attribute `trainable`.
OWN_NODES = "TapBackward", "ForkBackward", "RootBackward"
# That of `next_token_losses`. It is a custom Function, but behaves as PyTorch's operations do.
LOSS_NODE = f"{SjltCrossEntropy.__name__}Backward"


class Graph:
    """Compiled code and reentrant checkpoints hide what is inside them.

    The walk takes them to have the samples first throughout, and the caller must check that.
    """

    def __init__(self, roots: list[GradientEdge], samples: int, trainable: Trainable) -> None:
        self._samples = samples
        self._trainable = trainable
        self.layouts: dict[Edge, int] = {}
        self.taps: dict[Any, int] = {}  # with their layouts
        self.strays: dict[int, Tensor] = {}  # the parameters that get a gradient past the taps
        self.other_leaves: dict[Tensor, None] = {}
        self.functions: set[Any] = set()  # the nodes of custom Functions of which we know nothing
        self.names: set[str] = set()  # of the nodes
        self.dtypes: set[torch.dtype] = set()
        self.bypasses: list[Any] = []  # where Forks send the ordinary gradients
        self.wrappers: set[Any] = set()  # the nodes of DDP and FSDP2
        self._has_opaque_function = False
        self._shapes: dict[Edge, torch.Size | None] = {}
        self._walk([((root.node, root.output_nr), SAMPLES_FIRST) for root in roots])

    @property
    def is_plain(self) -> bool:
        """Whether each tap has a layout."""
        if self._samples == 1:
            return True
        return not self._has_opaque_function and UNKNOWN not in self.taps.values()

    @property
    def is_compiled(self) -> bool:
        return not self.names.isdisjoint(private.COMPILED)

    @property
    def has_samples_first(self) -> bool:
        """Whether that holds wherever it matters, the inputs of a checkpoint included."""
        layouts = set(self.taps.values())
        for leaf in self.other_leaves:
            if not isinstance(leaf, nn.Parameter):
                layouts.add(self.layouts[get_gradient_edge(leaf).node, 0])
        return self.is_plain and not self.strays and layouts <= {SAMPLES_FIRST}

    def signature(self) -> tuple[Any, ...]:
        """Equal for two runs of the same code. Each compiled piece has a class of its own."""
        signature = []
        for (node, number), layout in self.layouts.items():
            name = node.name()
            kind = type(node) if name == private.COMPILED_GRAPH else name
            signature.append((kind, number, layout))
        return tuple(signature)

    def compiled_code(self) -> frozenset[type]:
        nodes = (node for node, _ in self.layouts)
        return frozenset(type(node) for node in nodes if node.name() == private.COMPILED_GRAPH)

    def has_mark(self, key: str) -> bool:
        return any(key in node.metadata for node, _ in self.layouts)

    def _walk(self, pending: Inputs) -> None:
        while pending:
            edge, layout = pending.pop()
            known = self.layouts.get(edge)
            if edge[0] is None or known in (layout, UNKNOWN):
                continue
            if known is not None:  # two paths give the tensor different layouts
                layout = UNKNOWN
            self.layouts[edge] = layout
            pending += self._inputs(edge, layout)

    def _inputs(self, edge: Edge, layout: int) -> Inputs:
        node = edge[0]
        name = type(node).__name__
        self.names.add(name)
        if isinstance(node, BackwardCFunction) and name != LOSS_NODE:
            return self._through_function(edge, name, layout)
        if name == "AccumulateGrad":
            self._note_leaf(node.variable)
            return []
        inputs = node.next_functions
        if name in ("ToCopyBackward0", LOSS_NODE):  # for dtypes that the walk may not see otherwise
            self.shape_of(edge)
            self.shape_of(inputs[0])
        kind = kind_of(name)
        if self._samples == 1 or kind == "flat":
            return [(each, layout) for each in inputs]
        shape = None if kind is None or layout == UNKNOWN else self.shape_of(edge)
        if shape is None:
            return [(each, UNKNOWN) for each in inputs]

        found = []
        for slot, each in enumerate(inputs):
            input_shape = None if each[0] is None else self.shape_of(each)
            if input_shape is None:
                found.append((each, UNKNOWN))
            elif kind == "broadcast" and input_shape == shape:
                found.append((each, layout))
            else:
                its_layout = input_layout(node, slot, layout, self._samples, shape, input_shape)
                found.append((each, its_layout))
        return found

    def _note_leaf(self, leaf: Tensor) -> None:
        index = self._trainable.index_of(leaf)
        if index is not None:
            self.strays[index] = leaf
        elif leaf is not self._trainable.anchor:
            self.other_leaves[leaf] = None

    def _through_function(self, edge: Edge, name: str, layout: int) -> Inputs:
        node, number = edge
        inputs = node.next_functions
        if name in OWN_NODES and hasattr(node, "trainable"):
            if name == "RootBackward" or node.trainable is not self._trainable:
                raise RuntimeError(errors.USES_RECORDED)
            if name == "TapBackward":
                return self._through_tap(node, layout)
            shared, copies = inputs
            self.bypasses.append(shared[0])
            return [(copies, layout)]
        if name in private.COMPILED:
            return [(each, SAMPLES_FIRST) for each in inputs]
        if name in private.PASS_THROUGH and len(private.gradient_metadata(node)) == len(inputs):
            self.wrappers.add(node)
            return [(inputs[number], layout)]

        self.functions.add(node)
        if name != private.REENTRANT or layout != SAMPLES_FIRST:
            self._has_opaque_function = True
        layout = SAMPLES_FIRST if name == private.REENTRANT else self._layout_if_mixed()
        return [(each, layout) for each in inputs]

    def _through_tap(self, node: Any, layout: int) -> Inputs:
        """The walk skips the operation itself, whose use of the parameters the tap reports."""
        if node.site is None:  # its recording is over
            raise RuntimeError(errors.USES_RECORDED)
        self.dtypes.add(node.dtype)
        if layout != UNKNOWN and math.prod(node.site.rows) % (layout * self._samples):
            layout = UNKNOWN
        self.taps[node] = layout
        _output, _anchor, *untapped = node.next_functions
        if not untapped:
            return []
        x, *operands = untapped
        return [(x, layout), *((operand, self._layout_if_mixed()) for operand in operands)]

    def _layout_if_mixed(self) -> int:
        """Of a tensor whose rows may serve any sample."""
        return SAMPLES_FIRST if self._samples == 1 else UNKNOWN

    def shape_of(self, edge: Edge) -> torch.Size | None:
        if edge not in self._shapes:
            node, number = edge
            metadata = private.gradient_metadata(node)[number]
            self.dtypes.add(metadata.dtype)
            self._shapes[edge] = None if metadata.is_nested_tensor else metadata.shape
        return self._shapes[edge]


def upstream(nodes: Iterable[Any], end: Any) -> set[Any]:
    """These nodes and all that they pass a gradient to, but not through the node `end`."""
    found = set(nodes) - {None}
    pending = list(found)
    while pending:
        node = pending.pop()
        if node is not end:
            new = {each for each, _ in node.next_functions if each is not None} - found
            found |= new
            pending += new
    return found
