"""Searching and scoring, against whole float64 matrices."""

import math

import hypothesis
import jobs
import numpy as np
import pytest
import torch
from hypothesis import strategies
from jobs import store_of
from support import DEVICES, normal, peak_bytes
from torch.nn.functional import normalize

from sjlt.attribution import Curvature, SketchStore, scores, self_scores
from sjlt.attribution._scoring import influence, scorer, top
from sjlt.attribution._store import products, reader, tables, writer

KINDS = ["dot", "cosine", "influence"]


@pytest.fixture
def _small_pieces(monkeypatch):
    """Shards, pieces, reads and blocks of queries all end in different places."""
    monkeypatch.setattr(writer, "SHARD_BYTES", 4400)
    monkeypatch.setattr(reader, "MIN_READ_BYTES", 1000)
    monkeypatch.setattr(tables, "MAX_ROWS", 192)
    monkeypatch.setattr(tables, "COPIED_BYTES_ON_CPU", 14_000)
    monkeypatch.setattr(tables, "COPIED_BYTES_ON_GPU", 14_000)
    monkeypatch.setattr(scorer, "MAX_QUERIES", 4)
    monkeypatch.setattr(influence, "NUMBERS_PER_PASS", 300)


@pytest.fixture(params=["kernel", "converted"])
def _products(request, monkeypatch):
    """Rows of floats meet a few queries in a kernel, and many after they are converted."""
    if request.param == "converted":
        monkeypatch.setattr(products, "MAX_KERNEL_QUERIES", -1)


def damped(rows, damping):
    """H + λI, with λ as the manual defines it."""
    (count, k), H = rows.shape, rows.T @ rows / len(rows)
    values = torch.linalg.eigvalsh(H)[-min(count, k) :]
    typical = (values + 0.01 * values.mean()).log().mean().exp() - 0.01 * values.mean()
    automatic = 0.3 * values.mean() * (1 + 0.01 * values.mean() / typical)
    automatic += 8 * min(count / k, k / count) * typical
    return H + (damping * H.diag().mean() if damping else automatic) * torch.eye(k).double()


def truth(queries, train, kind, damping=None, curvature=None):
    given = queries, train, train if curvature is None else curvature
    layers = [each if isinstance(each, dict) else {"": each} for each in given]
    left, right, basis = ([own[name].cpu().double() for name in layers[0]] for own in layers)
    if kind == "influence":
        left = [q @ damped(g, damping).inverse() for q, g in zip(left, basis, strict=True)]
    left, right = torch.cat(left, 1), torch.cat(right, 1)
    if kind == "cosine":
        left, right = normalize(left, eps=1e-300), normalize(right, eps=1e-300)
    return left @ right.T


def check(found, wanted, count):
    """The scores are rounded to float32 once, and those that are then equal come by row."""
    values, indices = wanted.float().sort(dim=1, descending=True, stable=True)
    assert torch.equal(found[1].cpu(), indices[:, :count])
    torch.testing.assert_close(found[0].cpu(), values[:, :count], rtol=2**-22, atol=1e-12)


@pytest.mark.usefixtures("_small_pieces", "_products")
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("samples", "layers"), [(1300, ""), (1300, "abc"), (7, ""), (7, "abc")])
def test_search_and_scores(tmp_path, device, stored, samples, layers):
    def sketches(count, names):
        # The spread changes along the store, so that an H for each shard would be wrong.
        scales = torch.linspace(0.2, 3, count)[:, None] ** torch.linspace(-1, 1, 12)
        own = {name: normal(count, 12) * scales for name in names or "a"}
        return own if layers else own["a"]

    store, queries = (
        store_of(tmp_path, sketches(samples, layers), stored),
        sketches(6, layers[::-1]),
    )
    moved = {k: each.to(device) for k, each in queries.items()} if layers else queries.to(device)
    for kind in KINDS:
        for count, damping in ((2, None), (3, 0.1), (250, 1e-3), (5000, 1e-3)):
            wanted = truth(queries, store[:], kind, damping)
            found = store.search(moved, count, kind, damping)
            assert found[0].device == found[1].device == device
            check(found, wanted, count)
        result = scores(moved, store, kind, damping=damping)
        torch.testing.assert_close(result, wanted.to(device, torch.float32))


