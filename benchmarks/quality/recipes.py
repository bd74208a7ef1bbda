"""sjlt's ways to score: an index, and a store by itself."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from benchmarks.quality.tasks import DEVICE, Task
from sjlt.attribution import GradientSketcher, Index, scores, sketch_dataset, sketch_to_store

SAMPLED_ROWS = 16_384  # for H, as many as an index takes


class Result(NamedTuple):
    name: str
    k: int
    row_bytes: int
    total_bytes: int  # of all that a search needs, beside the model
    scores: list[Tensor]  # each is (queries, samples), and the best counts


def bytes_in(folder: Path, pattern: str = "*") -> int:
    return sum(each.stat().st_size for each in folder.rglob(pattern) if each.is_file())


def sizes_of(folder: Path, samples: int) -> tuple[int, int]:
    """The bytes of a row, with its record and checksum, and those of the whole folder."""
    return round(bytes_in(folder, "0*-0*") / samples), bytes_in(folder)


def batches_for_curvature(task: Task) -> tuple[Tensor, ...]:
    passes = 1 + SAMPLED_ROWS // len(task.train)
    return task.train.repeat(passes, 1)[:SAMPLED_ROWS].split(task.batch_size)


def of_index(task: Task, name: str, **options: Any) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        index = Index.build(
            folder,
            task.model,
            task.train,
            task.losses,
            batch_size=task.batch_size,
            progress=False,
            **options,
        )
        sizes = sizes_of(Path(folder), len(task.train))
        return Result(name, index.sketcher.proj_dim, *sizes, [index.scores(task.queries)])


def of_store(task: Task, k: int, bits: int | None) -> Iterator[Result]:
    """With no factors, and the exact H."""
    sketcher = GradientSketcher(task.model, k, seed=0, method="twosided")
    sketch = functools.partial(sketch_dataset, sketcher, progress=False)
    queries = sketch(task.queries.split(task.batch_size), task.losses).to(DEVICE)
    name = f"A store in {bits or 32} bit{'' if bits == 1 else 's'}"
    with tempfile.TemporaryDirectory() as folder:
        options: Any = {"batch_size": task.batch_size, "bits": bits, "progress": False}
        store = sketch_to_store(sketcher, task.train, task.losses, folder, **options)
        row_bytes, total_bytes = sizes_of(Path(folder), len(task.train))
        for kind in ("cosine", "influence"):
            found = scores(queries, store, kind)
            yield Result(f"{name}, by {kind}", k, row_bytes, total_bytes, [found])
        if k <= SAMPLED_ROWS:  # beyond that, these rows would take many gigabytes
            rows = sketch(batches_for_curvature(task), functools.partial(task.losses, sample=True))
            found = scores(queries, store, "influence", curvature=rows)
            total_bytes += rows.nbytes
            yield Result(f"{name}, H from sampled labels", k, row_bytes, total_bytes, [found])


def all_recipes(task: Task) -> Iterator[Result]:
    sampled = functools.partial(task.losses, sample=True)
    yield of_index(task, "Index", curvature_loss=sampled)
    yield of_index(task, "Index without curvature_loss")
    for k, bits in task.stores:
        yield from of_store(task, k, bits)
