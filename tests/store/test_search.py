"""Searching and scoring, against whole float64 matrices."""

import math

import hypothesis
import jobs
import numpy as np
import pytest
import torch
from hypothesis import strategies
from jobs import store_of
from support import normal, peak_bytes
from torch.nn.functional import normalize

from sjlt.attribution import SketchStore, _scores, scores
from sjlt.attribution._scoring import influence, scorer, top
from sjlt.attribution._store import reader, writer

KINDS = ["dot", "cosine", "influence"]


@pytest.fixture
def _small_pieces(monkeypatch):
    """Shards, pieces, reads and blocks of queries all end in different places."""
    monkeypatch.setattr(writer, "SHARD_BYTES", 4400)
    monkeypatch.setattr(reader, "MIN_READ_BYTES", 1000)
    monkeypatch.setattr(scorer, "MAX_ROWS", 192)
    monkeypatch.setattr(scorer, "MAX_QUERIES", 4)
    monkeypatch.setattr(influence, "NUMBERS_PER_PASS", 300)


def truth(queries, train, kind, damping=0.1):
    layers = [each if isinstance(each, dict) else {"": each} for each in (queries, train)]
    left, right = ([own[name].cpu().double() for name in layers[1]] for own in layers)
    if kind == "influence":
        moments = [g.T @ g / len(g) for g in right]
        damped = [H + damping * H.diag().mean() * torch.eye(len(H)).double() for H in moments]
        left = [q @ H.inverse() for q, H in zip(left, damped, strict=True)]
    left, right = torch.cat(left, 1), torch.cat(right, 1)
    if kind == "cosine":
        left, right = normalize(left, eps=1e-300), normalize(right, eps=1e-300)
    return left @ right.T


def check(found, wanted, count):
    """The scores are rounded to float32 once. Only float64's rounding could change the order."""
    values, indices = wanted.sort(dim=1, descending=True, stable=True)
    assert torch.equal(found[1].cpu(), indices[:, :count])
    torch.testing.assert_close(found[0].cpu(), values[:, :count].float(), rtol=2**-22, atol=1e-12)


@pytest.mark.usefixtures("_small_pieces")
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
        for count, damping in ((2, 0.1), (250, 1e-3), (5000, 1e-3)):
            wanted = truth(queries, store[:], kind, damping)
            found = store.search(moved, count, kind, damping)
            assert found[0].device == found[1].device == device
            check(found, wanted, count)
        result = scores(moved, store, kind, damping=damping)
        torch.testing.assert_close(result, wanted.to(device, torch.float32))


@hypothesis.given(strategies.data())
@hypothesis.settings(max_examples=60)
def test_the_highest_of_any_tiles_with_ties(data):
    width = data.draw(strategies.sampled_from([1, 7, 64, 256, 320]))
    samples, count, levels = (data.draw(strategies.integers(1, high)) for high in (700, 9, 300))
    whole = torch.randint(levels, (3, samples)).double()
    starts = range(0, samples, width)
    tiles = ((slice(start, None), whole[:, start : start + width]) for start in starts)
    values, indices = top.highest(tiles, count)
    check((values.float(), indices), whole, count)


def test_scores_that_float32_cannot_tell_apart(tmp_path, device):
    rows = torch.stack([torch.ones(300), torch.randperm(300) * 2.0**-40], 1)
    store, precision = store_of(tmp_path, rows), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            _, indices = store.search(torch.ones(64, 2, device=device), 5, "dot")
    finally:
        torch.set_float32_matmul_precision(precision)
    assert (indices.cpu() == rows[:, 1].topk(5).indices).all()


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_any_scale_gives_the_same_order(tmp_path, device, scale):
    rows, queries = normal(50, 8), normal(3, 8)
    store = store_of(tmp_path, rows * scale)
    for kind in KINDS:
        _, indices = store.search(queries.to(device) * scale, 5, kind)
        assert torch.equal(indices.cpu(), truth(queries, rows, kind).topk(5).indices)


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
    with torch.inference_mode():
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
    assert [each.filename for each in caught] == [__file__]
    for train in (rows, store):
        with pytest.warns(UserWarning, match="scores -inf: rows 1, 4$"):
            torch.testing.assert_close(scores(queries, train, kind).cpu(), wanted.float())


@pytest.mark.parametrize("samples", [3, 7])
@pytest.mark.parametrize("kind", KINDS)
def test_scores_have_gradients(kind, samples, monkeypatch):
    monkeypatch.setattr(_scores, "NUMBERS_PER_PIECE", 1)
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
def test_scores_take_their_result_and_a_bounded_piece(device, kind):
    queries, train = normal(200, 8, device=device), normal(200_000, 8)
    scores(queries, train[:9], kind)  # cuBLAS and cuSOLVER take their workspaces
    assert 160e6 <= peak_bytes(lambda: scores(queries, train, kind), device) < 160e6 + 50e6


def test_the_memory_of_a_search_does_not_follow_the_store(tmp_path, device, monkeypatch):
    monkeypatch.setattr(scorer, "MAX_ROWS", 1024)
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
        ({"queries": torch.ones(4)}, ValueError, r"must be \(samples, k\).* but is \[4\]"),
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
