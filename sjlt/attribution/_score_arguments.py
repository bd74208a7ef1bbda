"""Checks the arguments that `scores`, `self_scores` and `search` share, and makes their scorer."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._description import Origin, check_comparable, origin_of, origin_of_store
from sjlt.attribution._scoring.scorer import Scorer
from sjlt.attribution._scoring.spectrum import Spectra
from sjlt.attribution._store.held import Held
from sjlt.attribution._store.products import is_traced
from sjlt.attribution._store.reader import Reader
from sjlt.attribution._store.tables import InMemory, Table, matching

Sketches = Tensor | Mapping[str, Tensor]
Stored = Reader | Held
Source = Sketches | Stored
Device = torch.device | str | int | None


class Fitted:
    """What scoring needs of a `Curvature`."""

    def __init__(self, spectra: Spectra, origin: Origin | None) -> None:
        self.spectra = spectra
        self.origin = origin


def prepare_scoring(
    queries: Source,
    train: Source,
    kind: str,
    damping: float | None,
    curvature: Source | Fitted | None,
    device: Device,
) -> tuple[Table, Scorer]:
    """The queries as a table, and a scorer for the layers that they have."""
    if curvature is not None and kind != "influence":
        raise ValueError(f"curvature is only for kind='influence', but kind is {kind!r}")
    if isinstance(curvature, (str, os.PathLike, list, Iterator)):
        raise TypeError(
            "curvature must be sketches, a store or a Curvature, but is a "
            f"{type(curvature).__name__}: use Curvature.load(path) or Curvature(batches)"
        )
    train_table = table_of("train", train)
    query_table = train_table if queries is train else table_of("queries", _as_rows(queries))
    curvature_table: Table | Spectra = train_table
    if isinstance(curvature, Fitted):
        curvature_table = curvature.spectra
    elif curvature is not None:
        curvature_table = table_of("curvature", curvature)

    if not is_traced():
        check_comparable("queries", source_origin(queries), source_origin(train))
        check_comparable("curvature", source_origin(curvature), source_origin(train))
    if curvature is not None and not curvature_table.samples:
        raise ValueError("curvature must hold at least one sketch, but is empty")

    cache = None
    if isinstance(curvature_table, (Reader, Held)):
        cache = curvature_table.curvatures[torch.is_inference_mode_enabled()]

    train_table = matching("train", train_table, "queries", query_table)
    if curvature is None or curvature is train:
        curvature_table = train_table
    else:
        curvature_table = matching("curvature", curvature_table, "queries", query_table)
    is_held_on_accelerator = isinstance(train, Held) and not train.like.is_cpu
    device = resolved_device(device, (train_table if is_held_on_accelerator else query_table).like)
    return query_table, Scorer(train_table, kind, damping, curvature_table, cache, device)


def resolved_device(device: Device, default: Tensor) -> torch.device:
    """As a tensor would name it, so that "cuda" gets its index."""
    if isinstance(device, torch.dtype):
        raise TypeError(f"device must be a device, but is {device}")
    return default.device if device is None else torch.empty(0, device=device).device


def is_one_row(queries: Any) -> bool:
    layer = _first_layer(queries)
    return isinstance(layer, Tensor) and layer.dim() == 1


def _first_layer(sketches: Any) -> Any:
    if isinstance(sketches, Mapping):
        return next(iter(sketches.values()), None)
    return sketches


def _as_rows(queries: Any) -> Any:
    if not is_one_row(queries):
        return queries
    if isinstance(queries, Tensor):
        return queries[None]
    return {layer: row[None] for layer, row in queries.items()}


def source_origin(source: Source | Fitted | None) -> Origin | None:
    if isinstance(source, Fitted):
        return source.origin
    if isinstance(source, (Reader, Held)):
        return origin_of_store(source.manifest)
    return origin_of(_first_layer(source))


def table_of(name: str, source: Source) -> Table:
    return source if isinstance(source, (Reader, Held)) else InMemory(name, source)
