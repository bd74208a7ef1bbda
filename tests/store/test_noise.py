"""A sample scores the same in any packed folder, however much noise its rounding added there."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from jobs import store_of
from support import normal
from test_search import truth

from sjlt.attribution import Curvature, SketchStore, scores, self_scores
from sjlt.attribution._store import packed

K = 768
SHARED = 40  # samples, which the basis of their own folder holds with almost no noise
MANY = 400


def gradients(count, k=K):
    """A few strong directions, and a rest that no basis holds."""
    strong = torch.randn(8, k, generator=torch.Generator().manual_seed(1))
    return normal(count, k) + normal(count, 8) @ strong / 4


def folders(path, rows, bits):
    store_of(path / "few", rows[:SHARED], bits=bits)
    many = store_of(path / "many", rows, bits=bits)
    return SketchStore([path / "few", path / "many"]), many


def assert_alike(found, wanted, on_average=0.02, each=0.05):
    ratios = found.cpu() / wanted.cpu()
    assert abs(ratios.mean() - 1) < on_average
    assert ratios.std() < each


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_the_same_samples_in_a_small_and_a_large_folder(tmp_path, device, bits):
    rows = gradients(MANY)
    both, _ = folders(tmp_path, rows, bits)
    both = both.to(device)
    wanted = torch.cat([rows[:SHARED], rows])
    for kind in ("dot", "cosine"):
        own = truth(wanted, wanted, kind).diag()
        assert_alike(scores(wanted, both, kind).diag(), own, 0.002, 0.002)
        assert_alike(self_scores(both, kind), own, 1e-6, 1e-6)
    values, found = both.search(rows[:SHARED], 2)
    assert (values > 0.99).all() and (values <= 1).all()
    assert torch.equal(found.sort().values.cpu(), torch.arange(2 * SHARED).view(2, -1).T)
    for source in (gradients(200), gradients(900), rows):
        own = truth(wanted, wanted, "influence", curvature=source).diag()
        assert_alike(self_scores(both, curvature=source), own)
    fitted = Curvature(rows, directions=50)
    assert_alike(self_scores(both, curvature=fitted), self_scores(wanted, curvature=fitted))


@pytest.mark.parametrize(("k", "count"), [(4104, 300), (K, MANY), (256, 700)])
def test_with_h_from_the_packed_rows_themselves(tmp_path, device, k, count):
    rows = gradients(count, k)
    both, many = folders(tmp_path, rows, 1)
    queries = rows[:SHARED].to(device)
    for source in (None, many):
        own = self_scores(both, curvature=source, device=device)
        assert_alike(own[SHARED : 2 * SHARED], own[:SHARED], 0.03)
        found = scores(queries, both, "influence", curvature=source)
        assert_alike(found.diagonal(SHARED), found.diagonal(), 0.03)
    Curvature(many, directions=100, device=device).save(tmp_path / "curvature")
    own = self_scores(both, curvature=Curvature.load(tmp_path / "curvature"), device=device)
    assert_alike(own[SHARED : 2 * SHARED], own[:SHARED], 0.03)


def test_the_rows_that_fitted_the_basis(tmp_path, device):
    """They have the least noise. H's noise may scale all scores, but must not set these apart."""
    rows = gradients(700, 1536)
    store = store_of(tmp_path, rows, bits=1).to(device)
    order = (store[:] - rows).norm(dim=1).argsort()
    least, most = order[:100], order[-100:]
    wanted = truth(rows, rows, "influence").diag()
    for own in (
        self_scores(store),
        self_scores(store, curvature=store[:]),
        scores(rows, store, "influence").diag(),
    ):
        ratios = own.cpu() / wanted
        assert abs(ratios[least].mean() / ratios[most].mean() - 1) < 0.03


def test_large_rows_and_repeated_ones_keep_their_high_scores(tmp_path, device):
    """Their noise exceeds λ, and equal rows have equal noise."""
    rows = gradients(MANY, 2048)
    rows[-6:] *= 10
    rows[-2:] = rows[-3]
    store = store_of(tmp_path, rows, bits=1).to(device)
    wanted = truth(rows[-6:], rows, "influence")[:, -6:].diag()
    for own in (self_scores(store)[-6:], scores(rows[-6:], store, "influence")[:, -6:].diag()):
        assert ((own.cpu() / wanted).log2().abs() < 1).all()


def test_a_store_as_the_queries(tmp_path, device):
    rows = gradients(MANY)
    rows[1::2] = 0.3 * rows[::2] + rows[1::2]
    store = store_of(tmp_path, rows, bits=1).to(device)
    values, found = store.search(store, 1)
    assert torch.equal(found[:, 0].cpu(), torch.arange(MANY)) and (values == 1).all()
    pairs = scores(store, store, "cosine").diagonal(1)[::2].mean()
    assert abs(pairs / truth(rows, rows, "cosine").diagonal(1)[::2].mean() - 1) < 0.03


@pytest.mark.parametrize("bits", [1, 2, 4])
@pytest.mark.parametrize(("store_format", "tolerance"), [(2, 0.1), (3, 0.005)])
def test_the_norm_and_the_noise_of_a_row(device, bits, store_format, tolerance):
    rows = gradients(200, 4096).to(device)
    quantizer = packed.Quantizer(packed.leading_directions(rows[::2], 50), bits, store_format)
    piece = packed.PackedPiece(quantizer.pack(rows), quantizer)
    errors = (piece.values() - rows).square().sum(1)
    assert_alike(piece.noise(), errors, tolerance, tolerance)
    assert_alike(piece.norms(), rows.norm(dim=1), tolerance / 10, tolerance / 10)


def test_a_frozen_store_of_format_2_is_corrected():
    """As docs/store-format.md says. It has 3 directions, and k is 12."""
    path = Path(__file__).parents[1] / "store_format2" / "bits1"
    shards = [safetensors.torch.load_file(each) for each in sorted(path.glob("0*.safetensors"))]
    scales = torch.cat([each["sketches"][:, 0] for each in shards]).view(torch.float32)[:, 2]
    store = SketchStore(path)
    noise = 12 * scales**2 * (1 - 3 / 12) * (1 - 2 / torch.pi)
    torch.testing.assert_close(self_scores(store, "dot"), store[:].square().sum(1) - noise)
