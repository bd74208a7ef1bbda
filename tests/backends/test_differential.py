"""Seeded random cases of every kind against the oracle. SJLT_CASES says how many."""

import math
import os
import random
from functools import partial

import pytest
import torch
from reference import Matrix
from support import DTYPES, LAYOUTS, guarded, integers, make, sparse_matrix

import sjlt
from sjlt import _C

CASES, SHARES = int(os.environ.get("SJLT_CASES", 300)), 20


@pytest.fixture(autouse=True)
def _restore_choices():
    yield
    _C._force_plan(-1)
    _C._use_instruction_set(_C._instruction_sets()[-1])


def log_uniform(draw, most):
    return round(math.exp(draw.uniform(0, math.log(most))))


def check_case(number, device):
    draw = random.Random(number)
    torch.manual_seed(number)
    k = draw.choice([log_uniform(draw, 70_000), 2 ** draw.randint(0, 16)])
    c, d = min(k, log_uniform(draw, 12)), log_uniform(draw, 100_000)
    batch = log_uniform(draw, min(600, 10**6 // max(d, k)))
    dtype, dim, layout = draw.choice(DTYPES), draw.randint(0, 1), draw.choice(LAYOUTS)
    kind = draw.choice(
        ["dense"] * 3 + ["transpose"] * 2 + ["list", "csr", "csc", "coo", "coalesced"]
    )
    _C._force_plan(draw.choice([-1, draw.randrange(1000), draw.randrange(1000)]))
    _C._use_instruction_set(draw.choice(_C._instruction_sets()))
    note = f"in case {number}: {kind}, {batch=}, {d=}, {k=}, {c=}, {dtype}, {dim=}, {layout}"

    if draw.random() < 0.3:
        project, matrix = make("tables", d, k, c, device, number)
        transpose = project.transpose
    else:
        seed, offset = draw.getrandbits(64), draw.choice([0, log_uniform(draw, 2**62)])
        matrix = Matrix.seeded(d, k, c, seed, offset)
        project = partial(sjlt.project, proj_dim=k, c=c, seed=seed, offset=offset)
        transpose = partial(sjlt.transpose, original_dim=d, c=c, seed=seed, offset=offset)

    def operand(width, dim):
        shape = (batch, width) if dim else (width, batch)
        return guarded(integers(*shape, dtype=dtype, device=device), layout)

    if kind == "dense":
        x = operand(d, dim)
        matrix.project(x, dim).check(project(x, dim=dim), note)
    elif kind == "transpose":
        y = operand(k, dim)
        matrix.transpose(y, dim).check(transpose(y, dim=dim), note)
    elif kind == "list":
        x = operand(d, 1)
        cuts = sorted(draw.randint(0, d) for _ in range(log_uniform(draw, 40)))
        pieces = [
            guarded(each, draw.choice([layout, "contiguous"])) for each in x.tensor_split(cuts, 1)
        ]
        matrix.project(x, parts=len(pieces)).check(project(pieces), note)
    else:
        shape, entries = (batch, d) if dim else (d, batch), log_uniform(draw, 50_000)
        where = [(torch.rand(entries).double() ** draw.choice([1, 6]) * n).long() for n in shape]
        # Sums of repeats must be exact, since coalescing rounds them.
        values = integers(entries, dtype=torch.float32 if kind == "coalesced" else dtype)
        index_dtype = draw.choice([torch.int32, torch.int64])
        x, dense = sparse_matrix(kind, *where, values, shape, device, index_dtype)
        y = project(x, dim=dim, layout=draw.choice([None, torch.sparse_csr]))
        matrix.project(dense, dim).check(y.cpu().to_dense(), note)


@pytest.mark.parametrize("share", range(SHARES))
def test_random_cases(device, share):
    for number in range(share, CASES, SHARES):
        check_case(number, device)
