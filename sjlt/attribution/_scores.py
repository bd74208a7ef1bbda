"""Attribution scores, and the store that searches by them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, SupportsIndex

import numpy
import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend.torch_private import is_transforming
from sjlt.attribution import _description
from sjlt.attribution._scoring.scorer import Scorer
from sjlt.attribution._store.files import local_path
from sjlt.attribution._store.reader import Reader
from sjlt.attribution._store.tables import InMemory, Table, matching

Sketches = Tensor | Mapping[str, Tensor]
Folder = str | os.PathLike[str]
Rows = slice | Sequence[int] | Sequence[bool] | Tensor


class SketchStore:
    """The sketches that `sketch_to_store` wrote to a folder. They stay on the disk.

    Given a list of folders with the same settings and weights, it has their rows in that order.
    An incomplete store is an error. Each read checks the bytes that it reads.
    """

    def __init__(self, path: Folder | Sequence[Folder]) -> None:
        self.path: Any = (
            local_path(path) if isinstance(path, (str, os.PathLike)) else [*map(local_path, path)]
        )
        self._reader = Reader(self.path if isinstance(self.path, list) else [self.path])

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SketchStore.__init__(self, state["path"])

    def __len__(self) -> int:
        return self._reader.samples

    def __repr__(self) -> str:
        manifest = self._reader.manifest
        shown = {"rows": len(self), **manifest.settings, "dtype": manifest.dtype}
        shown["bits"] = manifest.bits
        shown["optimizer"] = manifest.optimizer and f"Adam, in the state {manifest.optimizer}"
        path = list(map(str, self.path)) if isinstance(self.path, list) else str(self.path)
        return f"SketchStore({path!r}, {', '.join(f'{a}={b!r}' for a, b in shown.items())})"

    def __getitem__(self, index: SupportsIndex | Rows) -> Any:
        """Rows on the CPU: a tensor, or a dict of them if the store is per layer."""
        numbers, manifest = _row_numbers("a store's index", index, len(self)), self._reader.manifest
        if (numbers.flatten().diff() > 0).all():
            rows = self._reader.rows(numbers.flatten())
            rows = rows.view(*numbers.shape, rows.shape[1])
        else:
            distinct, places = numbers.unique(return_inverse=True)
            rows = self._reader.rows(distinct)[places]
        _description.mark(rows, _description.origin_of_store(manifest))
        if (layers := manifest.layers) is None:
            return rows
        return dict(zip(layers, rows.chunk(len(layers), -1), strict=True))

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
        chosen = None if rows is None else _row_numbers("rows", rows, len(self)).unique()
        top = min(_checks.in_range("top", top, 1), len(self if chosen is None else chosen))
        table, scorer = _scorer(queries, self, kind, damping, curvature, device)
        values, numbers = scorer.search(table, top, bool(largest), chosen)
        scorer.report_left_out("is left out")
        return (values[0], numbers[0]) if _is_one_row(queries) else (values, numbers)


def scores(
    queries: Sketches | SketchStore,
    train: Sketches | SketchStore,
    kind: str = "dot",
    *,
    damping: float | None = None,
    curvature: Sketches | SketchStore | None = None,
) -> Tensor:
    """Scores every training sample for every query, on the queries' device.

    Args:
        queries: (queries, k) or (k,), a dict of those for some or all layers, or a store.
        train: (samples, k), a dict of those by layer, or a store. It may be on another device.
        kind: "dot", "cosine", or "influence", which is qᵀ (H + λ I)⁻¹ g with H the mean of g gᵀ
            over the training samples. Each layer of a dict has its own H.
        damping: λ, as a multiple of the mean eigenvalue of H. None chooses it from H's spectrum.
        curvature: sketches or a store, from which H is made in place of `train`.

    Returns:
        (queries, samples), in at least float32. A high score means that training on the sample
        lowers the query's loss. A sample with a NaN or an infinity scores −∞, with a warning.
    """
    table, scorer = _scorer(queries, train, kind, damping, curvature, None)
    result = scorer.scores(table)
    if not (_is_traced() or result.is_meta):
        scorer.report_left_out("scores -inf")
    return result[0] if _is_one_row(queries) else result


def self_scores(
    train: Sketches | SketchStore,
    kind: str = "influence",
    *,
    damping: float | None = None,
    curvature: Sketches | SketchStore | None = None,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """Each row's score against itself, as (rows,). Mislabelled samples tend to have high ones.

    The arguments are those of `scores`. It computes on `device`, by default that of `train`.
    """
    _, scorer = _scorer(train, train, kind, damping, curvature, device)
    result = scorer.self_scores()
    scorer.report_left_out("scores -inf")
    return result


def _scorer(
    queries: Any, train: Any, kind: str, damping: float | None, curvature: Any, device: Any
) -> tuple[Table, Scorer]:
    if curvature is not None and kind != "influence":
        raise ValueError(f"curvature is only for kind='influence', but kind is {kind!r}")
    right = _table("train", train)
    left = right if queries is train else _table("queries", _as_rows(queries))
    basis = right if curvature is None else _table("curvature", curvature)
    if not _is_traced():
        for name, other in (("queries", queries), ("curvature", curvature)):
            _description.check_comparable(name, _origin(other), _origin(train))
    if curvature is not None and not basis.samples:
        raise ValueError("curvature must hold at least one sketch, but is empty")
    kept = (
        basis.curvatures[torch.is_inference_mode_enabled()] if isinstance(basis, Reader) else None
    )
    right = matching("train", right, "queries", left)
    basis = right if curvature is None else matching("curvature", basis, "queries", left)
    device = left.like.device if device is None else torch.device(device)
    return left, Scorer(right, kind, damping, basis, kept, device)


def _is_traced() -> bool:
    """Neither a compiled graph nor vmap can branch on values, or see a tensor's storage."""
    return torch.compiler.is_compiling() or is_transforming()


