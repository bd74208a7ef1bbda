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
from sjlt.attribution._explaining.labels import NOWHERE
from sjlt.attribution._explaining.names import LayerNames
from sjlt.attribution._explaining.places import NO_POSITIONS, Place, Positions

CALL_MARK = "#"  # between a layer's name and a number, if its calls saw different positions

Array = NDArray[numpy.float64]


class Totals(NamedTuple):
    layers: dict[str, Array]
    # By layer, a number. Those with the same one have the same positions.
    groups: dict[str, int]
    size: float  # the norm of all rows' shares, which shows how much of the score has cancelled


class _Placed(NamedTuple):
    layer: str
    parameter: int
    positions: Positions
    shares: Array  # one for each position


def add_up(
    terms: list[Term], places: dict[Site, Place], names: LayerNames, factors: Sequence[float]
) -> Totals:
    def order(term: Term) -> int:
        return len(places) if term.site is None else places[term.site].order

    terms = sorted(terms, key=order)
    all_shares = _on_host([term.shares for term in terms])
    all_ids = _ids_on_host({term.site: places[term.site] for term in terms if term.site})
    placed = []
    squares = 0.0
    for (index, site, _), found in zip(terms, all_shares, strict=True):
        shares = found.astype(numpy.float64) * factors[index]
        squares += float(numpy.square(shares).sum())
        if site is None:
            placed.append(_Placed(names.of_layer(index), index, NO_POSITIONS, shares))
        else:
            place = places[site]
            by_position = _by_position(place, all_ids.get(site), shares)
            placed.append(_Placed(place.layers[index], index, *by_position))

    sums: dict[str, Array] = {}
    groups: dict[str, int] = {}
    numbers: dict[Positions, int] = {}
    for name, (_, _, positions, shares) in zip(_names_of(placed, names), placed, strict=True):
        sums[name] = numpy.asarray(sums.get(name, 0.0) + shares.reshape(positions.shape))
        groups[name] = numbers.setdefault(positions, len(numbers))
    return Totals(sums, groups, math.sqrt(squares))


def _by_position(place: Place, ids: NDArray[Any] | None, shares: Array) -> tuple[Positions, Array]:
    positions = place.positions()
    if positions == NO_POSITIONS:
        return positions, shares.sum(keepdims=True)
    if ids is not None:
        is_placed = ids != NOWHERE
        if shares[~is_placed].any():
            return NO_POSITIONS, shares.sum(keepdims=True)
        count = math.prod(positions.shape)
        sums = numpy.bincount(ids[is_placed], shares[is_placed], count)
        return positions, sums.astype(numpy.float64)
    if place.overhang and not shares[-place.overhang :].any():  # the model has cut it off
        shares = shares[: -place.overhang]
        positions = positions._replace(shape=shares.shape)
    return positions, shares


def _names_of(placed: list[_Placed], names: LayerNames) -> list[str]:
    """Shares of a layer that cannot be added get names of their own, under the layer's."""
    calls: dict[str, list[Positions]] = defaultdict(list)
    for layer, _, positions, _ in placed:
        if positions != NO_POSITIONS and positions not in calls[layer]:
            calls[layer].append(positions)
    found = []
    for layer, index, positions, _ in placed:
        if positions == NO_POSITIONS and calls[layer]:
            found.append(names.of_parameter(layer, index))
        elif len(calls[layer]) > 1:
            found.append(f"{layer}{CALL_MARK}{calls[layer].index(positions) + 1}")
        else:
            found.append(layer)
    return found


def _ids_on_host(places: dict[Site, Place]) -> dict[Site, NDArray[Any]]:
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