@pytest.mark.parametrize("where", DEVICES)
@hypothesis.given(strategies.data())
@hypothesis.settings(max_examples=60)
def test_the_highest_of_any_tiles_with_ties(where, data):
    width = data.draw(strategies.sampled_from([1, 7, 64, 256, 333, 1500]))
    samples, count, levels = (data.draw(strategies.integers(1, high)) for high in (2000, 9, 300))
    whole = torch.randint(-levels, levels, (3, samples)).double()
    best = top.StreamingTopK(count)
    # Noise of the size that the order of a sum makes
    noisy = whole * (1 + 2**-50 * torch.randn_like(whole))
    for tile, rows in zip(noisy.split(width, 1), torch.arange(samples).split(width), strict=True):
        best.add(tile.to(where), rows.to(where))
    values, indices = best.result()
    check((values.float(), indices), whole, count)


@pytest.mark.usefixtures("_products")
def test_scores_that_float32_can_just_tell_apart(tmp_path, device):
    rows = torch.stack([torch.ones(300), torch.randperm(300) * 2.0**-23], 1)
    store, precision = store_of(tmp_path, rows), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            _, indices = store.search(torch.ones(16, 2, device=device), 5, "dot")
    finally:
        torch.set_float32_matmul_precision(precision)
    assert (indices.cpu() == rows[:, 1].topk(5).indices).all()


@pytest.mark.usefixtures("_products")
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_any_scale_gives_the_same_order(tmp_path, device, scale):
    rows, queries = normal(50, 8), normal(3, 8)
    store = store_of(tmp_path, rows * scale)
    for kind in KINDS:
        _, indices = store.search(queries.to(device) * scale, 5, kind)
        assert torch.equal(indices.cpu(), truth(queries, rows, kind).topk(5).indices)


@pytest.mark.usefixtures("_small_pieces", "_products")
@pytest.mark.parametrize("bits", [None, 1])
def test_equal_rows_come_in_order(tmp_path, device, bits):
    distinct, queries = normal(40, 300), normal(18, 300, device=device)
    store = store_of(tmp_path, distinct.repeat(26, 1)[:1001], bits=bits)
    for kind in KINDS:
        _, rows = store.search(queries, 5, kind)
        assert (rows[:, 0] < 40).all() and (rows.diff() == 40).all()
        for number in (0, 17):
            assert torch.equal(store.search(queries[number], 5, kind)[1], rows[number])


@pytest.mark.usefixtures("_small_pieces", "_products")
@pytest.mark.parametrize("kind", KINDS)
def test_the_lowest_scores_and_some_rows(tmp_path, device, kind):
    store, queries = store_of(tmp_path, normal(900, 8)), normal(5, 8, device=device)
    wanted = truth(queries, store[:], kind)
    values, rows = store.search(queries, 4, kind, largest=False)
    check((-values, rows), -wanted, 4)
    for chosen in (torch.rand(900) < 0.3, [7, -1, 7, 3], np.arange(500, 800), []):
        own = torch.full_like(wanted, -math.inf)
        own[:, chosen] = wanted[:, chosen]
        count = min(4, int(own[0].isfinite().sum()))
        check(store.search(queries, 4, kind, rows=chosen), own, count)


@pytest.mark.parametrize("kind", KINDS)
def test_one_query_and_some_layers(tmp_path, kind):
    store = store_of(tmp_path, {name: normal(30, 8) for name in "abcd"})
    for names in ("abcd", "db", "c"):
        queries = {name: store[:3][name] for name in names}
        check(store.search(queries, 5, kind), truth(queries, store[:], kind), 5)
    one, among_others = store.search(store[3], 5, kind), store.search(store[3:5], 5, kind)
    torch.testing.assert_close(one, tuple(each[0] for each in among_others))
    torch.testing.assert_close(scores(store[3], store, kind), scores(store[3:5], store, kind)[0])


