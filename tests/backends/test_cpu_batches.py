"""The CPU's kernels for whole lists, sparse results and narrow bands."""

import pytest
import torch
from reference import Matrix, seeded_columns
from support import concatenated, integers, normal, sparse_matrix

import sjlt


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize(("k", "c"), [(24, 4), (1500, 1), (5000, 3), (2**18, 1)])
def test_a_list_gives_the_bits_of_its_concatenation(dtype, k, c):
    widths = [64] * 100 + [1, 1023, 1024, 1025, 20_000, 3]
    grads = [normal(5, width, dtype=dtype) for width in widths]
    # Beside float64, narrower tensors are widened one at a time, which changes the order of sums.
    other = dtype if dtype == torch.float64 else torch.bfloat16
    grads += [normal(5, 7, 9, dtype=dtype).mT, normal(5, 100, dtype=other)[:, ::2]]
    whole = concatenated(grads)
    expected = sjlt.project(whole, k, c, seed=1, offset=77)
    Matrix.seeded(whole.shape[1], k, c, 1, 77).project(whole).check(expected)
    for threads in (1, 7):
        torch.set_num_threads(threads)
        assert sjlt.project(grads, k, c, seed=1, offset=77).equal(expected)


def test_pieces_with_gaps_overlaps_and_long_strides():
    """Shards leave gaps, and the operator takes its offsets in any order."""
    pieces = [integers(3, 50) for _ in range(5)] + [integers(4000, 3).T, integers(3, 9)]
    offsets = [10, 100, 120, 9000, 0, 60, 4100]
    whole = torch.zeros(3, 9050)
    for piece, offset in zip(pieces, offsets, strict=True):
        whole[:, offset : offset + piece.shape[1]] += piece
    y = torch.ops.sjlt.project_list(pieces, offsets, 64, 1, 5, None)
    Matrix.seeded(9050, 64, 1, 5).project(whole).check(y)


def test_more_copies_than_are_held_at_once():
    grads = [integers(1, 600, 600).double().mT] * 7  # 20 MB
    expected = sjlt.project(concatenated(grads), 64, seed=1)
    assert sjlt.project(grads, 64, seed=1).equal(expected)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("kind", ["csr", "coo"])
@pytest.mark.parametrize(
    ("width", "k"), [(100, 64), (3000, 500), (2**21, 500)], ids=["cells", "short lines", "sorted"]
)
def test_a_sparse_result_holds_the_cells_that_terms_reach(kind, width, k):
    """Terms that cancel, and stored zeros of either sign, still give an entry."""
    rows, columns = torch.randint(5000, (40_000,)), torch.randint(100, (40_000,)) * (width // 100)
    values = torch.tensor([-1.0, 1.0, 0.0, -0.0])[torch.randint(4, rows.shape)]
    x, _ = sparse_matrix(kind, rows, columns, values, (5000, width), "cpu")
    targets, signs = seeded_columns(rows.numpy(), k, 4, 1)
    where = torch.stack([targets.flatten(), columns.repeat_interleave(4)])
    terms = (values[:, None] * signs / 2).flatten()
    expected = torch.sparse_coo_tensor(where, terms, (k, width)).coalesce().to_sparse_csr()
    for threads in (1, 7):
        torch.set_num_threads(threads)
        y = sjlt.project(x, k, 4, seed=1, dim=0, layout=torch.sparse_csr)
        for part in ("crow_indices", "col_indices", "values"):
            assert getattr(y, part)().equal(getattr(expected, part)()), part


@pytest.mark.parametrize(("d", "k", "c"), [(1, 1, 1), (100, 35, 4), (999, 32, 1), (70, 9000, 300)])
@pytest.mark.parametrize("samples", [16, 75])
def test_many_samples_in_narrow_bands(dtype, samples, d, k, c):
    x = torch.full((2, samples + 1, d + 3), torch.nan, dtype=dtype)[:, 1:, 1:-2]
    x.copy_(integers(2, samples, d))
    for offset in (0, 2**50 + 5):
        y = sjlt.project(x, k, c, seed=3, offset=offset)
        Matrix.seeded(d, k, c, 3, offset).project(x).check(y)
