"""Writing a store beside `sketch_dataset`, and searching one beside each of its stages alone.

The stores go in the temporary folder, which needs 17 GB. They are read from the page cache.
"""

import collections
import functools
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.utils.data import DataLoader

from benchmarks.workloads import models
from benchmarks.workloads.comparisons import Comparison, check
from sjlt.attribution import GradientSketcher, SketchStore, sketch_dataset, sketch_to_store
from sjlt.attribution._store import folder, reader, writer
from sjlt.attribution._store.manifest import Manifest
from sjlt.attribution._store.shards import Shards

K, QUERIES, CHECKED_QUERIES, TOP = 4096, 1000, 8, 10
SEARCHES = [(100_000, "bfloat16"), (100_000, "float32"), (1_000_000, "float32")]
PIECE_ROWS = 8192  # of the stages that run alone


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def quickest(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """In turns, so that a slow spell of the machine hits them all."""
    times = [{name: seconds(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in calls}


def drain(pieces: Iterable[Any]) -> None:
    collections.deque(pieces, maxlen=0)


def writing(name: str, model: Any, batches: int, batch_size: int, tokens: int) -> Comparison:
    """The whole call counts: the checksums of the weights, and every sync of a file."""
    dataset = torch.randint(3, model.config.vocab_size, (batches * batch_size, tokens))
    losses, results = models.text_losses(model), {}

    def loss(ids: Tensor) -> Tensor:
        return losses(ids.to(model.device))

    def in_memory(rows: Tensor = dataset) -> None:
        loader = DataLoader(rows, batch_size)
        results["memory"] = sketch_dataset(sketcher, loader, loss, progress=False)

    def to_store(rows: Tensor = dataset) -> None:
        path = Path(parent, uuid.uuid4().hex)
        options = {"batch_size": batch_size, "progress": False}
        results["store"] = sketch_to_store(sketcher, rows, loss, path, **options)

    with (
        GradientSketcher(model, K, seed=0, method="twosided") as sketcher,
        tempfile.TemporaryDirectory() as parent,
    ):
        one = dataset[:batch_size]
        to_store(one)
        calls = {"sketch_dataset": in_memory, "sketch_to_store": to_store}
        of_one = {f"{key}, one batch": functools.partial(call, one) for key, call in calls.items()}
        times = quickest(of_one | calls, 2)
        check("the store", results["store"][:], results["memory"], 0.05)
    return {
        "name": f"{name}, {batches} batches of {batch_size} × {tokens}",
        "times": times,
        "ratios": {"store ÷ dataset": times["sketch_to_store"] / times["sketch_dataset"]},
    }


def random_store(path: Path, samples: int, dtype: str, queries: Tensor) -> Tensor:
    """Returns the cosines of the queries with its rows. To save time, no file is synced."""
    settings, parameters = {"proj_dim": K}, [["weight", [K]]]
    manifest = Manifest(uuid.uuid4().hex, samples, dtype, settings, None, parameters, {}, None)
    shards, step = Shards(path, manifest), writer.SHARD_BYTES // manifest.row_bytes

    def write(start: int) -> Tensor:
        shape = min(step, samples - start), K
        rows = torch.randn(shape, dtype=getattr(torch, dtype), device=queries.device)
        shards.write(start, torch.empty(shape, dtype=rows.dtype, pin_memory=True).copy_(rows))
        return normalize(queries.double()) @ normalize(rows.double()).T

    with mock.patch.object(os, "fsync"), ThreadPoolExecutor(8) as threads:
        manifest.write(path)
        cosines = torch.cat([write(0), *threads.map(write, range(step, samples, step))], 1)
        folder.finish(path)
    return cosines


def stages(store: SketchStore, queries: Tensor) -> dict[str, Callable[[], object]]:
    rows, device = reader.Reader(store.path), queries.device
    pageable = store[:PIECE_ROWS]
    pinned = pageable.pin_memory()
    resident = pinned.to(device)
    counts = [min(PIECE_ROWS, len(store) - start) for start in range(0, len(store), PIECE_ROWS)]

    def multiply(dtype: torch.dtype) -> Callable[[], None]:
        left, right = queries.to(dtype), resident.to(dtype)
        return lambda: drain(left @ right[:count].T for count in counts)

    def search_without_moving() -> None:
        pieces = (resident[:count].double() for count in counts)
        with mock.patch.object(reader.Reader, "pieces", return_value=pieces):
            store.search(queries, TOP)

    return {
        "files to pinned memory": lambda: drain(rows.host_pieces(PIECE_ROWS, pinned=True)),
        "pinned memory to GPU": lambda: drain(resident[:n].copy_(pinned[:n], True) for n in counts),
        "ordinary memory to GPU": lambda: drain(resident[:n].copy_(pageable[:n]) for n in counts),
        "files to GPU": lambda: drain(rows.pieces(PIECE_ROWS, device)),
        "multiply in float32": multiply(torch.float32),
        "multiply in float64": multiply(torch.float64),
        "cosine without moving": search_without_moving,
    }


def working_bytes(call: Callable[[], object]) -> dict[str, int]:
    """The peak on the GPU, and all the pinned memory that the call asked for."""

    def pinned() -> int:
        return torch.cuda.host_memory_stats().get("active_bytes.allocated", 0)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated(), pinned()
    call()
    return {"GPU": torch.cuda.max_memory_allocated() - before[0], "pinned": pinned() - before[1]}


def searching(samples: int, dtype: str, device: str) -> Comparison:
    queries = torch.randn(QUERIES, K, device=device)
    with tempfile.TemporaryDirectory() as path:
        wanted = random_store(Path(path), samples, dtype, queries[:CHECKED_QUERIES]).topk(TOP)
        store = SketchStore(path)

        def checked_search() -> None:
            values, indices = store.search(queries, TOP)
            check("the scores", values[:CHECKED_QUERIES], wanted.values, 1e-6)
            check("the rows", indices[:CHECKED_QUERIES], wanted.indices, 0)

        calls = {
            kind: functools.partial(store.search, queries, TOP, kind)
            for kind in ("dot", "cosine", "influence")
        }
        memory = {f"cosine, {key}": own for key, own in working_bytes(checked_search).items()}
        times = {"open": seconds(lambda: SketchStore(path))}
        fitting = working_bytes(lambda: times.update(first=seconds(calls["influence"])))
        memory["first influence, GPU"] = fitting["GPU"]
        times["first influence"] = times.pop("first")
        times |= quickest(calls | stages(store, queries), 2)
    ratios = {
        f"{kind} ÷ max({move}, multiply)": times[kind]
        / max(times[move], times["multiply in float32"])
        for move in ("files to GPU", "pinned memory to GPU")
        for kind in calls
    }
    return {"name": f"{samples:,} in {dtype}", "times": times, "bytes": memory, "ratios": ratios}


def store(device: str) -> Iterator[Comparison]:
    """Each case is also shown as soon as it is done, on standard error."""
    gpt2 = models.build("AutoModelForCausalLM", "GPT2Config", device)
    cases = [functools.partial(writing, "GPT-2", gpt2, 60, 128, 64)]
    # These come last, as their files keep the disk busy.
    cases += [functools.partial(searching, *each, device) for each in SEARCHES]
    for case in cases:
        result = case()
        print(table([result]), end="\n\n", file=sys.stderr, flush=True)
        yield result


def table(comparisons: list[Comparison]) -> str:
    """One table for the searches and one for the writing, with a column for each case."""
    formats = {"times": ("{:,.1f} ms", 1e3), "bytes": ("{:,.0f} MB", 1e-6), "ratios": ("{:.3f}", 1)}
    tables = []
    for title in ("search", "writing"):
        cases = [each for each in comparisons if ("bytes" in each) == (title == "search")]
        if not cases:
            continue
        rows = [[title, *(each["name"] for each in cases)], ["---"] * (len(cases) + 1)]
        for part, (form, scale) in formats.items():
            for key in cases[0].get(part, ()):
                rows.append([key, *(form.format(each[part][key] * scale) for each in cases)])
        tables.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(tables)
