"""Searching a store: from its files, held on a GPU, and on a CPU beside faiss.

The stores go in the temporary folder, which needs 17 GB. They are read from the page cache.
"""

import collections
import contextlib
import functools
import importlib.util
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from benchmarks import timing
from benchmarks.workloads.comparisons import Comparison, check
from benchmarks.workloads.store import quickest, seconds, to_new_store
from sjlt.attribution import Curvature, GradientSketcher, SketchStore, scores, self_scores
from sjlt.attribution._sketch_store import reader_of
from sjlt.attribution._store import folder, packed, writer
from sjlt.attribution._store.manifest import DTYPES, Manifest
from sjlt.attribution._store.shards import RECORD, Shards, bytes_of

TOP = 10
# Each is rows, k, and the bits or the dtype.
FROM_FILES = [(100_000, 4096, "float32"), (1_000_000, 4096, "float32"), (1_000_000, 65_536, 1)]
BY_INFLUENCE = 262_144, 262_144, 1
BY_COSINE = [
    (262_144, 65_536, 2),
    (524_288, 16_384, 4),
    (524_288, 4096, "bfloat16"),
    (16_384, 65_536, "float32"),
]
CURVATURE_ROWS = 16_384
SELF_SCORED_ROWS = 4000
ON_CPU = 50_000, 16_384, 1
WRITTEN_ROWS = 8000

Calls = dict[str, Callable[[], object]]


class Gradients:
    """Random rows. Half of each lies in 128 directions of falling weight, as in real gradients."""

    def __init__(self, k: int, device: str) -> None:
        weights = normalize(torch.arange(1, 129, device=device) ** -0.5, dim=0)
        self._directions = torch.randn(128, k, device=device) * weights[:, None]

    def draw(self, count: int) -> Tensor:
        (rank, k), device = self._directions.shape, self._directions.device
        rows = torch.randn(count, k, device=device)
        return rows.addmm_(torch.randn(count, rank, device=device), self._directions)


@contextlib.contextmanager
def random_store(samples: int, k: int, form: int | str, source: Gradients) -> Iterator[SketchStore]:
    """To save time, no file is synced."""
    bits = form if isinstance(form, int) else None
    directions = packed.MAX_DIRECTIONS if bits else 0
    described = "float32" if bits else form, {"proj_dim": k}, None, [["weight", [k]]], {}, None
    manifest = Manifest(uuid.uuid4().hex, samples, *described, bits=bits, directions=directions)
    step = writer.SHARD_BYTES // manifest.cell_bytes
    with tempfile.TemporaryDirectory() as name:
        path = Path(name)
        with mock.patch.object(os, "fsync"), ThreadPoolExecutor(6) as threads:
            manifest.write(path)
            if bits:
                basis = packed.leading_directions(source.draw(packed.FITTED_ROWS), directions)
                manifest = folder.add_basis(Shards(path, manifest), basis.cpu())
                quantizer = packed.Quantizer(basis, bits, 3)
            writes = collections.deque[Any]()
            for start in range(0, samples, step):
                rows = source.draw(min(step, samples - start))
                data = quantizer.pack(rows) if bits else rows.to(DTYPES[manifest.dtype])
                on_host = torch.empty_like(data, device="cpu", pin_memory=data.is_cuda).copy_(data)
                shard = start, [bytes_of(on_host[:, None])], numpy.zeros(len(rows), RECORD)
                writes.append(threads.submit(Shards(path, manifest).write, *shard))
                while len(writes) > (12 if start + step < samples else 0):
                    writes.popleft().result()
            folder.finish(path)
        yield SketchStore(path)


def name_of(samples: int, k: int, form: int | str) -> str:
    return f"{samples:,} rows of {k:,} in {form}{' bit' if isinstance(form, int) else ''}"


def queries_named(count: int) -> str:
    return "1 query" if count == 1 else f"{count:,} queries"


def stored_bytes(store: SketchStore) -> int:
    return len(store) * reader_of(store).manifest.cell_bytes


