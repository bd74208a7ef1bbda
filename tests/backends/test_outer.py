"""The projection of a product that is never formed, against that of the formed one."""

import pytest
import torch
from reference import Expected, Matrix
from support import integers, normal

from sjlt import _C
from sjlt._core import matrix as core

SEED = 2**63 + 11
# Samples, tokens, height, width, k, c and offset.
CASES = {
    "one entry": (1, 1, 1, 1, 1, 1, 0),
    "aligned": (8, 1, 64, 128, 256, 1, 0),
    "uneven bands": (5, 3, 37, 53, 103, 4, 12_345),
    "bands of one row": (3, 2, 9, 7, 5, 5, 3),
    "one column": (6, 2, 700, 1, 64, 2, 63),
    "one row": (2, 1, 1, 3000, 1024, 1, 2**45 + 1000),
    "less than a tile": (7, 2, 10, 77, 262_144, 1, 262_000),
    "tall bands": (18, 2, 130, 100, 5001, 2, 2**33),
    "many tiles": (2, 1, 300, 301, 33, 1, 1000),
    "many samples": (2103, 1, 20, 33, 300, 1, 7),
    "large factors": (3, 9, 11, 1900, 1000, 3, 5),
    "nearly 64 KB of factors": (5, 4, 500, 500, 4096, 1, 0),
}


def seeded(k, c, offset=0):
    return core.Matrix(k, c, SEED - 2**64, offset=offset)


def project_outer(matrix, rows, columns, factor, sums):
    if sums is None:
        dtype = torch.promote_types(rows.dtype, torch.float32)
        sums = rows.new_zeros(len(rows), matrix.k, dtype=dtype)
    _C._add_unformed(sums, matrix, rows, columns, factor)
    return sums


def expected_for(rows, columns, matrix, factor=1, before=0):
    """Each term passes through a rounding for each token and each tile, and a few for the scale."""
    rows, columns = rows.cpu().double(), columns.cpu().double()
    d = rows.shape[2] * columns.shape[2]
    oracle = Matrix.seeded(d, matrix.k, matrix.c, SEED, matrix.offset)
    scale = factor / matrix.c**0.5
    value = oracle.signs @ (rows.mT @ columns).flatten(1).numpy().T * scale
    size = oracle.counts @ (rows.abs().mT @ columns.abs()).flatten(1).numpy().T * abs(scale)
    roundings = rows.shape[1] + oracle.counts.sum(1).max() + 4
    return torch.tensor(value.T) + before, roundings * (torch.tensor(size.T) + abs(before))


def check(result, *arguments):
    value, roundings = expected_for(*arguments)
    Expected(value, roundings * torch.finfo(result.dtype).eps).check(result)


def strided(values):
    """The same values with no stride of 1, and NaN around them."""
    samples, tokens, features = values.shape
    space = values.new_full((features + 1, samples, 2 * tokens + 1), torch.nan)
    return space[1:, :, 1::2].permute(1, 2, 0).copy_(values)


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_adds_the_projection(device, dtype, case):
    samples, tokens, height, width, *sizes = CASES[case]
    matrix = seeded(*sizes)
    rows = normal(samples, tokens, height, dtype=dtype, device=device)
    columns = normal(samples, tokens, width, dtype=dtype, device=device)
    result = project_outer(matrix, rows, columns, 1, None)
    assert result.dtype == torch.promote_types(dtype, torch.float32)
    check(result, rows, columns, matrix)
    assert project_outer(matrix, strided(rows), strided(columns), 1, None).equal(result)

    space = normal(samples + 2, matrix.k, dtype=result.dtype, device=device)
    before = space.cpu().clone()
    sums = space[1:-1]
    shared = columns[:1].expand_as(columns)
    project_outer(matrix, rows, shared, -0.3, sums)
    check(sums, rows, shared, matrix, -0.3, before[1:-1].double())
    assert space[[0, -1]].cpu().equal(before[[0, -1]])


def test_random_shapes_of_small_integers_are_exact(device):
    for _ in range(40):
        samples, tokens, height, width, k, offset = (
            int(largest ** torch.rand(())) for largest in (40, 12, 300, 300, 20_000, 2.0**50)
        )
        matrix = seeded(k + 3, 4 ** int(torch.randint(2, ())), offset)
        rows = integers(samples, tokens, height, device=device)
        columns = integers(samples, tokens, width, device=device)
        result = project_outer(matrix, rows, columns, 2, None)
        assert result.cpu().double().equal(expected_for(rows, columns, matrix, 2)[0])


def test_a_nan_reaches_only_the_sums_of_its_entries(device):
    matrix = seeded(1000, 2, 77)
    rows, columns = normal(5, 2, 30, device=device), normal(5, 2, 21, device=device)
    rows[2, 0, 0] = columns[1, 1, -1] = torch.nan
    is_nan = project_outer(matrix, rows, columns, 1, None).isnan().cpu()
    assert is_nan.equal(expected_for(rows, columns, matrix)[0].isnan())


@pytest.mark.usefixtures("restore_threads", "restore_instruction_set")
@pytest.mark.parametrize("name", _C._instruction_sets())
def test_any_instruction_set_and_threads(name, dtype):
    _C._use_instruction_set(name)
    matrix = seeded(5001, 2, 99)
    rows, columns = normal(21, 3, 50, dtype=dtype), normal(21, 3, 203, dtype=dtype)
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(project_outer(matrix, rows, columns, 1, None))
    check(results[0], rows, columns, matrix)
    assert results[0].equal(results[1])


def test_what_the_kernel_refuses():
    matrix, rows = seeded(16, 1), normal(2, 1, 8)
    tables = torch.zeros(64, 1, dtype=torch.int64), torch.ones(64, 1, dtype=torch.int8)
    huge = rows[..., :1].expand(2, 1, 2**16)
    for job in [
        (matrix._replace(tables=tables), rows, rows),
        (matrix, rows, rows.double()),
        (matrix, rows, rows.clone().requires_grad_()),
        (matrix, rows.to("meta"), rows.to("meta")),
        (matrix, rows, rows[..., :0]),
        (matrix, huge, huge),
    ]:
        with pytest.raises(ValueError, match="cannot read the factors"):
            project_outer(*job, 1, None)
    with pytest.raises(ValueError, match="same samples and tokens"):
        project_outer(matrix, rows, rows[:1], 1, None)
    with pytest.raises(ValueError, match=r"\(samples, k\) sums"):
        project_outer(matrix, rows, rows, 1, torch.zeros(2, 15))
