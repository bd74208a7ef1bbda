"""Finds the products of parameters in a weight such as W + BA, where W is frozen.

The gradients of B and A then follow from the site's factors, and that of W is never formed.
"""

from typing import NamedTuple

from torch import Tensor

from sjlt.attribution._capture import sources
from sjlt.attribution._capture.arguments import name_of
from sjlt.attribution._capture.sources import Recipe, Tracked

_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm"}
_PRODUCTS_WITH_TERM = {"addmm", "baddbmm"}
_SUMS = {"add", "__add__", "__radd__"}
_MULTIPLES = {"mul", "__mul__", "__rmul__"}


class Part(NamedTuple):
    """One factor of a term `scale × left @ right` of the weight."""

    factor: Tracked
    is_left: bool
    other: Tensor  # the other factor
    scale: float


def parts_of(weight: Tracked, scale: float = 1.0) -> list[Part] | None:
    """None unless all that is trainable in the weight lies in such terms."""
    tensor, source = without_casts(weight)
    if not isinstance(source, Recipe):
        return None
    name, args, kwargs = name_of(source.func), source.args, source.kwargs
    if name in _PRODUCTS and len(args) == 2 and not kwargs:
        return _of_product(source, args[0], args[1], scale)

    if name in _MULTIPLES and len(args) == 2 and not kwargs:
        if type(args[1]) not in (int, float):
            return None
        return parts_of(source.inputs[0], scale * args[1])

    alpha = kwargs.get("alpha", 1)
    if type(alpha) not in (int, float) or not kwargs.keys() <= {"alpha"}:
        return None
    if name in _PRODUCTS_WITH_TERM and len(args) == 3:
        found = _of_product(source, args[1], args[2], scale * alpha)
        terms = [args[0]]
    elif name in _SUMS and len(args) == 2 and alpha == 1:
        found = []
        terms = list(args)
    else:
        return None
    for term in terms:
        tracked = sources.find(source.inputs, term)
        if tracked is None:
            continue
        more = parts_of(tracked, scale) if term.shape == tensor.shape else None
        if found is None or more is None:
            return None
        found += more
    return found


def _of_product(source: Recipe, left: Tensor, right: Tensor, scale: float) -> list[Part] | None:
    if min(left.dim(), right.dim()) < 2 or left.shape[:-2] != right.shape[:-2]:
        return None
    found = []
    for factor, other, is_left in ((left, right, True), (right, left, False)):
        tracked = sources.find(source.inputs, factor)
        if tracked is not None:
            found.append(Part(without_casts(tracked), is_left, other, scale))
    return found


def without_casts(tracked: Tracked) -> Tracked:
    view = sources.as_view(tracked)
    return view.root if view.place is None and not view.is_transposed else tracked