def check_search(store: SketchStore, queries: Tensor) -> None:
    """Against float64, on the rows that it finds and on others from all over."""
    values, found = store.search(queries, TOP)
    others = torch.arange(0, len(store), len(store) // 100)
    rows = torch.cat([found[-1].cpu(), others]).unique()
    # A packed row keeps the norm that it had before it was rounded.
    norms = self_scores(store, "dot", device=queries.device)[rows].sqrt()
    cosines = store[rows].to(queries.device).double() @ normalize(queries.double())[-1] / norms
    check("the scores", values[-1], cosines.topk(TOP).values, 1e-5)


def move_unchecked(store: SketchStore, device: torch.device) -> None:
    """From the files to the GPU, with no checksums and no scores."""
    reader = reader_of(store)
    header = Shards._header

    def without_checksums(shards: Shards, rows: range) -> Any:
        text, starts = header(shards, rows)
        return text, starts | {"checksums": None}

    with mock.patch.object(Shards, "_header", without_checksums):
        pieces = reader.raw_pieces(reader.max_piece_rows(device), device, None)
        collections.deque(pieces, maxlen=0)


def working_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def from_files(store: SketchStore, queries: Tensor) -> Comparison:
    check_search(store, queries)
    calls: Calls = {
        f"cosine, {queries_named(count)}": functools.partial(store.search, queries[:count], TOP)
        for count in (1, 100, len(queries))
    }
    by_influence = functools.partial(store.search, queries, TOP, "influence")
    memory = {"cosine": working_bytes(lambda: store.search(queries, TOP))}
    first = {"first influence": seconds(by_influence)}
    calls[f"influence, {len(queries):,} queries"] = by_influence
    times = quickest(calls | {"move": lambda: move_unchecked(store, queries.device)}, 3)
    ratios = {f"{name} ÷ move": times[name] / times["move"] for name in calls}
    return {"times": first | times, "bytes": memory, "ratios": ratios}


def searching(device: str) -> Iterator[Comparison]:
    for samples, k, form in FROM_FILES:
        source = Gradients(k, device)
        with random_store(samples, k, form, source) as store:
            yield {"name": name_of(samples, k, form), **from_files(store, source.draw(1000))}


def by_influence(files: SketchStore, source: Gradients, curvature: Curvature) -> Comparison:
    queries = source.draw(1000)
    times = {"to": seconds(lambda: files.to(queries.device))}
    store = files.to(queries.device)
    check_search(store, queries)
    options: Any = {"kind": "influence", "curvature": curvature}
    calls: Calls = {}
    for count in (1, 10, 100, 1000):
        calls[queries_named(count)] = functools.partial(store.search, queries[:count], **options)
        if count != 10:
            search = functools.partial(store.search, queries[:count], 1000, **options)
            calls[f"{queries_named(count)}, top=1000"] = search
    calls["scores, 100 queries"] = lambda: scores(queries[:100], store, **options)
    calls["from files, 1 query"] = lambda: files.search(queries[:1], **options)
    calls["from files, 1,000 queries"] = lambda: files.search(queries, **options)
    calls["move"] = lambda: move_unchecked(files, queries.device)
    times |= quickest(calls, 3)
    # A call that follows a long one finds the host's caches cold.
    times |= quickest({"1 query, repeated": calls["1 query"]}, 10)
    times["floor"] = stored_bytes(store) / timing.copy_bandwidth()
    return {"times": times, "bytes": {"1,000 queries": working_bytes(calls["1,000 queries"])}}


def by_cosine(store: SketchStore, queries: Tensor) -> Comparison:
    check_search(store, queries[:4])
    calls: Calls = {
        queries_named(count): functools.partial(store.search, queries[:count], TOP)
        for count in (1, 4, 100)
    }
    calls["100 queries, top=1000"] = lambda: store.search(queries, 1000)
    calls["scores, 100 queries"] = lambda: scores(queries, store, "cosine")
    times = quickest(calls, 5)
    floor = stored_bytes(store) / timing.copy_bandwidth()
    ratios = {f"{name} ÷ floor": times[name] / floor for name in ("1 query", "4 queries")}
    return {"times": times, "ratios": ratios}


def held_on_gpu(device: str) -> Iterator[Comparison]:
    samples, k, form = BY_INFLUENCE
    source = Gradients(k, device)
    fitted = []
    batches = (source.draw(512) for _ in range(CURVATURE_ROWS // 512))
    times = {"fitting": seconds(lambda: fitted.append(Curvature(batches)))}
    with random_store(SELF_SCORED_ROWS, k, form, source) as files:
        call = functools.partial(self_scores, files, curvature=fitted[0], device=device)
        times |= quickest({f"self_scores of {SELF_SCORED_ROWS:,} rows": call}, 2)
    yield {"name": f"H from {CURVATURE_ROWS:,} rows of {k:,}", "times": times}
    with random_store(samples, k, form, source) as files:
        yield {"name": name_of(samples, k, form), **by_influence(files, source, fitted[0])}
    for samples, k, form in BY_COSINE:
        source = Gradients(k, device)
        with random_store(samples, k, form, source) as files:
            measured = by_cosine(files.to(device), source.draw(100))
        yield {"name": name_of(samples, k, form), **measured}


def faiss_index(samples: int, k: int, source: Gradients) -> Any:
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexRaBitQ(k, faiss.METRIC_INNER_PRODUCT)
    index.qb = 8
    index.train(source.draw(1000).numpy())
    for start in range(0, samples, 1000):
        index.add(source.draw(min(1000, samples - start)).numpy())
    return index


def writing_on_cpu(k: int, bits: int, source: Gradients) -> Comparison:
    """The model's gradient is its input, so nearly all the work is the store's."""
    model = nn.Linear(k, 1, bias=False)
    job = GradientSketcher(model, k, seed=0), source.draw(WRITTEN_ROWS), lambda x: model(x)[:, 0]
    with tempfile.TemporaryDirectory() as parent:
        write = functools.partial(to_new_store, parent, *job, batch_size=128, bits=bits)
        return {"name": name_of(WRITTEN_ROWS, k, bits), "times": quickest({"writing": write}, 2)}


def on_cpu(device: str) -> Iterator[Comparison]:
    """It times faiss's IndexRaBitQ too, if faiss is installed."""
    samples, k, bits = ON_CPU
    source = Gradients(k, device)
    with random_store(samples, k, bits, source) as files:
        store = files.to(device)
    peer = faiss_index(samples, k, source) if importlib.util.find_spec("faiss") else None
    for count in (1, 64):
        queries = source.draw(count)
        check_search(store, queries)
        calls: Calls = {"sjlt": functools.partial(store.search, queries, TOP, "dot")}
        if peer:
            calls["faiss"] = functools.partial(peer.search, queries.numpy(), TOP)
        times = quickest(calls, 20 if count == 1 else 5)
        # Each library has its own pool of threads, which may disturb the other's next call.
        for name, call in calls.items():
            times |= quickest({f"{name}, repeated": call}, 20 if count == 1 else 3)
        ratios = {
            f"sjlt ÷ faiss{way}": times[f"sjlt{way}"] / times[f"faiss{way}"]
            for way in (("", ", repeated") if peer else ())
        }
        name = f"{name_of(samples, k, bits)}, {queries_named(count)}"
        yield {"name": name, "times": times, "ratios": ratios}
    yield writing_on_cpu(k, bits, source)
