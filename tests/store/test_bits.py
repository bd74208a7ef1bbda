"""Stores in 1, 2 and 4 bits."""

import hashlib
import json
import math

import jobs
import numpy as np
import pytest
import safetensors.torch
import torch
from jobs import store_of
from support import normal
from test_search import KINDS, _products, _small_pieces, truth  # noqa: F401 (fixtures)

from sjlt.attribution import scores, self_scores
from sjlt.attribution._store import digits, packed, rotation
from sjlt.attribution._store.pieces import Queries

# The variance that each quantiser adds to a standard normal variable, once it is unbiased.
NOISE = {1: math.pi / 2 - 1, 2: 0.135, 4: 0.0117}


def decoded(path):
    """As docs/store-format.md says, in NumPy."""
    manifest = json.loads((path / "manifest.json").read_text())
    k, bits = manifest["settings"]["proj_dim"], manifest["bits"]
    basis = safetensors.torch.load_file(path / "basis.safetensors")["basis"].double().numpy()
    shards = [safetensors.torch.load_file(each) for each in sorted(path.glob("0*.safetensors"))]
    data = torch.cat([each["sketches"][:, 0] for each in shards])
    scales = data[:, 8:12].contiguous().numpy().view("<f4")
    weights = data.view(torch.bfloat16)[:, 8 : 8 + len(basis)].double().numpy()
    digits = np.unpackbits(data[:, 16 + 2 * len(basis) :].numpy(), 1, k * bits, "little")
    levels = 2 * (digits.reshape(-1, k, bits) @ 2.0 ** np.arange(bits)) + 1 - 2**bits
    angles = 2 * np.pi * np.outer(np.arange(k), np.arange(k)) / k
    stream = np.frombuffer(hashlib.shake_128(b"sjlt").digest(k), np.uint8)
    signs = 1 - 2.0 * np.unpackbits(stream, count=k, bitorder="little")
    rotated = scales * levels + weights @ basis
    return torch.tensor(rotated @ (np.cos(angles) + np.sin(angles)) * signs / k**0.5)


@pytest.mark.usefixtures("_small_pieces", "_products")
@pytest.mark.parametrize(("bits", "k"), [(1, 37), (2, 64), (4, 21), (1, 3), (2, 1), (4, 2)])
def test_scores_are_those_of_the_stored_rows(tmp_path, device, bits, k):
    sketches = normal(700, k) * torch.linspace(0.1, 3, k)
    store = store_of(tmp_path, sketches, bits=bits)
    norms, others = sketches.double().norm(dim=1), normal(90, k)
    rows, queries = decoded(tmp_path), normal(6, k, device=device)
    assert store[5].dtype == torch.float32
    torch.testing.assert_close(store[:], rows.float())
    for kind in KINDS:
        options = {"curvature": others} if kind == "influence" else {}
        wanted = truth(queries, rows, kind, **options)
        bound = 1 if kind == "cosine" else math.inf
        if kind == "cosine":
            wanted *= rows.norm(dim=1) / norms
        shown = wanted.clamp(-bound, bound).float()
        torch.testing.assert_close(scores(queries, store, kind, **options).cpu(), shown)
        values, found = (each.cpu() for each in store.search(queries, 4, kind, **options))
        torch.testing.assert_close(values, shown.topk(4).values)
        torch.testing.assert_close(wanted.gather(1, found).float(), wanted.topk(4).values.float())
    torch.testing.assert_close(self_scores(store, "dot"), (norms**2).float())
    assert (self_scores(store, "cosine") == 1).all()
    own = truth(sketches, sketches, "influence", curvature=others).diag()
    assert abs(self_scores(store, curvature=others).sum() / own.sum() - 1) < 0.05


