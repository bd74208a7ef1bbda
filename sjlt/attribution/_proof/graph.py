"""Questions about the autograd graph of a loss or of a model's outputs."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from sjlt.attribution._torch_private import (
    allowing_donated_buffers,
    gradient_metadata,
    is_recomputed,
    saved_argument,
)

Edge = tuple[Node, int]  # the node of the operation that made a tensor, and which result it is

# Operations that move rows to where the data says, so that one batch proves nothing for the next.
ROUTING = re.compile(r"_?(Index|Gather|Scatter|Take|Masked(Select|Scatter)|Sort|Topk|PackPadded)")
MEAN_REDUCTION = 1
COMPILED, REENTRANT = "CompiledFunctionBackward", "CheckpointFunctionBackward"


class Cut(NamedTuple):
    """Tensors near the loss that have the samples along `dim`, to select samples by."""

    edges: list[Edge]
    dim: int

    @contextlib.contextmanager
    def keeping(self, kept: Tensor) -> Iterator[None]:
        """Backward passes then carry the gradient of only those samples that `kept` marks."""
        handles = [
            node.register_prehook(functools.partial(self._mask, number, kept))
            for node, number in self.edges
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def reached(self, backward: Callable[[], None]) -> set[int]:
        """The indices along `dim` at which this backward pass brings a gradient."""
        found: set[int] = set()

        def note(number: int, gradients: Any) -> None:
            if (gradient := gradients[number]) is not None:
                rows = gradient.movedim(self.dim, 0).reshape(gradient.shape[self.dim], -1)
                found.update((rows.abs() > 0).any(1).nonzero()[:, 0].tolist())

        with contextlib.ExitStack() as hooks:
            for node, number in self.edges:
                hooks.enter_context(node.register_prehook(functools.partial(note, number)))
            backward()
        return found

    def _mask(self, number: int, kept: Tensor, gradients: Any) -> Any:
        if (gradient := gradients[number]) is None:
            return None
        kept = kept.to(gradient.device).view(-1, *[1] * (gradient.dim() - self.dim - 1))
        return (*gradients[:number], gradient.where(kept, 0), *gradients[number + 1 :])


class Graph:
    def __init__(self, roots: Sequence[Tensor]) -> None:
        self._roots: list[Edge] = [tuple(get_gradient_edge(root))[:2] for root in roots]  # type: ignore[misc]
        self.nodes = _upstream({node for node, _ in self._roots})
        self.kinds = frozenset(map(type, self.nodes))

    def leaves(self) -> list[Tensor]:
        return [node.variable for node in self.nodes if type(node).__name__ == "AccumulateGrad"]

    def has(self, name: str) -> bool:
        return any(kind.__name__ == name for kind in self.kinds)

    def repeatable(self, backward: Callable[[], None]) -> Callable[[], None]:
        """Compiled code overwrites what it saved. This puts it back, from copies on the host."""
        compiled = [node for node in self.nodes if node.name() == COMPILED]
        if not compiled:
            return backward
        saved = [
            each for node in compiled if not is_recomputed(node) for each in node.saved_tensors
        ]
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in saved}
        pairs = [
            (own, torch.UntypedStorage(own.nbytes(), device="cpu").copy_(own))
            for own in storages.values()
        ]

        def repeat() -> None:
            with allowing_donated_buffers():
                backward()
            for own, copy in pairs:
                own.copy_(copy)

        return repeat

    def has_16_bits(self) -> bool:
        dtypes = {each.dtype for node in self.nodes for each in gradient_metadata(node)}
        return bool(dtypes & {torch.float16, torch.bfloat16})

    def cut(self, samples: int, dim: int) -> Cut:
        """On each path from the roots, the first tensor with `samples` along `dim`."""
        return Cut(self._first(lambda shape: shape[dim : dim + 1] == (samples,)), dim)

    def summands(self) -> list[tuple[int, ...]]:
        """The shapes of the last tensors that are more than one number."""
        return [_shape(edge) for edge in self._first(lambda shape: any(size > 1 for size in shape))]

    def ends_in_mean(self) -> bool:
        node = self._roots[0][0]
        while re.match("ToCopy|View|Squeeze|Unsqueeze|Clone", node.name()):
            node = node.next_functions[0][0]  # type: ignore[assignment]
        is_mean = node.name().startswith("MeanBackward")
        return is_mean or saved_argument(node, "reduction") == MEAN_REDUCTION

    def routes_rows(self, samples: int) -> bool:
        """Whether the data may decide which rows of a tap belong to which sample."""
        before_taps = _upstream({node for node in self.nodes if node.name() == "TapBackward"})
        return any(
            _permutes(node, samples) or (node in before_taps and _selects_rows(node, samples))
            for node in self.nodes
            if ROUTING.match(node.name()) and node.next_functions[0][0] is not None
        )

    def _first(self, is_wanted: Any) -> list[Edge]:
        found, pending, seen = [], list(self._roots), set(self._roots)
        while pending:
            edge = pending.pop()
            if is_wanted(_shape(edge)):
                found.append(edge)
                continue
            for earlier in edge[0].next_functions:
                if earlier[0] is not None and earlier not in seen:
                    seen.add(earlier)  # type: ignore[arg-type]
                    pending.append(earlier)  # type: ignore[arg-type]
        return found


def _shape(edge: Edge) -> tuple[int, ...]:
    node, number = edge
    return tuple(gradient_metadata(node)[number].shape)


def _upstream(nodes: set[Any]) -> set[Any]:
    pending = list(nodes)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                pending.append(node)
    return nodes


def _dim(node: Node, rank: int) -> int | None:
    dim = saved_argument(node, "dim")  # a negative one comes as an unsigned number
    return None if dim is None else (dim if dim < 2**63 else dim - 2**64) % max(1, rank)


def _permutes(node: Any, samples: int) -> bool:
    """As x[order] does."""
    shape = _shape((node, 0))
    dim = _dim(node, len(shape)) or 0
    return shape == _shape(node.next_functions[0]) and shape[dim : dim + 1] == (samples,)


def _selects_rows(node: Any, samples: int) -> bool:
    """As x[mask] does. x[:, ids] and x[arange(samples), last] stay within each sample."""
    before, after = _shape(node.next_functions[0]), _shape((node, 0))
    keeps_rows = before[:1] == after[:1] != () and before[0] % samples == 0
    return not keeps_rows or _dim(node, len(before)) == 0
