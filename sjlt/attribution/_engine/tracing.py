"""Finds the rows' owners without a backward pass, from the indices and masks that moved the rows.

It walks the graph as graph.py does. But a tensor's parts need not be the samples: they may be any
rows, such as tokens, with a vector that names each one's owner. What the walk takes for granted
about the indices and masks is checked on their device, and one copy brings the verdict to the host.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._capture import indexing
from sjlt.attribution._engine.forward import Forward
from sjlt.attribution._engine.graph import Edge
from sjlt.attribution._engine.layouts import UNKNOWN, input_layout, kind_of
from sjlt.attribution._engine.tags import NOBODY
from sjlt.attribution._torch_private import saved_argument

Shape = Sequence[int]

SAMPLES = 0  # the number of the vector in which part i is sample i
_CUTS = {"CatBackward0", "SplitBackward0", "SplitWithSizesBackward0"}
_QUERIES_DIM = 2  # of attention's (batch, heads, tokens, features)


class Axis(NamedTuple):
    """The tensor is seen as (layout, size, rest)."""

    layout: int
    size: int

    @property
    def end(self) -> int:
        return self.layout * self.size


class Parts(NamedTuple):
    """The part at each place along the axes gets a gradient only from its owner."""

    vector: int  # the number of the vector of owners, in which the last axis counts fastest
    axes: tuple[Axis, ...]

    def are_whole_rows(self, rows: int) -> bool:
        """Whether each row lies in one part, if the tensor is seen as (rows, rest)."""
        return all(rows % axis.end == 0 for axis in self.axes)

    def owners_of_rows(self, vectors: Sequence[Tensor], rows: int) -> Tensor:
        owners = vectors[self.vector]
        if rows == 0:
            return owners[:0]
        if self.axes == (Axis(1, rows),):
            return owners
        numbers = torch.arange(rows, device=owners.device)
        part_of_row = torch.zeros_like(numbers)
        for axis in self.axes:
            part_of_row = part_of_row * axis.size + numbers // (rows // axis.end) % axis.size
        return owners[part_of_row]


class Trace(NamedTuple):
    parts: dict[Any, Parts]  # by tap
    vectors: Sequence[Tensor]  # on the host


class _Untraceable(Exception):
    pass


def trace(forward: Forward) -> Trace | None:
    """None if the owners must be measured. The graph must hide no steps."""
    try:
        return _Tracer(forward).run()
    except _Untraceable:
        return None


class _Tracer:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._graph = forward.graph
        self._device = forward.losses.device
        self._vectors = [torch.arange(forward.samples, device=self._device)]
        self._parts: dict[Edge, Parts] = {}
        # By the tensor that rows were taken from: their indices, and their owners.
        self._gathers: dict[Edge, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        # A NaN in one text spreads to its neighbours, whatever the mask says.
        self._checks = [forward.losses.detach().isfinite().all()]
        self._checked: set[tuple[Any, ...]] = set()
        self._owners: dict[tuple[Parts, int], Tensor] = {}

    def run(self) -> Trace | None:
        root = self._forward.root
        self._walk((root.node, root.output_nr), _rows(SAMPLES, self._forward.samples))
        # Sources wait until the walk has ended, as it mostly finds their parts by another path.
        while self._gathers:
            source = next(iter(self._gathers))
            self._follow_gathers(source, self._gathers.pop(source))

        of_taps = {}
        for tap in self._graph.taps:
            if (tap, 0) in self._parts:
                of_taps[tap] = self._parts[tap, 0]
            elif math.prod(tap.site.rows):
                return None
        holds = torch.stack(self._checks).all()[None]
        sizes = [1, *map(len, self._vectors)]
        holds, *vectors = torch.cat([holds, *self._vectors]).cpu().split(sizes)  # the only wait
        return Trace(of_taps, vectors) if holds else None

    def _walk(self, start: Edge, start_parts: Parts) -> None:
        pending = [(start, start_parts)]
        while pending:
            edge, parts = pending.pop()
            if edge[0] is None:
                continue
            known = self._parts.get(edge)
            if known is None:
                self._parts[edge] = parts
                pending += self._inputs(edge, parts)
            elif known != parts:
                self._check_alike(known, parts, math.prod(self._shape(edge)))

    def _inputs(self, edge: Edge, parts: Parts) -> list[tuple[Edge, Parts]]:
        node, number = edge
        inputs = node.next_functions
        name = type(node).__name__
        kind = kind_of(name)
        if kind == "flat" or not inputs:
            return [(each, parts) for each in inputs]
        if node in self._graph.taps:
            return _through_tap(node, parts)
        if name == "ForkBackward":
            return [(inputs[1], parts)]
        if node in self._graph.wrappers:
            return [(inputs[number], parts)]

        shape = self._shape(edge)
        if kind in (None, "along", "marked") and indexing.MOVES_ROWS in node.metadata:
            return self._through_index(node, name, parts, shape)
        cuts_rows = name in _CUTS and saved_argument(node, "dim") == 0
        cuts_rows = cuts_rows and parts.are_whole_rows(shape[0])
        if cuts_rows and name == "CatBackward0":
            return self._through_cat(node, parts, shape)
        if cuts_rows:
            start = sum(self._shape((node, earlier))[0] for earlier in range(number))
            index = torch.arange(start, start + shape[0], device=self._device)
            self._gathers[inputs[0]].append((index, self._owners_of_rows(parts, shape[0])))
            return []
        if kind is None:
            raise _Untraceable
        found = []
        for slot, each in enumerate(inputs):
            if each[0] is None:
                continue
            input_shape = self._shape(each)
            if kind == "broadcast" and input_shape == shape:
                found.append((each, parts))
            else:
                found.append((each, self._parts_of_input(node, slot, parts, shape, input_shape)))
        return found

    def _parts_of_input(
        self, node: Any, slot: int, parts: Parts, shape: Shape, input_shape: Shape
    ) -> Parts:
        axes: list[Axis] = []
        split_axes = _split(parts.axes, shape)
        for axis in split_axes:
            layout = input_layout(node, slot, axis.layout, axis.size, shape, input_shape)
            is_attention = kind_of(type(node).__name__) == "attention"
            if layout == UNKNOWN and axis is split_axes[-1] and not is_attention:
                return Parts(self._without_last_axis(parts, axis), _joined(axes))
            if layout == UNKNOWN:
                layout = self._layout_of_tokens(node, parts, axis, shape, input_shape)
            axes.append(Axis(layout, axis.size))
        return Parts(parts.vector, _joined(axes))

    def _without_last_axis(self, parts: Parts, axis: Axis) -> int:
        """The vector for an operation that mixes parts along it, such as a token's top experts."""
        if parts.vector == SAMPLES:
            raise _Untraceable
        owners = self._vectors[parts.vector].view(-1, axis.size)
        common = owners.amax(1)
        self._check_owners(common[:, None], owners)
        self._vectors.append(common)
        return len(self._vectors) - 1

    def _layout_of_tokens(
        self, node: Any, parts: Parts, axis: Axis, shape: Shape, input_shape: Shape
    ) -> int:
        """Attention keeps each token's owner, if its mask lets only those of one owner meet."""
        if kind_of(type(node).__name__) != "attention" or len(shape) != 4 or len(input_shape) != 4:
            raise _Untraceable
        batch, heads, tokens, _ = shape
        is_aligned = input_shape[0] == batch and input_shape[_QUERIES_DIM] == tokens
        of_tokens = Axis(batch * heads, tokens)
        others = set(_split(parts.axes, shape)) - {of_tokens, Axis(1, batch)}
        mask = self._forward.notes.get(node, indexing.MASK)
        if not is_aligned or axis != of_tokens or others or mask is None:
            raise _Untraceable
        if mask.shape[-1:] != (tokens,):  # the keys are other tokens, such as a cache's
            raise _Untraceable
        if self._is_new(id(mask), parts, batch, heads, tokens):
            owners = self._owners_of_rows(parts, batch * heads * tokens)
            owners = owners.view(batch, heads, tokens)[:, :1].to(mask.device)
            mask = mask.expand(*mask.shape[:-2], tokens, tokens)
            crosses = mask & (owners[..., :, None] != owners[..., None, :])
            # Some kernels let a token with no keys attend to all.
            holds = ~crosses.any() & mask.diagonal(0, -2, -1).all()
            self._checks.append(holds.to(self._device))
        return batch * input_shape[1]

    def _through_index(
        self, node: Any, name: str, parts: Parts, shape: Shape
    ) -> list[tuple[Edge, Parts]]:
        index = self._forward.notes.get(node, indexing.MOVES_ROWS)
        if index is None or not parts.are_whole_rows(shape[0]):
            raise _Untraceable
        index = index.to(self._device, torch.int64)
        owners = self._owners_of_rows(parts, shape[0])
        if name in indexing.GATHERS:
            self._gathers[self._before_views(node.next_functions[0])].append((index, owners))
            return []
        target, source = node.next_functions
        if source[0] is None or len(index) == 0:
            return [(target, parts)]
        if self._shape(source) != (len(index), *shape[1:]):
            raise _Untraceable
        return [(target, parts), (source, self._new_rows(owners[index]))]

    def _through_cat(self, node: Any, parts: Parts, shape: Shape) -> list[tuple[Edge, Parts]]:
        inputs = node.next_functions
        if any(each is None for each, _ in inputs):  # nothing shows its length
            raise _Untraceable
        lengths = [self._shape(each)[0] for each in inputs]
        pieces = zip(inputs, self._owners_of_rows(parts, shape[0]).split(lengths), strict=True)
        return [(each, self._new_rows(owners)) for each, owners in pieces if len(owners)]

    def _before_views(self, edge: Edge) -> Edge:
        """Each `x[rows, None]` indexes a view of its own, but all take the rows of x."""
        while kind_of(type(edge[0]).__name__) == "flat":
            earlier = edge[0].next_functions[0]
            if self._shape(earlier)[:1] != self._shape(edge)[:1]:
                break
            edge = earlier
        return edge

    def _follow_gathers(self, source: Edge, gathers: list[tuple[Tensor, Tensor]]) -> None:
        rows = self._shape(source)[0]
        index = torch.cat([index for index, _ in gathers])
        owners = torch.cat([owners for _, owners in gathers])
        if len(index) == 0:
            return
        if source not in self._parts:
            nobody = owners.new_full((rows,), NOBODY)
            found = nobody.scatter_reduce_(0, index % rows, owners, "amax")
            self._walk(source, self._new_rows(found))
        parts = self._parts[source]
        if not parts.are_whole_rows(rows):
            raise _Untraceable
        self._check_owners(self._owners_of_rows(parts, rows)[index], owners)

    def _check_alike(self, known: Parts, other: Parts, entries: int) -> None:
        """Two paths lead to one tensor."""
        rows = math.lcm(*[axis.end for axis in known.axes + other.axes])
        if known.vector == other.vector or entries % rows:
            raise _Untraceable
        if self._is_new(known, other):
            self._check_owners(self._owners_of_rows(known, rows), self._owners_of_rows(other, rows))

    def _check_owners(self, known: Tensor, other: Tensor) -> None:
        self._checks.append(((other == known) | (other == NOBODY)).all())

    def _is_new(self, *check: Any) -> bool:
        is_new = check not in self._checked
        self._checked.add(check)
        return is_new

    def _new_rows(self, owners: Tensor) -> Parts:
        self._vectors.append(owners)
        return _rows(len(self._vectors) - 1, len(owners))

    def _owners_of_rows(self, parts: Parts, rows: int) -> Tensor:
        if (parts, rows) not in self._owners:
            self._owners[parts, rows] = parts.owners_of_rows(self._vectors, rows)
        return self._owners[parts, rows]

    def _shape(self, edge: Edge) -> tuple[int, ...]:
        shape = self._graph.shape_of(edge)
        if shape is None:
            raise _Untraceable
        return tuple(shape)