@pytest.mark.usefixtures("_small_pieces")
@pytest.mark.parametrize(
    ("samples", "layers"), [(5, ""), (28, ""), (500, ""), (5, "ab"), (50, "ab")]
)
def test_curvature_and_self_scores(tmp_path, device, samples, layers):
    def sketches(count, names=layers):
        own = {name: normal(count, 32) * torch.linspace(0.1, 2, 32) for name in names or "a"}
        return own if layers else own["a"]

    store, queries = store_of(tmp_path / "train", sketches(40)), sketches(6)
    other = store_of(tmp_path / "other", sketches(samples))
    for damping in (None, 1e-4):
        for curvature in (other, other[:], None):
            rows = None if curvature is None else other[:]
            wanted = truth(queries, store[:], "influence", damping, rows)
            options = {"damping": damping, "curvature": curvature}
            check(store.search(queries, 3, "influence", device=device, **options), wanted, 3)
            torch.testing.assert_close(
                scores(queries, store[:], "influence", **options), wanted.float()
            )
            wanted = truth(store[:], store[:], "influence", damping, rows).diag().float()
            for train in (store, store[:]):
                torch.testing.assert_close(
                    self_scores(train, device=device, **options).cpu(), wanted
                )
    for kind in KINDS:
        torch.testing.assert_close(
            self_scores(other, kind), truth(other[:], other[:], kind).diag().float()
        )


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_an_h_too_large_to_be_exact(device, scale, monkeypatch):
    """Its eigenvalues after the first few are equal, so the leading directions lose nothing."""
    monkeypatch.setattr(influence, "MAX_EXACT", 16)
    monkeypatch.setattr(influence, "DIRECTIONS", 8)
    monkeypatch.setattr(influence, "NUMBERS_PER_PASS", 300)
    left, right = (torch.linalg.qr(normal(n, 40, dtype=torch.float64)).Q for n in (300, 40))
    train = left * torch.tensor([100, 70, 50, 30] + [1] * 36) @ right * scale
    queries = normal(3, 40, dtype=torch.float64, device=device) * scale
    for damping in (None, 0.01):
        wanted = truth(queries, train, "influence", damping)
        with torch.autocast(device.type):
            result = scores(queries, train, "influence", damping=damping).cpu()
        # The directions are in float32, and H's condition number is 10⁴.
        assert (result - wanted).norm() < 2**-23 * 1e4 * wanted.norm()
    with pytest.raises(ValueError, match="has no gradient"):
        scores(queries, train.requires_grad_(), "influence")


def test_queries_as_users_hold_them(tmp_path, device, dtype):
    store, queries = store_of(tmp_path, normal(20, 8)), normal(16, 3, dtype=dtype, device=device)
    view = queries.requires_grad_().T[:, ::2]
    values, indices = store.search(view)
    assert values.dtype == torch.promote_types(dtype, torch.float32)
    check((values.float(), indices), truth(view.detach(), store[:], "cosine"), 10)
    for kind in KINDS:
        assert store.search(view[:0], kind=kind)[1].shape == (0, 10)
        assert scores(view, view[:0], kind).shape == (3, 0)
        assert not store.search(torch.zeros_like(view), kind=kind)[0].any()


def test_row_numbers_from_numpy(tmp_path):
    store, rows = jobs.run(tmp_path), jobs.expected(23)
    assert torch.equal(store[np.arange(3)[::-1]], rows[[2, 1, 0]])
    assert torch.equal(store[np.uint64(3)], rows[3])
    with pytest.raises(TypeError, match="complex"):
        store[np.array([1j])]


def test_h_is_fitted_once(tmp_path, device, monkeypatch):
    store, passes = store_of(tmp_path, normal(30, 4)), []
    pieces = reader.Reader.pieces
    monkeypatch.setattr(reader.Reader, "pieces", lambda *own: passes.append(1) or pieces(*own))
    queries = normal(2, 4, device=device)
    store.search(queries, kind="influence")
    assert len(passes) == 2
    store.search(queries.cpu(), kind="influence", damping=3)
    scores(queries, store, "influence")
    assert len(passes) == 4


