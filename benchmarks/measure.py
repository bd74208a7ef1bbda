"""Checks one case's result, and then times it beside the floor and the peers."""

import functools
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from benchmarks import cases, timing
from benchmarks.cases import Case
from benchmarks.clients import dattri_projector
from benchmarks.peers import PEERS, Call
from sjlt import SJLTProjection
from sjlt._backend import plain

SUITES = {
    "forward": cases.FORWARD,
    "dtypes": cases.OTHER_DTYPES,
    "transpose": cases.TRANSPOSE,
    "columns": cases.COLUMNS,
    "sweep": cases.sweep(),
    "wide": cases.wide_sweep(),
    # Other shapes, so that the planner is not fitted to what judges it.
    "fitting": cases.tensor_core_sweep()
    + cases.narrow_sweep()
    + cases.wide_sweep(800, seed=1)
    + cases.hard_sweep()
    + cases.hard_sweep(seed=5),
    "awkward": cases.AWKWARD,
    "extra": cases.EXTRA,
    "small": cases.SMALL,
    "tables": cases.TABLES,
    "deterministic": cases.DETERMINISTIC,
    "skewed": cases.SKEWED,
    "dattri": cases.DATTRI,
    "cpu": cases.CPU,
}
SUITES_WITH_PEERS = ("forward", "columns", "awkward", "wide", "tables", "cpu")
CHECKED_COLUMNS = 2**18

Record = dict[str, Any]


def module_for(case: Case, device: str) -> SJLTProjection:
    proj = SJLTProjection(case.d, case.k, case.c, device=device, seed=0)
    if case.tables:
        proj.rand_indices.random_({"random": case.k, "one row": 1, "labels": 10}[case.tables])
    return proj


def operation(proj: SJLTProjection, case: Case) -> Call:
    if case.layout == "list":
        widths = case.list_widths
        pieces = functools.cache(lambda x: x.split(widths, 1))
        return lambda x: proj(pieces(x))
    method = proj.transpose if case.transposed else proj
    return method if case.dim == 1 else functools.partial(method, dim=case.dim)


def check(proj: SJLTProjection, case: Case, x: Tensor) -> None:
    """Compares the last sample with plain PyTorch in float64, on columns drawn from all over."""
    drawn = torch.randint(case.d, (CHECKED_COLUMNS,), device=x.device)
    columns = torch.cat([drawn, drawn.new_tensor([0, case.d - 1])]).unique()
    if proj.seed is None:
        entries = plain.table_entries(case.k, proj.rand_indices, proj.rand_signs, 0)
    else:
        entries = plain.seeded_entries(case.k, case.c, 0, proj.sizes_and_seed, 0, x.device)
    rows, signs = entries(columns)
    values = signs.double() * case.c**-0.5

    def last_sample(tensor: Tensor) -> Tensor:
        return tensor[:, -1] if case.dim == 0 else tensor[(-1,) * (tensor.dim() - 1)]

    sample = last_sample(x)
    if case.transposed:
        expected = (sample[rows] * values).sum(1)
        result = last_sample(operation(proj, case)(x))[columns]
    else:
        kept = sample[columns]
        sample.zero_()[columns] = kept
        terms = (kept[:, None] * values).flatten()
        expected = values.new_zeros(case.k).index_add_(0, rows.flatten(), terms)
        result = last_sample(operation(proj, case)(x))
        sample.normal_()  # zeros could flatter the timing
    error = float((result - expected).norm() / expected.norm())
    # One rounding of the result, and a random walk of roundings in each sum.
    sum_epsilon = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    terms = case.c if case.transposed else int(rows.flatten().bincount().max())
    bound = torch.finfo(x.dtype).eps + 2 * sum_epsilon * terms**0.5
    if not error <= bound:
        raise AssertionError(f"{case} is wrong: relative error {error:.3g}")


def measure(
    case: Case, device: str, suite: str, peers: bool = True, zeros: float = 0, span: float = 0
) -> Record:
    """Times in seconds. `zeros` is the share of the input that is set to zero, and `span` the
    length of a batch of timed calls, if not the usual one.
    """
    if case.tables == "dattri":
        proj, own_call = dattri_projector(case)
    else:
        proj = module_for(case, device)
        own_call = operation(proj, case)
    inputs = timing.rotating_inputs(case, device)
    with timing.determinism(case.deterministic):
        check(proj, case, inputs[0])
    for x in inputs if zeros else []:
        x.masked_fill_(torch.rand_like(x) < zeros, 0)

    span = span or (0.02 if device == "cuda" else 0.3)
    if suite == "small":
        floor = timing.seconds(lambda x: x + 1, inputs, span)
    else:
        floor = timing.floor_seconds(case, inputs, span)
    with timing.determinism(case.deterministic):
        times = {"sjlt": timing.seconds(own_call, inputs, span)}
    for name, set_up in PEERS.items() if peers and suite in SUITES_WITH_PEERS else []:
        if call := set_up(case, proj):
            times[name] = timing.seconds(call, inputs, min(span, 0.01))
        del call
    return {"suite": suite, **asdict(case), "floor": floor, "times": times}
