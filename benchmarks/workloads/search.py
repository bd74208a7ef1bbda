"""Searching a store, beside each of its stages alone.

The stores go in the temporary folder, which needs 17 GB. They are read from the page cache.
"""

import collections
import functools
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.workloads.comparisons import Comparison, check
from benchmarks.workloads.store import quickest, seconds
from sjlt.attribution import SketchStore
from sjlt.attribution._sketch_store import reader_of
from sjlt.attribution._store import folder, packed, writer
from sjlt.attribution._store.manifest import Manifest
from sjlt.attribution._store.pieces import Piece
from sjlt.attribution._store.shards import RECORD, Shards, bytes_of

QUERIES, CHECKED_QUERIES, TOP = 1000, 8, 10
SEARCHES = [(100_000, 4096, None), (1_000_000, 4096, None), (1_000_000, 65_536, 1)]
PIECE_BYTES = 2**27  # of the stages that run alone


class Gradients:
    """Random rows. Half of each lies in 128 directions of falling weight, as in real gradients."""

    def __init__(self, k: int, device: str) -> None:
        weights = normalize(torch.arange(1, 129, device=device) ** -0.5, dim=0)
        self._directions = torch.randn(128, k, device=device) * weights[:, None]

    def draw(self, count: int) -> Tensor:
        (rank, k), device = self._directions.shape, self._directions.device
        rows = torch.randn(count, k, device=device)
        return rows.addmm_(torch.randn(count, rank, device=device), self._directions)


def random_store(
    path: Path, samples: int, bits: int | None, source: Gradients, queries: Tensor
) -> Tensor:
    """Returns the cosines of the queries with its rows. To save time, no file is synced."""
    k, directions = queries.shape[1], packed.MAX_DIRECTIONS if bits else 0
    described = "float32", {"proj_dim": k}, None, [["weight", [k]]], {}, None
    manifest = Manifest(uuid.uuid4().hex, samples, *described, bits=bits, directions=directions)
    step, cosines = writer.SHARD_BYTES // manifest.cell_bytes, []
    with mock.patch.object(os, "fsync"), ThreadPoolExecutor(3) as threads:
        manifest.write(path)
        if bits:
            basis = packed.leading_directions(source.draw(packed.FITTED_ROWS), directions)
            manifest = folder.add_basis(Shards(path, manifest), basis.cpu())
            quantizer = packed.Quantizer(basis, bits)
        writes = collections.deque[Any]()
        for start in range(0, samples, step):
            rows = source.draw(min(step, samples - start))
            piece = packed.PackedPiece(quantizer.pack(rows), quantizer) if bits else Piece(rows)
            cosines.append(
                piece.products(piece.prepared(normalize(queries.double()))) / piece.norms
            )
            data = torch.empty_like(piece.data, device="cpu", pin_memory=True).copy_(piece.data)
            shard = start, [bytes_of(data[:, None])], numpy.zeros(len(rows), RECORD)
            writes.append(threads.submit(Shards(path, manifest).write, *shard))
            while len(writes) > (6 if start + step < samples else 0):
                writes.popleft().result()
        folder.finish(path)
    return torch.cat(cosines, 1)


def drain(pieces: Iterable[Any]) -> None:
    collections.deque(pieces, maxlen=0)


def stages(store: SketchStore, queries: Tensor) -> dict[str, Callable[[], object]]:
    reader, fill = reader_of(store), Shards._fill
    size = PIECE_BYTES // reader.manifest.cell_bytes
    left, right = queries.bfloat16(), torch.randn(8192, queries.shape[1], device="cuda").bfloat16()

    def unchecked(call: Callable[[], object]) -> Callable[[], object]:
        def fill_unchecked(shards: Shards, file: int, starts: Any, *rest: Any) -> bool:
            return fill(shards, file, {"sketches": starts["sketches"]}, *rest)

        return mock.patch.object(Shards, "_fill", fill_unchecked)(call)

    return {
        "cosine, unchecked": unchecked(lambda: store.search(queries, TOP)),
        "files to GPU, unchecked": unchecked(lambda: drain(reader.pieces(size, queries.device))),
        "one product in bfloat16": lambda: drain(
            left @ right[: len(store) - start].T for start in range(0, len(store), len(right))
        ),
    }


def working_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def measured(store: SketchStore, queries: Tensor, wanted: Tensor) -> Comparison:
    def checked_search() -> None:
        values, indices = store.search(queries, TOP)
        check("the scores", values[:CHECKED_QUERIES], wanted.topk(TOP).values, 1e-6)
        check("the rows", indices[:CHECKED_QUERIES], wanted.topk(TOP).indices, 0)

    kinds = "dot", "cosine", "influence"
    calls = {kind: functools.partial(store.search, queries, TOP, kind) for kind in kinds}
    memory, times = {"cosine": working_bytes(checked_search)}, {}
    memory["first influence"] = working_bytes(
        lambda: times.update({"first influence": seconds(calls["influence"])})
    )
    times |= quickest(calls | stages(store, queries), 3)
    floor = max(times["files to GPU, unchecked"], times["one product in bfloat16"])
    ratios = {f"{kind} ÷ max(move, product)": times[kind] / floor for kind in kinds}
    ratios["checked ÷ unchecked"] = times["cosine"] / times["cosine, unchecked"]
    return {"times": times, "bytes": memory, "ratios": ratios}


def searching(device: str) -> Iterator[Comparison]:
    for samples, k, bits in SEARCHES:
        source = Gradients(k, device)
        queries = source.draw(QUERIES)
        with tempfile.TemporaryDirectory() as path:
            wanted = random_store(Path(path), samples, bits, source, queries[:CHECKED_QUERIES])
            name = f"{samples:,} rows of {k:,} in {f'{bits} bit' if bits else 'float32'}"
            yield {"name": name, **measured(SketchStore(path), queries, wanted)}
