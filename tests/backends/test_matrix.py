"""Format 1 of the seeded matrix. Stored projections depend on it: never change an answer here."""

import hashlib

import pytest
import torch
from reference import Matrix, seeded_tables

import sjlt
from sjlt import SJLTProjection

KNOWN_COLUMNS = [
    (0, 128, 1, 0, {83: 1}),
    (0, 128, 4, 1023, {5: 1, 42: -1, 68: -1, 119: -1}),
    (7, 50, 3, 12345, {11: -1, 19: -1, 35: 1}),
    (42, 4096, 2, 2**40 + 5, {565: -1, 2709: -1}),
    (2**64 - 1, 262144, 1, 7_000_000_000, {182747: 1}),
]


@pytest.mark.parametrize(("seed", "k", "c", "column", "entries"), KNOWN_COLUMNS)
def test_known_columns(device, dtype, seed, k, c, column, entries):
    y = sjlt.project(torch.ones(1, dtype=dtype, device=device), k, c, seed=seed, offset=column)
    assert {row: y[row].sign().item() for row in y.nonzero().flatten().tolist()} == entries

    rows, signs = seeded_tables(1, k, c, seed, column)
    assert dict(zip(rows[0].tolist(), signs[0].tolist(), strict=True)) == entries


def test_known_digest_of_many_columns(device):
    proj = SJLTProjection(100_000, 1000, 3, device=device, seed=2026)
    signed_rows = ((proj.rand_indices + 1) * proj.rand_signs).cpu().numpy().astype("<i8")
    assert (
        hashlib.sha256(signed_rows.tobytes()).hexdigest()[:32] == "4b134d208634887ded1f32b1a339b0fd"
    )


@pytest.mark.parametrize(("k", "c"), [(1, 1), (16, 1), (50, 3), (64, 64), (128, 4), (513, 17)])
def test_every_path_equals_the_reference_entry_for_entry(device, k, c):
    d = 1100
    proj = SJLTProjection(d, k, c, device=device, seed=3)
    expected = Matrix.seeded(d, k, c, 3).dense(device)
    eye = torch.eye(d, dtype=torch.float64, device=device)
    for matrix in (
        proj(eye).T,
        proj(eye, dim=0),
        proj.transpose(eye[:k, :k]),
        proj.transpose(eye[:k, :k], dim=0).T,
        proj.to_dense(torch.float64),
        proj.to_sparse(torch.float64).to_dense(),
    ):
        torch.testing.assert_close(matrix, expected, rtol=2**-52, atol=0)
    assert (expected.count_nonzero(0) == c).all()
    torch.testing.assert_close(proj(eye).norm(dim=1), eye.diag(), rtol=c * 2**-52, atol=0)


def test_negative_seeds_count_modulo_2_to_the_64(device):
    x = torch.randn(3, 500, device=device)
    for seed in (-1, -(2**63), -(2**70) - 5):
        assert sjlt.project(x, 32, 2, seed=seed).equal(sjlt.project(x, 32, 2, seed=seed % 2**64))
        assert SJLTProjection(500, 32, device=device, seed=seed).seed == seed % 2**64


def test_the_last_columns_of_the_format(device):
    x = torch.randn(2, 700, device=device)
    offset = 2**63 - 700
    matrix = Matrix.seeded(700, 50, 3, 1, offset)
    y = sjlt.project(x, 50, 3, seed=1, offset=offset)
    matrix.project(x).check(y)
    matrix.transpose(y).check(sjlt.transpose(y, 700, 3, seed=1, offset=offset))
