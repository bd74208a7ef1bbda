"""sjlt's ways to score. Each gives its name, its k, its bytes a sample, and (queries, samples)."""

import functools
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.quality.tasks import DEVICE, Task, Weights
from sjlt.attribution import GradientSketcher, SketchStore, scores, sketch_dataset, sketch_to_store
from sjlt.attribution._scoring import influence

# In means of H's nonzero eigenvalues, so that one list suits every k.
DAMPINGS = 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30
MIN_SAMPLED_ROWS = 3500

Result = tuple[str, int, float, Tensor]


class Sketches:
    def __init__(self, task: Task, k: int, folder: str, per_layer: bool = False) -> None:
        self._task, self._folder = task, folder
        self._sketcher = GradientSketcher(
            task.model, k, seed=0, method="twosided", per_layer=per_layer
        )
        self.queries = self.in_memory(task.queries)

    def in_memory(self, rows: Tensor | None = None) -> Any:
        """Without rows, those for H."""
        data, loss = self._job(rows)
        found = sketch_dataset(
            self._sketcher, data.split(self._task.batch_size), loss, progress=False
        )
        is_whole = isinstance(found, Tensor)
        return found.to(DEVICE) if is_whole else {a: b.to(DEVICE) for a, b in found.items()}

    def stored(self, bits: int | None, rows: Tensor | None = None) -> SketchStore:
        options: Any = {"batch_size": self._task.batch_size, "bits": bits, "progress": False}
        path = Path(self._folder, uuid.uuid4().hex)
        return sketch_to_store(self._sketcher, *self._job(rows), path, **options)

    def _job(self, rows: Tensor | None) -> tuple[Tensor, Any]:
        if rows is not None:
            return rows, self._task.losses
        train = self._task.train
        repeated = train.repeat(-(MIN_SAMPLED_ROWS // -len(train)), 1)
        return repeated, functools.partial(self._task.losses, sample=True)


def bytes_a_row(store: SketchStore) -> float:
    return sum(each.stat().st_size for each in store.path.glob("0*")) / len(store)


def with_dampings(
    name: str, k: int, size: float, queries: Any, train: Any, curvature: Any = None
) -> Iterator[Result]:
    """With the automatic damping, and with each of a range."""
    yield name, k, size, scores(queries, train, "influence", curvature=curvature)
    rows = train if curvature is None else curvature
    rank = min(k, len(next(iter(rows.values())) if isinstance(rows, dict) else rows))
    for each in DAMPINGS:
        found = scores(queries, train, "influence", damping=each * k / rank, curvature=curvature)
        yield f"{name} @ {each}", k, size, found


def at_one_size(task: Task, k: int, folder: str) -> Iterator[Result]:
    sketches = Sketches(task, k, folder)
    # Stores keep their H, so each damping does not fit it again.
    queries, train, sampled = (
        sketches.queries,
        sketches.stored(None, task.train),
        sketches.stored(None),
    )
    yield from ((kind, k, 4 * k, scores(queries, train, kind)) for kind in ("dot", "cosine"))
    yield from with_dampings("influence", k, 4 * k, queries, train)
    yield from with_dampings("sampled labels", k, 4 * k, queries, train, sampled)
    for bits in (4, 2, 1):
        store = sketches.stored(bits, task.train)
        size, name = bytes_a_row(store), f"{bits} bits" if bits > 1 else "1 bit"
        yield f"influence, {name}", k, size, scores(queries, store, "influence")
        found = scores(queries, store, "influence", curvature=sampled)
        yield f"sampled labels, {name}", k, size, found
    found = scores(queries, store, "influence", curvature=sketches.stored(1))
    yield "sampled labels, 1 bit for H too", k, size, found
    if k >= 4096:
        with mock.patch.object(influence, "MAX_EXACT", 0):  # as if H were too large
            for name, rows in (("influence", train), ("sampled labels", sampled)):
                found = scores(queries, train, "influence", curvature=SketchStore(rows.path))
                yield f"{name}, H's leading directions", k, 4 * k, found


def with_more_rows(task: Task, k: int, folder: str) -> Result:
    sketches = Sketches(task, k, folder)
    store, rows = sketches.stored(1, task.train), [sketches.in_memory() for _ in range(2)]
    found = scores(sketches.queries, store, "influence", curvature=torch.cat(rows))
    return "sampled labels, 1 bit, twice the rows in H", k, bytes_a_row(store), found


def over_checkpoints(task: Task, k: int, folder: str, checkpoints: list[Weights]) -> Result:
    total: Any = 0
    for weights in checkpoints:
        task.model.load_state_dict(weights)
        sketches = Sketches(task, k, folder)
        store = sketches.stored(1, task.train)
        total += scores(sketches.queries, store, "influence", curvature=sketches.in_memory())
    count = len(checkpoints)
    return f"sampled labels, 1 bit, {count} checkpoints", k, count * bytes_a_row(store), total


def by_layer(task: Task, k: int) -> Result:
    own = Sketches(task, k, "", per_layer=True)
    found = scores(own.queries, own.in_memory(task.train), "influence", curvature=own.in_memory())
    return "sampled labels, an H for each layer", k, 4 * k * len(own.queries), found


def all_recipes(task: Task, checkpoints: list[Weights], tries_more: bool) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for k in task.sizes:
            yield from at_one_size(task, k, folder)
        if tries_more:
            for k in task.sizes[1:]:
                yield with_more_rows(task, k, folder)
                yield over_checkpoints(task, k, folder, checkpoints)
            yield by_layer(task, task.sizes[0])
