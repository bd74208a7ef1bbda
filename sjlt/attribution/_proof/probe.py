"""Finds out which rows of each site belong to which sample, by probing the autograd graph.

A probe is a backward pass that carries the gradient of only some samples. The rows of all other
samples then get exactly zero, so neither rounding nor dropout can blur the answer. Each sample
takes part in its own half of the probes, and no such half contains another. So the probes in which
a row got a gradient name its sample, or show that it has several.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sjlt.attribution._capture.sites import Arrange, Key, Site
from sjlt.attribution._capture.tapper import Tapper
from sjlt.attribution._proof.graph import Cut, Graph
from sjlt.attribution._proof.layouts import (
    SAMPLES_FIRST,
    Layout,
    Part,
    as_it_is,
    as_one_sample,
    candidates,
)
from sjlt.attribution._proof.rule_check import RuleCheck


@dataclass
class Proof:
    layouts: dict[Key, Layout] = field(default_factory=dict)
    refused: set[Key] = field(default_factory=set)  # the sites that fit no layout
    dim: int | None = 0  # of the samples in the cut; None if there are two readings
    has_mixed_rows: bool = False  # some row belongs to several samples
    is_reusable: bool = True  # for other batches
    has_idle_sites: bool = False  # that got only zeros, as under a new LoRA adapter

    def fits(self, tapper: Tapper, samples: int) -> bool:
        layouts = self.layouts
        return all(layouts[key].fits(rows, samples) for key, rows in tapper.seen if key in layouts)

    def arrangement(self, site: Site, samples: int) -> Arrange | None:
        if samples == 1:
            return as_one_sample
        layout = self.layouts.get(site.key)
        if layout is None or not layout.fits(site.rows, samples):
            return None
        if len(site.rows) == 2 and layout == SAMPLES_FIRST:
            return as_it_is
        return functools.partial(layout.arrange, samples)


def prove(
    tapper: Tapper,
    graph: Graph,
    samples: int,
    dims: tuple[int, ...],
    backward: Callable[[], None],
    check: RuleCheck,
) -> Proof:
    """`dims` may hold the samples at the graph's end. `backward` must keep the graph."""
    backward = graph.repeatable(backward)
    proofs = [
        _probe(tapper, graph, graph.cut(samples, dim), samples, backward, check) for dim in dims
    ]
    best, *others = sorted(proofs, key=lambda proof: (proof.has_mixed_rows, bool(proof.refused)))
    if any(not other.refused and other.layouts != best.layouts for other in others):
        # With as many tokens as samples, and no attention, the two cannot be told apart.
        return Proof(refused=set(best.layouts), dim=None, is_reusable=False)
    return best


def _probe(
    tapper: Tapper,
    graph: Graph,
    cut: Cut,
    samples: int,
    backward: Callable[[], None],
    check: RuleCheck,
) -> Proof:
    masks = _masks(samples)
    # For each call at a site, the probes in which each row got a gradient, as bits.
    codes: dict[tuple[Key, int], Tensor] = {}
    calls: dict[Key, int] = defaultdict(int)

    def observe(bit: int, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        if delta.numel():
            check.note(site, delta, saved)
            calls[site.key] += 1
            call = site.key, calls[site.key]
            dims = tuple(range(len(site.rows) + 1, delta.dim() + 1))
            sizes = (
                torch.linalg.vector_norm(delta[None], math.inf, dims)[0] if dims else delta.abs()
            )
            # A NaN does not count: it may come from zero times an infinite activation.
            codes[call] = (sizes > 0) * bit + codes.get(call, 0)

    for number, kept in enumerate(masks):
        calls.clear()
        with cut.keeping(kept), tapper.reporting_to(functools.partial(observe, 1 << number)):
            backward()

    if samples == 1:
        return Proof(dim=cut.dim)
    own_codes = sum(kept * (1 << number) for number, kept in enumerate(masks))
    assert isinstance(own_codes, Tensor)
    proof = _read({call: code.cpu() for call, code in codes.items()}, own_codes, tapper)
    proof.dim = cut.dim
    proof.is_reusable &= not graph.routes_rows(samples)
    return proof


def _masks(samples: int) -> Tensor:
    """(probes, samples): there are 5 probes for 8 samples, and 10 for 128."""
    probes = next(n for n in itertools.count(1) if math.comb(n, (n + 1) // 2) >= samples)
    halves = itertools.islice(itertools.combinations(range(probes), (probes + 1) // 2), samples)
    return torch.tensor([[n in half for n in range(probes)] for half in halves], device="cpu").T


def _read(codes: dict[tuple[Key, int], Tensor], own_codes: Tensor, tapper: Tapper) -> Proof:
    samples, proof = len(own_codes), Proof()
    possible: dict[Key, set[Layout]] = {}
    active: set[Key] = set()
    for (key, _), code in codes.items():
        fitting = {
            layout
            for layout in candidates(tuple(code.shape), samples)
            if not (layout.arrange(samples, code, code.dim()) & ~own_codes[:, None]).any()
        }
        possible[key] = possible.get(key, fitting) & fitting
        if code.any():
            active.add(key)
        if not fitting:
            foreign = code.unique()[:, None] & ~own_codes
            proof.has_mixed_rows |= bool((foreign != 0).all(1).any())

    for key, layouts in possible.items():
        if not layouts:
            proof.refused.add(key)
            continue
        proof.layouts[key] = best = min(layouts)
        rivals = [
            each for each in layouts if (each.part is Part.WHOLE) == (best.part is Part.WHOLE)
        ]
        proof.is_reusable &= len(rivals) == 1

    # Rows that merely divide evenly, as those of graphs of one size, may not in the next batch.
    # A flattened dimension is believed if the same rows occur unflattened.
    whole = {
        code.numel()
        for (key, _), code in codes.items()
        if key in proof.layouts and proof.layouts[key].part is Part.WHOLE
    } | {math.prod(shape[:2]) for shape in tapper.input_shapes if samples in shape[:2]}
    proof.is_reusable &= bool(active) and all(
        code.numel() in whole or proof.layouts[key].part is Part.WHOLE
        for (key, _), code in codes.items()
        if key in proof.layouts
    )
    proof.has_idle_sites = len(active) < len(possible)
    return proof