def _rows(vector: int, count: int) -> Parts:
    return Parts(vector, (Axis(1, count),) if count > 1 else ())


def _through_tap(node: Any, parts: Parts) -> list[tuple[Edge, Parts]]:
    _output, _anchor, *untapped = node.next_functions
    has_other_operands = any(operand is not None for operand, _ in untapped[1:])
    if has_other_operands or not parts.are_whole_rows(math.prod(node.site.rows)):
        raise _Untraceable
    return [(x, parts) for x in untapped[:1]]


def _split(axes: tuple[Axis, ...], shape: Shape) -> list[Axis]:
    """Cuts each axis where a dimension ends."""
    ends = sorted(set(itertools.accumulate(shape, operator.mul)))
    pieces = []
    for axis in axes:
        cuts = [axis.layout, *[end for end in ends if axis.layout < end < axis.end], axis.end]
        for start, stop in itertools.pairwise(cuts):
            if stop % start:
                raise _Untraceable
            pieces.append(Axis(start, stop // start))
    return pieces


def _joined(axes: list[Axis]) -> tuple[Axis, ...]:
    """The fewest axes, so that equal parts compare equal."""
    found: list[Axis] = []
    for axis in axes:
        if found and found[-1].end == axis.layout:
            found[-1] = Axis(found[-1].layout, found[-1].size * axis.size)
        else:
            found.append(axis)
    return tuple(found)