def _first_layer(sketches: Any) -> Any:
    return next(iter(sketches.values()), None) if isinstance(sketches, Mapping) else sketches


def _is_one_row(queries: Any) -> bool:
    return isinstance(first := _first_layer(queries), Tensor) and first.dim() == 1


def _as_rows(queries: Any) -> Any:
    if not _is_one_row(queries):
        return queries
    return (
        queries[None] if isinstance(queries, Tensor) else {a: b[None] for a, b in queries.items()}
    )


def _origin(sketches: Any) -> _description.Origin | None:
    if isinstance(sketches, SketchStore):
        return _description.origin_of_store(reader_of(sketches).manifest)
    return _description.origin_of(_first_layer(sketches))


def _table(name: str, sketches: Sketches | SketchStore) -> Table:
    return reader_of(sketches) if isinstance(sketches, SketchStore) else InMemory(name, sketches)


def reader_of(store: SketchStore) -> Reader:
    return store._reader


def _row_numbers(name: str, index: Any, samples: int) -> Tensor:
    wanted = f"{name} must be an integer, a slice, or a list or tensor of integers or booleans"
    if isinstance(index, (tuple, str, set)) or index is None:
        raise TypeError(f"{wanted}, but is {index!r}")
    if isinstance(index, slice):
        own = range(samples)[index]
        return own.start + own.step * torch.arange(len(own), device="cpu")
    # PyTorch refuses NumPy's reversed arrays and unsigned scalars, and wraps a large uint64.
    if hasattr(index, "__array__") and not isinstance(index, Tensor):
        index = numpy.asarray(index).tolist()
    numbers = torch.as_tensor(index, device="cpu")
    if numbers.numel() and (numbers.is_floating_point() or numbers.is_complex()):
        raise TypeError(f"{wanted}, but is a {type(index).__name__} of {numbers.dtype}")
    if numbers.dtype == torch.uint8 and numbers.shape == (samples,):
        raise TypeError(f"{name} in uint8 could be a mask or indices: call .bool() or .long()")
    if numbers.dtype == torch.bool:
        if numbers.shape != (samples,):
            raise IndexError(f"the store has {samples} rows, but the mask is {list(numbers.shape)}")
        return numbers.nonzero()[:, 0]
    numbers = numbers.long()
    if len(outside := numbers[(numbers < -samples) | (numbers >= samples)]):
        raise IndexError(f"the store has {samples} rows, so there is no row {int(outside[0])}")
    return numbers % samples
