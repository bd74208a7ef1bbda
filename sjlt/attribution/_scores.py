"""Attribution scores, and the store that searches by them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, SupportsIndex

import numpy
import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend.torch_private import is_transforming
from sjlt.attribution._scoring.scorer import Scorer
from sjlt.attribution._scoring.tables import InMemory, Table
from sjlt.attribution._scoring.top import highest
from sjlt.attribution._store.reader import Reader

# Training sketches are read this many numbers at a time, so they may be mapped from a file.
NUMBERS_PER_PIECE = 2**22

Sketches = Tensor | Mapping[str, Tensor]


class SketchStore:
    """The sketches that `sketch_to_store` wrote to a folder. They stay on the disk.

    Opening checks the manifest and each shard's header and size. An incomplete store is an error.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._reader = Reader(self.path)

    def __len__(self) -> int:
        return self._reader.samples

    def __repr__(self) -> str:
        settings = self._reader.manifest.settings.items()
        shown = "".join(f", {name}={value!r}" for name, value in settings if value is not None)
        return f"SketchStore({str(self.path)!r}{shown})"

    def __getitem__(self, index: SupportsIndex | slice | Sequence[int] | Tensor) -> Any:
        """Rows as stored, on the CPU: a tensor, or a dict of them if the store is per layer."""
        reader = self._reader
        if isinstance(index, slice):
            index = range(len(self))[index]
        if (
            isinstance(index, range)
            and index.step == 1
            and 0 <= index.start <= index.stop <= len(self)
        ):
            rows = reader.rows(index.start, index.stop)
        else:
            numbers = _row_numbers(index, len(self))
            rows = reader.gathered(numbers.flatten().tolist())
            rows = rows.view(*numbers.shape, rows.shape[1])
        if (layers := reader.manifest.layers) is None:
            return rows
        return dict(zip(layers, rows.chunk(len(layers), -1), strict=True))

    @torch.no_grad()
    def search(
        self,
        queries: "Sketches | SketchStore",
        top: SupportsIndex = 10,
        kind: str = "cosine",
        damping: float = 0.1,
        *,
        device: torch.device | str | int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Finds the rows with the highest scores for each query, exactly and in bounded memory.

        A row with a NaN or an infinity is left out, with a warning.

        Args:
            queries: (queries, k), a dict of those by layer, or another store. Sketch them with the
                weights and settings that made this store. Only another store's can be checked.
            top: the number of rows for each query. It gives all, if the store has fewer.
            kind: as for `scores`. The first search by influence fits H, and this object keeps it.
            damping: as for `scores`.
            device: where to compute. By default the queries' device, which for a store is the CPU.

        Returns:
            The scores and the row numbers, each (queries, top), with the highest first. Of equal
            scores, the lower row comes first.
        """
        top = min(_checks.in_range("top", top, 1), len(self))
        scorer = _scorer(queries, self, kind, damping, device, top)
        values = scorer.empty(top)
        indices = torch.empty_like(values, dtype=torch.int64)
        for own, block in scorer.blocks():
            if len(faulty := (~block.sum(1).isfinite()).nonzero()):
                raise ValueError(
                    f"queries must be finite, but row {own.start + int(faulty[0])} holds a NaN or "
                    "an infinity"
                )
            values[own], indices[own] = highest(scorer.tiles(block), top)
        found = len(self) - scorer.report_left_out("is left out", stacklevel=3)
        return values[:, :found], indices[:, :found]


def scores(
    queries: Sketches | SketchStore,
    train: Sketches | SketchStore,
    kind: str = "dot",
    *,
    damping: float = 0.1,
) -> Tensor:
    """Scores every training sample for every query, on the queries' device.

    Args:
        queries: (queries, k), a dict of those by layer, or a store.
        train: (samples, k), a dict with the same keys, or a store. It may be on another device.
        kind: "dot", "cosine", or "influence", which is qᵀ (H + λ I)⁻¹ g with H the mean of g gᵀ
            over the training samples. Each layer of a dict has its own H.
        damping: λ, as a multiple of the mean eigenvalue of H.

    Returns:
        (queries, samples), in at least float32. A high score means that training on the sample
        lowers the query's loss. A sample with a NaN or an infinity scores −∞, with a warning.
    """
    scorer = _scorer(queries, train, kind, damping)
    result = scorer.empty()
    for own, block in scorer.blocks():
        for columns, tile in scorer.tiles(block):
            result[own, columns] = tile
    # The warning depends on values, which neither a compiled graph nor vmap can branch on.
    if not (torch.compiler.is_compiling() or is_transforming() or result.is_meta):
        scorer.report_left_out("scores -inf", stacklevel=2)
    return result


def _scorer(
    queries: Any, train: Any, kind: str, damping: float, device: Any = None, top: int = 0
) -> Scorer:
    left, right = _table("queries", queries), _table("train", train)
    if (
        isinstance(left, Reader)
        and isinstance(right, Reader)
        and (differences := left.manifest.differences(right.manifest, for_queries=True))
    ):
        raise ValueError(
            f"the queries in {queries.path} were not sketched as {train.path} was. For the "
            f"queries, {differences}"
        )
    if device is None:
        device = left.device if isinstance(left, InMemory) else "cpu"
    kept = right.curvatures if isinstance(right, Reader) else None
    return Scorer(left, right, kind, damping, torch.device(device), NUMBERS_PER_PIECE, kept, top)


def _table(name: str, sketches: Sketches | SketchStore) -> Table:
    return reader_of(sketches) if isinstance(sketches, SketchStore) else InMemory(name, sketches)


def reader_of(store: SketchStore) -> Reader:
    return store._reader


def _row_numbers(index: Any, samples: int) -> Tensor:
    wanted = "a store's index must be an integer, a slice, or a list or tensor of integers"
    if isinstance(index, (tuple, str)) or index is None:
        raise TypeError(f"{wanted}, but is {index!r}")
    # PyTorch refuses NumPy's reversed arrays and unsigned scalars, and wraps a large uint64.
    if isinstance(index, (numpy.ndarray, numpy.generic)):
        numbers = torch.as_tensor(index.tolist(), device="cpu")
    else:
        numbers = torch.as_tensor(index, device="cpu")
    is_inexact = numbers.is_floating_point() or numbers.is_complex()
    if numbers.numel() and (is_inexact or numbers.dtype == torch.bool):
        raise TypeError(f"{wanted}, but is a {type(index).__name__} of {numbers.dtype}")
    numbers = numbers.long()
    if len(outside := numbers[(numbers < -samples) | (numbers >= samples)]):
        raise IndexError(f"the store has {samples} rows, so there is no row {int(outside[0])}")
    return numbers % samples