@pytest.mark.usefixtures("_small_pieces", "_products")
def test_influence_with_fewer_rows_than_k(tmp_path, device):
    store = store_of(tmp_path, normal(70, 300), bits=2).to(device)
    rows, queries = decoded(tmp_path), normal(6, 300)
    for damping in (None, 1e-6):
        wanted = truth(queries, rows, "influence", damping)
        found = scores(queries, store, "influence", damping=damping, curvature=rows)
        torch.testing.assert_close(found, wanted.float())
    # With next to no damping, each row alone explains its direction, whatever its noise.
    own = scores(rows, store, "influence", damping=1e-6).diag().cpu()
    assert ((own > 70 * (1 - 1e-3)) & (own < 70 * 2)).all()
    own = self_scores(store, damping=1e-6).cpu()
    torch.testing.assert_close(own, torch.full((70,), 70.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize(("k", "digit_count"), [(1001, 3), (70_001, 2)])
def test_the_error_of_fixed_point(device, bits, k, digit_count):
    """A query's scores are within float32's rounding of ‖q‖‖g‖, whichever others come with it."""
    rows = normal(40, k, device=device)
    quantizer = packed.Quantizer(packed.leading_directions(rows[:5], 3), bits, 3)
    piece = packed.PackedPiece(quantizer.pack(rows), quantizer)
    stored = piece.values()
    spike = rotation.rotated(torch.eye(1, k, dtype=torch.float64, device=device), inverse=True)
    noise = normal(4, k, dtype=torch.float64, device=device)
    queries = torch.cat([noise * 1e-30, stored[8:11], spike + noise[:1] / k, 0 * spike])
    found, _ = piece.products_and_norms(Queries(queries))
    sizes = queries.norm(dim=1).outer(stored.norm(dim=1))
    assert ((found - queries @ stored.T).abs() <= 5 * digits.MAX_ERROR * sizes).all()

    alone = Queries(queries[:1])
    torch.testing.assert_close(piece.products_and_norms(alone)[0], found[:1], rtol=1e-9, atol=0)
    assert alone.prepared.rotated.digit_count == digit_count


def test_queries_with_gradients_or_under_vmap(tmp_path, device):
    store, queries = store_of(tmp_path, normal(30, 24), bits=2), normal(2, 3, 24, device=device)
    rows = decoded(tmp_path).to(device, torch.float32)
    torch.testing.assert_close(
        torch.vmap(lambda own: scores(own, store))(queries), queries @ rows.T
    )
    query = queries[0, 0].requires_grad_()
    (gradient,) = torch.autograd.grad(scores(query, store).sum(), query)
    torch.testing.assert_close(gradient, rows.sum(0))


def test_a_query_that_is_not_finite_spoils_only_its_own_scores(tmp_path, device):
    store, queries = store_of(tmp_path, normal(30, 24), bits=1), normal(3, 24, device=device)
    queries[0, 5], queries[2, 0] = math.inf, math.nan
    assert scores(queries, store).isfinite().sum(1).tolist() == [0, 30, 0]


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_error_follows_what_the_leading_directions_leave(device, bits, scale):
    """The rest is sparse, and the rows are sorted by the strong direction that they have."""
    k, directions = 1024, torch.linalg.qr(normal(1024, 10)).Q.T
    rest = normal(2000, k) * (torch.rand(2000, k) < 0.05)
    rows = ((directions.repeat_interleave(200, 0) * 100 + rest) * scale).to(device)
    quantizer = packed.Quantizer(packed.leading_directions(rows[::4], 10), bits, 3)
    errors = packed.PackedPiece(quantizer.pack(rows), quantizer).values().cpu() - rows.cpu()
    assert (errors / scale).square().sum() < 1.1 * NOISE[bits] * rest.square().sum()
    assert abs((errors / scale * rest).sum()) < 0.02 * rest.square().sum()  # so it is unbiased


def test_the_basis_is_fitted_on_the_whole_of_sorted_data(tmp_path):
    rows = torch.eye(64)[:8].repeat_interleave(300, 0) * 100 + normal(2400, 64)
    errors = store_of(tmp_path, rows, bits=1)[:] - rows
    assert errors.norm(dim=1).max() < 12


def test_rows_of_zeros_and_of_nans(tmp_path):
    rows = normal(9, 16)
    rows[2], rows[4, 1] = 0, torch.inf
    with pytest.warns(UserWarning, match="sample 4 holds a NaN"):
        store = store_of(tmp_path, rows, bits=2)
    assert not store[2].any() and store[:].isfinite().all(1).tolist() == [n != 4 for n in range(9)]
    with pytest.warns(UserWarning, match="is left out: row 4"):
        assert store.search(rows[:1])[1].shape == (1, 8)


def test_the_size_and_resuming(tmp_path, device):
    options = {"bits": 1, "sketching": {"proj_dim": 8192}, "model": jobs.linear(device)}
    rows = jobs.run(tmp_path, 300, 100, **options)[:]
    (shard,) = tmp_path.glob("0*.safetensors")
    assert shard.stat().st_size < 300 * (8192 // 8 + 512 + 112)
    shard.unlink()
    torch.testing.assert_close(jobs.run(tmp_path, 300, 7, **options)[:], rows, atol=0.1, rtol=0)


def test_bits_are_not_for_layers(tmp_path):
    with pytest.raises(ValueError, match="per_layer=True"):
        jobs.run(tmp_path / "a", bits=1, sketching={"per_layer": True})
    assert not (tmp_path / "a").exists()