@pytest.mark.usefixtures("_small_pieces")
def test_queries_from_another_store(tmp_path, device):
    store = store_of(tmp_path / "train", normal(40, 8))
    queries = store_of(tmp_path / "queries", normal(9, 8), torch.bfloat16)
    for kind in KINDS:
        wanted = truth(queries[:], store[:], kind)
        found = store.search(queries, 3, kind, device=device)
        assert found[0].device == device
        check(found, wanted, 3)
        for train in (store, store[:]):
            torch.testing.assert_close(scores(queries, train, kind), wanted.float())


def test_the_settings_of_two_stores_are_compared(tmp_path):
    store, model = jobs.run(tmp_path / "train"), jobs.linear()
    with pytest.warns(UserWarning, match="has taken no step"):
        adam = {"optimizer": torch.optim.Adam(model.parameters())}
        steps = jobs.run(tmp_path / "steps", 5, model=model, sketching=adam)
    assert steps.search(store)[1].shape == (23, 5)
    model.weight.data += 1
    for message, change in [
        ("seed is 1, not 5", {"sketching": {"seed": 1}}),
        ("the weights differ", {"model": model}),
    ]:
        queries = jobs.run(tmp_path / message, **change)
        for call in (store.search, lambda own: scores(own, store)):
            with pytest.raises(ValueError, match=f"For the queries, {message}"):
                call(queries)


@pytest.mark.usefixtures("_products")
@pytest.mark.parametrize(("samples", "per_pass"), [(6, 1000), (6, 1), (60, 1000), (60, 1)])
@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_are_not_finite(tmp_path, device, kind, samples, per_pass, monkeypatch):
    monkeypatch.setattr(influence, "NUMBERS_PER_PASS", per_pass)
    rows = {name: normal(samples, 8) for name in "ab"}
    queries = {name: normal(3, 8, device=device) for name in "ab"}
    rows["a"][1, 2], rows["b"][4, 0] = math.nan, math.inf
    is_kept = ~torch.isin(torch.arange(samples), torch.tensor([1, 4]))
    wanted = torch.full((3, samples), -math.inf, dtype=torch.float64)
    wanted[:, is_kept] = truth(queries, {name: each[is_kept] for name, each in rows.items()}, kind)
    with pytest.warns(UserWarning, match="sample 1 holds a NaN"):
        store = store_of(tmp_path, rows)
    with pytest.warns(UserWarning, match="is left out: rows 1, 4$") as caught:
        check(store.search(queries, samples, kind), wanted, samples - 2)
    with pytest.warns(UserWarning, match="is left out: row 4$"):
        check(store.search(queries, 2, kind, rows=torch.arange(samples) != 1), wanted, 2)
    with pytest.warns(UserWarning, match="scores -inf: rows 1, 4$"):
        assert torch.equal(self_scores(store, kind).isfinite(), is_kept)
    assert [each.filename for each in caught] == [__file__]
    for train in (rows, store):
        with pytest.warns(UserWarning, match="scores -inf: rows 1, 4$"):
            torch.testing.assert_close(scores(queries, train, kind).cpu(), wanted.float())


@pytest.mark.parametrize("samples", [3, 7])
@pytest.mark.parametrize("kind", KINDS)
def test_scores_have_gradients(kind, samples, monkeypatch):
    monkeypatch.setattr(products, "NUMBERS_AT_ONCE", 1)
    both = [normal(count, 4, dtype=torch.float64).requires_grad_() for count in (2, samples)]
    assert torch.autograd.gradcheck(lambda *own: scores(*own, kind), both, fast_mode=True)


@pytest.mark.parametrize("factor", [0, 1])
def test_the_gradient_of_influence_with_a_zero_or_repeated_sketch(factor):
    queries, train = (normal(3, 5, dtype=torch.float64) for _ in range(2))
    train[1] = factor * train[0]
    both = queries.requires_grad_(), train.requires_grad_()
    assert torch.autograd.gradcheck(lambda *own: scores(*own, "influence"), both, fast_mode=True)


