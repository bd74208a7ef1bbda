"""Stores that are held in memory, whole or in shares."""

import contextlib
import math
import pickle
import shutil
import warnings

import jobs
import pytest
import torch
from jobs import store_of
from support import needs_cuda, normal
from test_ranks import on_ranks
from test_search import KINDS, _small_pieces, check, truth  # noqa: F401 (a fixture)
from torch import distributed

from sjlt.attribution import Curvature, SketchStore, scores, self_scores
from sjlt.attribution._store import held


def assert_same(found, wanted):
    """Scores may differ by one rounding to float32."""
    assert torch.equal(found[1], wanted[1])
    torch.testing.assert_close(found[0], wanted[0], rtol=2**-22, atol=1e-12)


@pytest.mark.usefixtures("_small_pieces")
@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.bfloat16}, {"bits": 1}, {"bits": 4}], ids=str
)
def test_it_gives_what_the_files_give(tmp_path, device, options):
    # With bits, the two folders have 7 and 9 directions, and so rows of different lengths.
    sizes = {"a": 7, "b": 400}
    folders = [store_of(tmp_path / a, normal(b, 37), **options).path for a, b in sizes.items()]
    copies = [shutil.copytree(folder, f"{folder} copy") for folder in folders]
    files, store = SketchStore(folders), SketchStore(copies).to(device)
    for folder in copies:
        shutil.rmtree(folder)

    queries = normal(5, 37)
    for kind in KINDS:
        for rows in (None, slice(3, 300), torch.rand(407) < 0.4, []):
            wanted = files.search(queries, 3, kind, rows=rows)
            assert_same(store.search(queries, 3, kind, rows=rows), wanted)
        assert_same(store.search(queries, 3, kind, device="cpu"), files.search(queries, 3, kind))
        assert store.search(queries.to(device), 3, kind)[1].device == device
        torch.testing.assert_close(scores(queries, store, kind), scores(queries, files, kind))
        torch.testing.assert_close(self_scores(store, kind).cpu(), self_scores(files, kind))
    for index in (5, slice(None), [300, 2, 2], []):
        torch.testing.assert_close(store[index], files[index])
    assert store.search(store, 1)[1].flatten().tolist() == list(range(407))


def test_some_layers(tmp_path, device):
    store = store_of(tmp_path, {name: normal(30, 7) for name in "abcd"}).to(device)
    for names in ("abcd", "db", "c"):
        queries = {name: store[:3][name] for name in names}
        for kind in KINDS:
            check(store.search(queries, 5, kind), truth(queries, store[:], kind), 5)


def test_moving_printing_and_pickling(tmp_path, device):
    files = jobs.run(tmp_path)
    store = files.to(device.type)
    assert store.to(device) is store
    assert repr(store) == f"{files!r}.to('{device}')"
    assert repr(pickle.loads(pickle.dumps(store))) == repr(files)
    assert torch.equal(store.to("cpu")[:], jobs.expected(23))


def test_damage_shows_when_it_is_read_in(tmp_path, device):
    files = jobs.run(tmp_path)
    (shard,) = tmp_path.glob("0*")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        files.to(device)


def test_a_store_that_does_not_fit_in_main_memory(tmp_path, monkeypatch):
    files = jobs.run(tmp_path)
    assert held._free_bytes_on_cpu() > 10**6
    monkeypatch.setattr(held, "_free_bytes_on_cpu", lambda: 23 * jobs.K * 4 - 1)
    with pytest.raises(
        MemoryError, match=r"23 rows .* do not fit .* cpu. Search it from its files"
    ):
        files.to("cpu")
    assert files.search(files[4], 1)[1] == 4


@needs_cuda
def test_a_store_that_does_not_fit_in_a_gpu(tmp_path):
    files = store_of(tmp_path, normal(6000, 1024))
    torch.cuda.empty_cache()
    allocated = torch.cuda.memory_allocated()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    fillers = []
    try:
        # The limit does not apply to free parts of the segments that earlier tests have left.
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                fillers.append(torch.empty(6000, 1024, device="cuda"))
        with pytest.raises(MemoryError, match=r"do not fit .* cuda:0"):
            files.to("cuda")
    finally:
        fillers.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_allocated() == allocated
    assert files.search(files[4].cuda(), 1)[1] == 4


def test_sharding_needs_a_process_group(tmp_path):
    with pytest.raises(RuntimeError, match="init_process_group"):
        jobs.run(tmp_path).to("cpu", sharded=True)


def search_shares(folder):
    rank, count = distributed.get_rank(), distributed.get_world_size()
    torch.manual_seed(0)
    queries, curvature = normal(5, 16), Curvature(normal(50, 16))
    cases = [{"kind": kind} for kind in KINDS] + [
        {"kind": "influence", "curvature": curvature, "damping": 0.1},
        {"largest": False},
        {"top": 1000},
        {"rows": [1, 0]},
        {"rows": []},
    ]
    for names in (["floats"], ["bits", "more bits"], ["tiny"]):
        files = SketchStore([folder / name for name in names])
        store = files.to("cpu", sharded=True)
        rows_here = sum(len(each.data) for each in store._reader._folders)
        assert abs(rows_here - len(files) / count) < 1
        for options in cases:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert_same(store.search(queries, **options), files.search(queries, **options))
            messages = [str(each.message) for each in caught]
            assert messages[::2] == messages[1::2]
        torch.testing.assert_close(store[:], files[:], equal_nan=True)

    store = SketchStore(folder / "bits").to("cpu", sharded=True)
    for options in ({"queries": queries + rank}, {"top": 1 + rank}, {"rows": [rank]}):
        with pytest.raises(ValueError, match="same queries and arguments, but those of rank 1"):
            store.search(**{"queries": queries} | options)
    with pytest.raises(ValueError, match="must be finite"):
        store.search(queries / rank)
    with pytest.raises(ValueError, match="the same store, but that of rank 1"):
        SketchStore(folder / ("tiny" if rank else "bits")).to("cpu", sharded=True)
    # Only the search is a collective, and errors leave the processes in step.
    if rank == 1:
        torch.testing.assert_close(scores(queries, store), queries @ store[:].T)
    assert store.search(store[7], 1)[1] == 7


def test_shares_give_what_one_process_gives(tmp_path):
    rows = normal(10, 16).repeat(7, 1)  # equal rows lie in every share
    rows[[3, 60], 2] = math.nan
    with pytest.warns(UserWarning, match="holds a NaN"):
        store_of(tmp_path / "floats", rows)
    store_of(tmp_path / "bits", normal(31, 16), bits=1)
    store_of(tmp_path / "more bits", normal(5, 16).repeat(8, 1), bits=1)
    store_of(tmp_path / "tiny", normal(2, 16))  # one process gets no row
    assert on_ranks(3, search_shares, tmp_path) == [0, 0, 0]
