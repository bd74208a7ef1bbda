"""`SketchStore`: opens a finished store, reads its rows and searches them."""

import os
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt.attribution._description import mark, origin_of_store
from sjlt.attribution._score_arguments import Sketches, is_one_row, prepare_scoring
from sjlt.attribution._store.files import local_path
from sjlt.attribution._store.indices import row_numbers
from sjlt.attribution._store.reader import Reader

Folder = str | os.PathLike[str]
Rows = slice | Sequence[int] | Sequence[bool] | Tensor


class SketchStore:
    """The sketches that `sketch_to_store` wrote to a folder. They stay on the disk.

    Given a list of folders with the same settings and weights, it has their rows in that order.
    An incomplete store is an error. Each read checks the bytes that it reads.
    """

    def __init__(self, path: Folder | Sequence[Folder]) -> None:
        self.path: Any
        if isinstance(path, (str, os.PathLike)):
            self.path = local_path(path)
            self._reader = Reader([self.path])
        else:
            self.path = [local_path(folder) for folder in path]
            self._reader = Reader(self.path)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SketchStore.__init__(self, state["path"])

    def __len__(self) -> int:
        return self._reader.samples

    def __repr__(self) -> str:
        manifest = self._reader.manifest
        shown = {
            "rows": len(self),
            **manifest.settings,
            "dtype": manifest.dtype,
            "bits": manifest.bits,
            "optimizer": manifest.optimizer and f"Adam, in the state {manifest.optimizer}",
        }
        fields = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        path = list(map(str, self.path)) if isinstance(self.path, list) else str(self.path)
        return f"SketchStore({path!r}, {fields})"

    def __getitem__(self, index: SupportsIndex | Rows) -> Any:
        """Rows on the CPU: a tensor, or a dict of them if the store is per layer."""
        numbers = row_numbers("a store's index", index, len(self))
        is_ascending = (numbers.flatten().diff() > 0).all()
        if is_ascending:
            rows = self._reader.rows(numbers.flatten())
            rows = rows.view(*numbers.shape, rows.shape[1])
        else:
            distinct, places = numbers.unique(return_inverse=True)
            rows = self._reader.rows(distinct)[places]
        manifest = self._reader.manifest
        mark(rows, origin_of_store(manifest))
        if manifest.layers is None:
            return rows
        return dict(zip(manifest.layers, rows.chunk(len(manifest.layers), -1), strict=True))

    def search(
        self,
        queries: "Sketches | SketchStore",
        top: SupportsIndex = 10,
        kind: str = "cosine",
        damping: float | None = None,
        *,
        largest: bool = True,
        rows: Rows | None = None,
        curvature: "Sketches | SketchStore | None" = None,
        device: torch.device | str | int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Finds the rows with the highest scores for each query, exactly and in bounded memory.

        A row with a NaN or an infinity is left out, with a warning.

        Args:
            queries: as for `scores`. Sketch them with the weights and settings of this store.
            top: the number of rows for each query. It gives all, if there are fewer.
            kind: as for `scores`. The first search by influence fits H, and a store keeps it.
            damping: as for `scores`.
            largest: if false, it finds the lowest scores.
            rows: indices or a boolean mask, to search only those. H is still that of all rows.
            curvature: as for `scores`.
            device: where to compute. By default the queries' device, which for a store is the CPU.

        Returns:
            The scores and the row numbers, each (queries, top), with the best first. Of equal
            scores, the lower row comes first.
        """
        chosen = None if rows is None else row_numbers("rows", rows, len(self)).unique()
        searched = len(self) if chosen is None else len(chosen)
        top = min(_checks.in_range("top", top, 1), searched)
        table, scorer = prepare_scoring(
            as_source(queries), self._reader, kind, damping, as_source(curvature), device
        )
        values, numbers = scorer.search(table, top, bool(largest), chosen)
        scorer.report_left_out("is left out")
        if is_one_row(queries):
            return values[0], numbers[0]
        return values, numbers


def reader_of(store: SketchStore) -> Reader:
    return store._reader


def as_source(sketches: Any) -> Any:
    """A store's reader, and anything else as it is."""
    return reader_of(sketches) if isinstance(sketches, SketchStore) else sketches