@pytest.mark.parametrize("kind", KINDS)
def test_scores_under_vmap_and_in_one_graph(kind):
    queries, train = normal(2, 3, 4), normal(2, 5, 4)
    wanted = torch.stack([truth(each, train[0], kind) for each in queries]).float()
    torch.testing.assert_close(torch.vmap(scores, (0, None))(queries, train[0], kind=kind), wanted)
    if kind != "influence":  # its fit reads values
        compiled = torch.compile(scores, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(queries[0], train[0], kind), wanted[0])
        wanted[1] = truth(queries[1], train[1], kind)
        torch.testing.assert_close(torch.vmap(scores)(queries, train, kind=kind), wanted)
        assert scores(queries[0].to("meta"), train[0].to("meta"), kind).shape == (3, 5)


@pytest.mark.parametrize("kind", KINDS)
def test_scores_take_their_result_and_a_bounded_piece(device, kind, monkeypatch):
    monkeypatch.setattr(scorer, "SCORES_ON_GPU", scorer.SCORES_ON_CPU)
    queries, train = normal(200, 8, device=device), normal(200_000, 8)
    scores(queries, train[:9], kind)  # cuBLAS and cuSOLVER take their workspaces
    assert 160e6 <= peak_bytes(lambda: scores(queries, train, kind), device) < 160e6 + 50e6


def test_the_memory_of_a_search_does_not_follow_the_store(tmp_path, device, monkeypatch):
    monkeypatch.setattr(tables, "COPIED_BYTES_ON_CPU", 2**14)
    monkeypatch.setattr(tables, "COPIED_BYTES_ON_GPU", 2**14)
    queries, peaks = normal(200, 4, device=device), []
    for samples in (10_240, 40_960):
        store = store_of(tmp_path / str(samples), normal(samples, 4))
        store.search(queries)
        peaks.append(peak_bytes(lambda store=store: store.search(queries), device))
    assert peaks[0] <= peaks[1] < 1.05 * peaks[0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"queries": torch.ones(2, 5)}, ValueError, r"but are \[2, 5\] and \[23, 4\]"),
        ({"queries": torch.ones(1, 2, 4)}, ValueError, r"must be \(samples, k\).* \[1, 2, 4\]"),
        ({"rows": [23]}, IndexError, "there is no row 23"),
        ({"curvature": torch.ones(2, 4)}, ValueError, "only for kind='influence'"),
        ({"curvature": torch.ones(2, 5), "kind": "influence"}, ValueError, "the same k"),
        ({"curvature": torch.ones(0, 4), "kind": "influence"}, ValueError, "is empty"),
        ({"queries": {"a": torch.ones(2, 4)}}, ValueError, "the same layers"),
        ({"queries": torch.ones(2, 4).numpy()}, TypeError, "but is ndarray"),
        ({"queries": torch.eye(4).log()}, ValueError, "must be finite, but row 0"),
        ({"top": 0}, ValueError, "top must be at least 1"),
        ({"kind": "l2"}, ValueError, "but is 'l2'"),
        ({"damping": -1}, ValueError, "damping must be positive"),
    ],
)
def test_bad_arguments(tmp_path, arguments, error, message):
    jobs.run(tmp_path)
    with pytest.raises(error, match=message):
        SketchStore(tmp_path).search(**{"queries": torch.ones(2, 4)} | arguments)


@pytest.mark.parametrize("damping", [None, 0.1])
@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize("slope", [0.25, 0.5, 0.75, 1.0])
def test_one_row_more_than_the_exact_h_allows(device, monkeypatch, damping, is_own, slope):
    monkeypatch.setattr(influence, "MAX_EXACT", 272)
    monkeypatch.setattr(influence, "DIRECTIONS", 17)
    spread = torch.arange(1, 16 * 272 + 1) ** -slope
    rows, others, queries = (normal(count, len(spread)) * spread for count in (273, 50, 20))
    results = []
    for source in (rows[:-1].to(device), rows.to(device)):
        train = source if is_own else others
        found = scores(queries.to(device), train, "influence", damping=damping, curvature=source)
        results.append(found[:, :272].flatten())
    is_flat = slope == 0.25
    # A small damping weighs the directions that were left out most unequally.
    allowed = 0.2 if damping is None or is_flat else 0.45
    assert abs(results[1].norm() / results[0].norm() - 1) < allowed
    assert torch.cosine_similarity(*results, 0) > (0.9 if damping is None or is_flat else 0.5)


