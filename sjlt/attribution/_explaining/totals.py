"""Brings the rows' shares to the host, and adds them up by layer and position."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from sjlt.attribution._capture.sites import Site
from sjlt.attribution._explaining.consumer import Term
from sjlt.attribution._explaining.names import LayerNames
from sjlt.attribution._explaining.places import NO_POSITIONS, Place, Positions

CALL_MARK = "#"  # between a layer's name and a number, if its calls saw different positions

Array = NDArray[numpy.float64]


class Totals(NamedTuple):
    layers: dict[str, Tensor]
    # By layer, a number. Those with the same one have the same positions.
    groups: dict[str, int]
    size: float  # the norm of all rows' shares, which shows how much of the score has cancelled


class _Part(NamedTuple):
    """Of a layer."""

    positions: Positions
    parameter: int | None  # if its share was found for the parameter as a whole


def add_up(
    terms: list[Term], places: dict[Site, Place], names: LayerNames, factors: Sequence[float]
) -> Totals:
    def order(term: Term) -> int:
        return len(places) if term.site is None else places[term.site].order

    terms = sorted(terms, key=order)
    sites = {term.site: places[term.site] for term in terms if term.site is not None}
    positions = {site: place.positions() for site, place in sites.items()}
    ids = _ids_on_host({site: sites[site] for site in sites if positions[site] != NO_POSITIONS})

    parts: dict[str, dict[_Part, Array]] = defaultdict(dict)
    squares = 0.0
    for (index, site, _), found in zip(
        terms, _on_host([each.shares for each in terms]), strict=True
    ):
        shares = found.astype(numpy.float64) * factors[index]
        squares += float(numpy.square(shares).sum())
        if site is None:
            layer, part = names.of_layer(index), _Part(NO_POSITIONS, index)
        else:
            layer, part = sites[site].layers[index], _Part(positions[site], None)
        shape = part.positions.shape
        if shape == ():
            shares = shares.sum(keepdims=True)
        elif site in ids:
            shares = numpy.bincount(ids[site], shares, math.prod(shape))
        parts[layer][part] = parts[layer].get(part, 0.0) + shares

    totals = Totals({}, {}, math.sqrt(squares))
    numbers: dict[Positions, int] = {}
    for layer, its_parts in parts.items():
        for name, part in zip(_names_of(layer, list(its_parts), names), its_parts, strict=True):
            values = torch.from_numpy(its_parts[part]).view(part.positions.shape)
            totals.layers[name] = totals.layers[name] + values if name in totals.layers else values
            totals.groups[name] = numbers.setdefault(part.positions, len(numbers))
    return totals


def _names_of(layer: str, parts: list[_Part], names: LayerNames) -> list[str]:
    """Shares that cannot be added need names of their own, which lie under the layer's."""
    if all(part.positions == NO_POSITIONS for part in parts):
        return [layer] * len(parts)
    calls = [part for part in parts if part.parameter is None]
    found = []
    for part in parts:
        if part.parameter is not None:
            found.append(names.of_parameter(part.parameter))
        elif len(calls) == 1:
            found.append(layer)
        else:
            found.append(f"{layer}{CALL_MARK}{calls.index(part) + 1}")
    return found


def _ids_on_host(places: dict[Site, Place]) -> dict[Site | None, NDArray[numpy.int32]]:
    found = {site: place.ids() for site, place in places.items()}
    ids = {site: each for site, each in found.items() if each is not None}
    return dict(zip(ids, _on_host(list(ids.values())), strict=True))


def _on_host(vectors: list[Tensor]) -> list[NDArray[Any]]:
    """With one copy for each device and dtype, as each copy waits for the GPU."""
    kinds = defaultdict(list)
    for number, vector in enumerate(vectors):
        kinds[vector.device, vector.dtype].append(number)
    arrays = {}
    for numbers in kinds.values():
        joined = torch.cat([vectors[number] for number in numbers]).cpu().numpy()
        start = 0
        for number in numbers:
            end = start + vectors[number].numel()
            arrays[number] = joined[start:end]
            start = end
    return [arrays[number] for number in range(len(vectors))]
