"""Checks the arguments that `scores`, `self_scores` and `search` share, and makes their scorer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sjlt._backend.torch_private import is_transforming
from sjlt.attribution._description import Origin, check_comparable, origin_of, origin_of_store
from sjlt.attribution._scoring.scorer import Scorer
from sjlt.attribution._store.reader import Reader
from sjlt.attribution._store.tables import InMemory, Table, matching

Sketches = Tensor | Mapping[str, Tensor]
Source = Sketches | Reader


def prepare_scoring(
    queries: Source,
    train: Source,
    kind: str,
    damping: float | None,
    curvature: Source | None,
    device: torch.device | str | int | None,
) -> tuple[Table, Scorer]:
    """The queries as a table, and a scorer for the layers that they have."""
    if curvature is not None and kind != "influence":
        raise ValueError(f"curvature is only for kind='influence', but kind is {kind!r}")
    train_table = _table("train", train)
    query_table = train_table if queries is train else _table("queries", _as_rows(queries))
    curvature_table = train_table if curvature is None else _table("curvature", curvature)

    if not is_traced():
        check_comparable("queries", _origin(queries), _origin(train))
        check_comparable("curvature", _origin(curvature), _origin(train))
    if curvature is not None and not curvature_table.samples:
        raise ValueError("curvature must hold at least one sketch, but is empty")

    cache = None
    if isinstance(curvature_table, Reader):
        cache = curvature_table.curvatures[torch.is_inference_mode_enabled()]

    train_table = matching("train", train_table, "queries", query_table)
    if curvature is None:
        curvature_table = train_table
    else:
        curvature_table = matching("curvature", curvature_table, "queries", query_table)
    device = query_table.like.device if device is None else torch.device(device)
    return query_table, Scorer(train_table, kind, damping, curvature_table, cache, device)


def is_traced() -> bool:
    """Neither a compiled graph nor vmap can branch on values, or see a tensor's storage."""
    return torch.compiler.is_compiling() or is_transforming()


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


def _origin(source: Source | None) -> Origin | None:
    if isinstance(source, Reader):
        return origin_of_store(source.manifest)
    return origin_of(_first_layer(source))


def _table(name: str, source: Source) -> Table:
    return source if isinstance(source, Reader) else InMemory(name, source)