@pytest.mark.parametrize("source", ["few rows", "repeated rows", "a Curvature"])
def test_a_tiny_damping_is_right_or_an_error(device, source):
    distinct, queries = normal(20, 64, dtype=torch.float64), normal(3, 64, dtype=torch.float64)
    train = (distinct.repeat(5, 1) if source == "repeated rows" else distinct).to(device)
    options = {"curvature": Curvature(train)} if source == "a Curvature" else {}
    wanted = 20 * queries @ torch.linalg.pinv(distinct)  # the limit for no damping
    refused = []
    for exponent in (6, 8, 9, 10, 11, 12, 14, 16, 30, 300):
        try:
            found = scores(queries.to(device), train, "influence", damping=10**-exponent, **options)
        except ValueError as error:
            assert "is too small for this H" in str(error)
            refused.append(exponent)
        else:
            assert (found[:, :20].cpu() - wanted).norm() < 1e-3 * wanted.norm()
    assert 8 < min(refused) < 16


def test_a_tiny_damping_with_an_h_that_has_an_inverse(device):
    train, queries = normal(200, 16, device=device), normal(3, 16, device=device)
    wanted = truth(queries, train, "influence", 1e-16).float()
    torch.testing.assert_close(scores(queries, train, "influence", damping=1e-16).cpu(), wanted)


def test_the_memory_to_fit_h_on_a_few_long_rows(monkeypatch):
    """It is 1,100 rows of 65,536, with all sizes divided by 16."""
    monkeypatch.setattr(influence, "NUMBERS_PER_PASS", influence.NUMBERS_PER_PASS // 16)
    monkeypatch.setattr(products, "NUMBERS_AT_ONCE", products.NUMBERS_AT_ONCE // 16)
    train = normal(275, 16_384)
    assert peak_bytes(lambda: scores(train[0], train, "influence"), train.device) < 400e6 / 16


def test_the_memory_to_search_a_small_store_by_itself(tmp_path, monkeypatch):
    """In float64, its rows take 64 times their bytes in 1 bit."""
    monkeypatch.setattr(scorer, "MIN_QUERY_NUMBERS", scorer.MIN_QUERY_NUMBERS // 64)
    rows = normal(1500, 1024)
    store = store_of(tmp_path, rows, bits=1)
    assert peak_bytes(lambda: store.search(store), rows.device) < 2 * rows.nbytes


@pytest.mark.parametrize(
    "form", [{"dtype": torch.float16}, {"dtype": torch.bfloat16}, {"bits": 1}], ids=str
)
def test_float16_accumulation_changes_no_search(tmp_path, device, form):
    if not hasattr(torch._C, "_get_cublas_allow_fp16_accumulation"):
        pytest.skip("this PyTorch has no such setting")
    store, queries = store_of(tmp_path, normal(300, 64), **form), normal(20, 64, device=device)
    wanted = [store.search(queries, 5, kind) for kind in KINDS]
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        for searched in (SketchStore(tmp_path), store.to(device)):
            found = [searched.search(queries, 5, kind) for kind in KINDS]
            torch.testing.assert_close(found, wanted)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize("count", [1, 5, 700])
def test_each_way_to_choose_the_highest_gives_the_same(count):
    """Without a GPU, this is the only test of the ways that it takes."""
    values = torch.tensor([-math.inf, -1e300, -1, -0.0, 0, 1e-320, 1, 1 + 2**-30, 2], dtype=float)
    tile = values[torch.randint(9, (4, 700))]
    tile[0] = -math.inf
    tile[1] = torch.arange(700)
    wanted = top._keys(tile).topk(count).indices
    assert torch.equal(top._best_places(tile, count), wanted)
    kept = top._places_in_best_groups(tile, min(count, 21))
    assert (wanted[..., None] == kept[:, None]).any(2).all()
