"""The linear datamodeling score (LDS), and how uncertain it is.

A query's LDS is the rank correlation, over random halves of the training set, between the sum of
a half's scores and how low the query's loss is after training on that half.
"""

from typing import NamedTuple

import torch
from torch import Tensor

STANDARD_ERRORS = 1.96  # for an interval of 95%


class Estimate(NamedTuple):
    """A value, and what it becomes without each half and without each query (the jackknife)."""

    value: float
    without_halves: Tensor
    without_queries: Tensor

    def over(self, other: "Estimate") -> "Estimate":
        """Both have the same halves and queries, so much of their error cancels."""
        return Estimate(*(ours / theirs for ours, theirs in zip(self, other, strict=True)))

    def margin(self) -> float:
        parts = self.without_halves, self.without_queries
        variance = sum((len(part) - 1) * float(part.var(correction=0)) for part in parts)
        return STANDARD_ERRORS * variance**0.5


def lds(predicted: Tensor, losses: Tensor) -> Estimate:
    """Both are (halves, queries)."""
    of_queries = _correlations(predicted, losses)
    without_halves = []
    for half in range(len(losses)):
        others = torch.arange(len(losses)) != half
        without_halves.append(_correlations(predicted[others], losses[others]).mean())
    without_queries = (of_queries.sum() - of_queries) / (len(of_queries) - 1)
    return Estimate(float(of_queries.mean()), torch.stack(without_halves), without_queries)


def _correlations(predicted: Tensor, losses: Tensor) -> Tensor:
    ranks = [each.argsort(0).argsort(0).double() for each in (predicted, -losses)]
    middle = (len(losses) - 1) / 2
    return torch.cosine_similarity(ranks[0] - middle, ranks[1] - middle, dim=0)
