"""What a search has found, and how the processes that each searched a share merge theirs."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._ranks.group import Ranks
from sjlt.attribution._scoring.top import StreamingTopK

MAX_NAMED = 20  # rows in one warning
# Each process may sketch the queries itself, and a GPU may add in any order.
SAME_QUERY_TOLERANCE = 2**-14


class Found(NamedTuple):
    scores: Tensor  # (queries, at most top) in float64, the highest first
    rows: Tensor
    left_out: Tensor  # the rows that are not finite
    fingerprints: Tensor  # a short projection of each query, as it met the rows, if sharded
    result_like: Tensor  # has the dtype and device that the user should get
    bound: float  # of the sizes of the scores that the user gets. It does not change their order.

    def to(self, device: torch.device) -> "Found":
        scores, rows, left_out, fingerprints, like = (field.to(device) for field in self[:-1])
        return Found(scores, rows, left_out, fingerprints, like, self.bound)

    def for_user(self, largest: bool) -> tuple[Tensor, Tensor]:
        # Scores that count as equal are ordered by row, so they may rise by a rounding error.
        scores = self.scores.to(self.result_like.dtype).cummin(1).values
        scores.clamp_(-self.bound, self.bound)
        device = self.result_like.device
        return (scores if largest else -scores).to(device), self.rows.to(device)


def warn_of_left_out(rows: Tensor, outcome: str) -> None:
    if not len(rows):
        return
    noun = "rows" if len(rows) > 1 else "row"
    named = ", ".join(map(str, rows[:MAX_NAMED].tolist()))
    if len(rows) > MAX_NAMED:
        named += f" and {len(rows) - MAX_NAMED} more"
    warnings.warn(
        f"a training sketch with a NaN or an infinity {outcome}: {noun} {named}", stacklevel=3
    )


class Request(NamedTuple):
    top: int
    others: Any  # whatever else all processes must agree on, apart from the queries


def search_together(ranks: Ranks, search_share: Callable[[], tuple[Request, Found]]) -> Found:
    """Every process gets the same result, or an error. The shares rise with the rank."""
    own: list[Found] = []

    def search() -> tuple[Request, Found]:
        request, found = search_share()
        own.append(found)
        return request, found.to(torch.device("cpu"))

    outcomes = ranks.each(search)
    first_request, first = outcomes[0]
    result_like = own[0].result_like
    best = StreamingTopK(first_request.top)
    for rank, (request, found) in enumerate(outcomes):
        if request != first_request or not _have_same_queries(found, first):
            raise ValueError(
                "all processes must search a sharded store with the same queries and arguments, "
                f"but those of rank {rank} are not rank 0's"
            )
        best.add(found.scores.to(result_like.device), found.rows.to(result_like.device))
    left_out = torch.cat([found.left_out for _, found in outcomes])
    return Found(*best.result(), left_out, first.fingerprints, result_like, first.bound)


def _have_same_queries(found: Found, first: Found) -> bool:
    if found.fingerprints.shape != first.fingerprints.shape:
        return False
    distances = (found.fingerprints - first.fingerprints).norm(dim=1)
    return bool((distances <= SAME_QUERY_TOLERANCE * first.fingerprints.norm(dim=1)).all())
