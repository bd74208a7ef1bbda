"""Attribution scores from stored sketches."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from sjlt import _checks

KINDS = ("dot", "cosine", "influence")
# Training sketches are read this many numbers at a time, so they may be mapped from a file.
NUMBERS_PER_PIECE = 2**24

Sketches = Tensor | Mapping[str, Tensor]


def scores(
    queries: Sketches, train: Sketches, kind: str = "dot", *, damping: float = 0.1
) -> Tensor:
    """Scores every training sample for every query, on the queries' device.

    Args:
        queries: (queries, k), or a dict of those by layer.
        train: (samples, k), or a dict with the same keys. It may be on another device.
        kind: "dot", "cosine", or "influence", which is qᵀ (H + λ I)⁻¹ g with H the mean of g gᵀ
            over the training samples. Each layer of a dict has its own H.
        damping: λ, as a multiple of the mean eigenvalue of H.

    Returns:
        (queries, samples), in at least float32. A high score means that training on the sample
        lowers the query's loss.
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, but is {kind!r}")
    if not 0 < damping < math.inf:
        raise ValueError(f"damping must be positive and finite, but is {damping}")
    pairs = _pairs(queries, train)
    first, first_train = pairs[0]
    total = first.new_zeros(len(first), len(first_train), dtype=torch.float64)
    for left, right in pairs:
        left = left.to(total)
        total += _influence(left, right, damping) if kind == "influence" else _dots(left, right)
    if kind == "cosine":
        for side, shape in ((0, (-1, 1)), (1, (1, -1))):
            squares = sum((_squares(pair[side], total) for pair in pairs), total.new_zeros(()))
            total /= squares.sqrt().where(squares != 0, 1).view(shape)
    return total.to(torch.promote_types(first.dtype, torch.float32))


def _pairs(queries: Sketches, train: Sketches) -> list[tuple[Tensor, Tensor]]:
    left, right = (each if isinstance(each, Mapping) else {"": each} for each in (queries, train))
    if left.keys() != right.keys() or not left:
        raise ValueError(
            "queries and train must be two tensors, or two dicts with the same layers, "
            f"but differ in {sorted(left.keys() ^ right.keys())}"
        )
    pairs = [(left[name], right[name]) for name in left]
    for query, sample in pairs:
        _checks.dense_input("queries", query, -1)
        _checks.dense_input("train", sample, -1)
        k = query.shape[-1]
        if (query.shape, sample.shape) != ((len(pairs[0][0]), k), (len(pairs[0][1]), k)):
            raise ValueError(
                "queries and train must be (queries, k) and (samples, k) in every layer, but are "
                f"{list(query.shape)} and {list(sample.shape)}"
            )
    return pairs


def _pieces(sketches: Tensor, like: Tensor) -> Iterator[Tensor]:
    """In float64, where the squares of small gradients do not vanish."""
    for piece in sketches.split(max(1, NUMBERS_PER_PIECE // max(1, sketches.shape[1]))):
        yield piece.to(like.device).to(like.dtype)


def _squares(sketches: Tensor, like: Tensor) -> Tensor:
    return torch.cat([piece.square().sum(1) for piece in _pieces(sketches, like)])


def _dots(queries: Tensor, train: Tensor) -> Tensor:
    return torch.cat([queries @ piece.T for piece in _pieces(train, queries)], 1)


def _influence(queries: Tensor, train: Tensor, damping: float) -> Tensor:
    samples, k = train.shape
    # With G the training sketches, (GᵀG + λ)⁻¹ Gᵀ = Gᵀ (GGᵀ + λ)⁻¹. Invert the smaller of the two.
    if samples < k:
        moments = _dots(train.to(queries), train)
    else:
        products = (piece.T @ piece for piece in _pieces(train, queries))
        moments = sum(products, next(products))
    mean_eigenvalue = moments.trace() / k
    if not mean_eigenvalue.isfinite():
        raise ValueError(
            "train must be finite for influence scores, but holds a NaN or an infinity"
        )
    moments.diagonal().add_(damping * mean_eigenvalue.where(mean_eigenvalue > 0, 1))
    factor = torch.linalg.cholesky(moments / max(1, samples))
    if samples < k:
        return torch.cholesky_solve(_dots(queries, train).T, factor).T
    return _dots(torch.cholesky_solve(queries.T, factor).T, train)
