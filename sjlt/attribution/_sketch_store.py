"""`SketchStore`: opens a finished store, reads its rows and searches them."""

import os
from collections.abc import Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor, distributed

from sjlt import _checks
from sjlt.attribution._description import mark, origin_of_store
from sjlt.attribution._ranks.group import Ranks
from sjlt.attribution._score_arguments import (
    Fitted,
    Sketches,
    Stored,
    is_one_row,
    prepare_scoring,
    resolved_device,
)
from sjlt.attribution._scoring.found import Found, Request, search_together, warn_of_left_out
from sjlt.attribution._store.checksums import checksum
from sjlt.attribution._store.files import local_path
from sjlt.attribution._store.held import Held
from sjlt.attribution._store.indices import row_numbers
from sjlt.attribution._store.reader import Reader

Folder = str | os.PathLike[str]
Rows = slice | Sequence[int] | Sequence[bool] | Tensor


class SketchStore:
    """The sketches that `sketch_to_store` wrote to a folder. They stay on the disk until `to`.

    Given a list of folders with the same settings and weights, it has their rows in that order.
    An incomplete store is an error. Each read checks the bytes that it reads.
    """

    def __init__(self, path: Folder | Sequence[Folder]) -> None:
        self.path: Any
        self._reader: Stored
        self._ranks: Ranks | None = None  # if it is sharded
        if isinstance(path, (str, os.PathLike)):
            self.path = local_path(path)
            self._reader = Reader([self.path])
        else:
            self.path = [local_path(folder) for folder in path]
            self._reader = Reader(self.path)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path, "ids": _ids_of(self._files)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SketchStore.__init__(self, state["path"])
        if "ids" not in state:  # 0.4 pickled only the path
            return
        for (shards, _), pickled_id in zip(self._files.folders, state["ids"], strict=True):
            if shards.manifest.id != pickled_id:
                raise ValueError(
                    f"{shards.folder} was written anew after this store was pickled, so it may "
                    "hold other rows. To use those, open it with SketchStore(path)"
                )

    @property
    def _files(self) -> Reader:
        return self._reader.files if isinstance(self._reader, Held) else self._reader

    def __len__(self) -> int:
        return self._reader.samples

    def __repr__(self) -> str:
        manifest = self._reader.manifest
        factors = manifest.settings.get("factors")
        shown = {
            "rows": len(self),
            **{name: value for name, value in manifest.settings.items() if name != "side_factors"},
            "factors": factors and f"from {min(factors):.3g} to {max(factors):.3g}",
            "dtype": manifest.dtype,
            "bits": manifest.bits,
            "optimizer": manifest.optimizer and f"Adam, in the state {manifest.optimizer}",
        }
        fields = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        path = list(map(str, self.path)) if isinstance(self.path, list) else str(self.path)
        opened = f"SketchStore({path!r}, {fields})"
        if not isinstance(self._reader, Held):
            return opened
        sharded = ", sharded=True" if self._ranks else ""
        return f"{opened}.to('{self._reader.like.device}'{sharded})"

    def to(self, device: torch.device | str | int, *, sharded: bool = False) -> "SketchStore":
        """A store with the same rows, which it verifies once and holds in the device's memory.

        If they do not fit, it raises MemoryError. This store is not changed.

        Args:
            device: where the rows are held, and searched.
            sharded: each process of torch.distributed holds a share of the rows. All must call
                this, and later `search` with the same queries and arguments.
        """
        held = self._reader if isinstance(self._reader, Held) else None
        files = self._files
        store = SketchStore.__new__(SketchStore)
        store.path = self.path
        store._ranks = None
        if sharded:
            store._ranks = _all_ranks()
            store._reader = _hold_share(store._ranks, files, device)
            return store
        target = resolved_device(device, files.like)
        if held and held.like.device == target and not self._ranks:
            return self
        store._reader = Held(files, target, range(len(self)))
        return store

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
        curvature: "Fitted | Sketches | SketchStore | None" = None,
        device: torch.device | str | int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Finds the rows with the highest scores for each query, in bounded memory.

        A row with a NaN or an infinity is left out, with a warning.

        Args:
            queries: as for `scores`. Sketch them with the weights and settings of this store.
            top: the number of rows for each query. It gives all, if there are fewer.
            kind: as for `scores`. The first search by influence fits H, and a store keeps it.
            damping: as for `scores`.
            largest: if false, it finds the lowest scores.
            rows: indices or a boolean mask, to search only those. H is still that of all rows.
            curvature: as for `scores`.
            device: where to compute and return the results. By default they are on the queries'
                device, and so is the work, unless the store is held on a GPU.

        Returns:
            The scores and the row numbers, each (queries, top), with the best first. Of equal
            scores, the lower row comes first.
        """

        def search_own_rows() -> tuple[Request, Found]:
            count = _checks.in_range("top", top, 1)
            chosen = None if rows is None else row_numbers("rows", rows, len(self)).unique()
            table, scorer = prepare_scoring(
                as_source(queries), self._reader, kind, damping, as_source(curvature), device
            )
            request = Request(count, None)
            if self._ranks:
                request = Request(count, (kind, bool(largest), chosen is None or checksum(chosen)))
                chosen = _within(_share_of(self._ranks, len(self)), chosen)
            result_device = resolved_device(device, table.like)
            is_sharded = self._ranks is not None
            found = scorer.search(table, count, bool(largest), chosen, result_device, is_sharded)
            return request, found

        if self._ranks:
            found = search_together(self._ranks, search_own_rows)
        else:
            _, found = search_own_rows()
        warn_of_left_out(found.left_out, "is left out")
        values, numbers = found.for_user(bool(largest))
        if is_one_row(queries):
            return values[0], numbers[0]
        return values, numbers


def reader_of(store: SketchStore) -> Stored:
    return store._reader


def as_source(sketches: Any) -> Any:
    """A store's reader, and anything else as it is."""
    return reader_of(sketches) if isinstance(sketches, SketchStore) else sketches


def _ids_of(files: Reader) -> list[str]:
    return [shards.manifest.id for shards, _ in files.folders]


def _all_ranks() -> Ranks:
    if not (distributed.is_available() and distributed.is_initialized()):
        raise RuntimeError(
            "sharded=True divides the store among the processes of torch.distributed: call "
            "torch.distributed.init_process_group() first"
        )
    return Ranks()


def _share_of(ranks: Ranks, samples: int) -> range:
    return range(ranks.rank * samples // ranks.count, (ranks.rank + 1) * samples // ranks.count)


def _within(share: range, rows: Tensor | None) -> Tensor:
    if rows is None:
        return torch.arange(share.start, share.stop, device="cpu")
    return rows[(rows >= share.start) & (rows < share.stop)]


def _hold_share(ranks: Ranks, files: Reader, device: torch.device | str | int) -> Held:
    """If it fails on one process, it fails on all."""
    ids = ranks.each(lambda: _ids_of(files))
    for rank, own_ids in enumerate(ids):
        if own_ids != ids[0]:
            raise ValueError(
                f"all processes must shard the same store, but that of rank {rank} is not rank 0's"
            )
    held: list[Held] = []
    share = _share_of(ranks, files.samples)
    ranks.each(lambda: held.append(Held(files, resolved_device(device, files.like), share)))
    return held[0]
