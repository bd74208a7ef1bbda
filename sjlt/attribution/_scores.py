"""Attribution scores, from sketches in memory or in a store."""

import torch
from torch import Tensor

from sjlt.attribution._curvature import Curvature
from sjlt.attribution._score_arguments import Sketches, is_one_row, prepare_scoring
from sjlt.attribution._scoring.found import warn_of_left_out

# Pickles from release 0.4.0 and earlier look for SketchStore in this module.
from sjlt.attribution._sketch_store import SketchStore, as_source
from sjlt.attribution._store.products import is_traced


def scores(
    queries: Sketches | SketchStore,
    train: Sketches | SketchStore,
    kind: str = "dot",
    *,
    damping: float | None = None,
    curvature: Curvature | Sketches | SketchStore | None = None,
) -> Tensor:
    """Scores every training sample for every query, on the queries' device.

    Args:
        queries: (queries, k) or (k,), a dict of those for some or all layers, or a store.
        train: (samples, k), a dict of those by layer, or a store. It may be on another device.
        kind: "dot", "cosine", or "influence", which is qᵀ (H + λ I)⁻¹ g with H the mean of g gᵀ
            over the training samples. Each layer of a dict has its own H.
        damping: λ, as a multiple of the mean eigenvalue of H. None chooses it from H's spectrum.
        curvature: a `Curvature`, or sketches or a store from which H is made in place of `train`.

    Returns:
        (queries, samples), in at least float32. A high score means that training on the sample
        lowers the query's loss. A sample with a NaN or an infinity scores −∞, with a warning.
    """
    table, scorer = prepare_scoring(
        as_source(queries), as_source(train), kind, damping, as_source(curvature), None
    )
    result = scorer.scores(table)
    if not (is_traced() or result.is_meta):
        warn_of_left_out(scorer.left_out(), "scores -inf")
    return result[0] if is_one_row(queries) else result


def self_scores(
    train: Sketches | SketchStore,
    kind: str = "influence",
    *,
    damping: float | None = None,
    curvature: Curvature | Sketches | SketchStore | None = None,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """Each row's score against itself, as (rows,). Mislabelled samples tend to have high ones.

    The arguments are those of `scores`. It computes on `device`, by default that of `train`.
    """
    source = as_source(train)
    _, scorer = prepare_scoring(source, source, kind, damping, as_source(curvature), device)
    result = scorer.self_scores()
    warn_of_left_out(scorer.left_out(), "scores -inf")
    return result
