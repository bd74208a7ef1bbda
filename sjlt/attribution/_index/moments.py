"""Measures how large the gradients are in each row and column of each parameter.

With random signs on the losses, the square of a batch's ordinary gradient is an unbiased estimate
of the sum of its samples' squares. So this needs no per-sample gradients, and serves any model.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._capture.purpose import PLAIN
from sjlt.attribution._engine.forward import Forward, Loss
from sjlt.attribution._engine.rounding import coarsest
from sjlt.attribution._engine.step import Step
from sjlt.attribution._index.data import Batch
from sjlt.attribution._index.stage import Job, Work
from sjlt.attribution._job.samples import check_count
from sjlt.attribution._ranks.torch_private import ddp_without_collectives
from sjlt.attribution._state import State
from sjlt.attribution._store.products import numbers_at_once


class Moments(NamedTuple):
    """Sums of squares, on the CPU. A parameter that is no matrix counts as one entry."""

    rows: Tensor
    columns: Tensor


class MomentSums:
    """A batch's result holds its dtype's epsilon, and then each parameter's rows and columns."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._sizes = [size for parameter in parameters for size in _sides(parameter.shape)]
        self._sums = torch.zeros(1 + sum(self._sizes), dtype=torch.float64, device="cpu")

    def add(self, result: Tensor) -> None:
        if result.device != self._sums.device:
            self._sums = self._sums.to(result.device)
        # A batch does not count if its gradient is not finite, as it may be with finite losses.
        self._sums[1:] += result[1:].where(result.sum().isfinite(), 0)
        self._sums[0] = self._sums[0].maximum(result[0])

    def state(self) -> dict[str, Tensor]:
        return {"sums": self._sums}

    def restore(self, state: dict[str, Tensor]) -> None:
        self._sums = state["sums"].clone()

    def epsilon(self) -> float:
        """Of the coarsest dtype in which the gradients were computed."""
        return float(self._sums[0])

    def by_parameter(self) -> list[Moments]:
        sides = self._sums[1:].cpu().split(self._sizes)
        return [Moments(*pair) for pair in zip(sides[::2], sides[1::2], strict=True)]


@contextlib.contextmanager
def measuring(job: Job, state: State, loss: Loss) -> Iterator[Work]:
    with state.watching(loss) as (trainable, loss_in_lockstep), ddp_without_collectives():
        parameters = trainable.parameters
        device = trainable.devices[0]

        def measure(batch: Batch) -> Tensor:
            forward = Forward(trainable, PLAIN, loss_in_lockstep, batch.contents)
            check_count(batch.rows, forward.samples)
            are_finite = forward.losses.isfinite().tolist()
            counted = sum(are_finite[: batch.counted])
            if counted and not all(are_finite):  # even with a weight of 0, a NaN would spoil all
                del forward
                rows = list(itertools.compress(batch.rows, are_finite))
                return measure(job.data.batch_of(rows, counted, job.seed))
            found: dict[int, Tensor] = {}

            def receive(index: int, gradient: Tensor) -> None:
                squares = _squares(gradient)
                found[index] = found[index] + squares if index in found else squares

            signs = 2 * torch.randint(2, (forward.samples,), device="cpu") - 1
            signs[batch.counted :] = 0
            Step(forward).plain_gradients(receive, signs, keeps_graph=False)
            epsilon = torch.finfo(coarsest(forward.dtypes | {parameters[0].dtype})).eps
            parts = [torch.full((1,), epsilon, dtype=torch.float64, device=device)]
            for index, parameter in enumerate(parameters):
                if index in found:
                    parts.append(found[index].to(device))
                else:
                    parts.append(parts[0].new_zeros(sum(_sides(parameter.shape))))
            return torch.cat(parts)

        yield measure


def _sides(shape: torch.Size) -> tuple[int, int]:
    return (shape[0], shape[1]) if len(shape) == 2 else (1, 1)


def _squares(gradient: Tensor) -> Tensor:
    """Their sums in each row, and then in each column, in float64."""
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    if gradient.dim() != 2 or not gradient.numel():
        total: Tensor = torch.linalg.vector_norm(gradient, dtype=dtype).double().square()
        return total.expand(sum(_sides(gradient.shape)))
    rows = []
    columns = gradient.new_zeros(gradient.shape[1], dtype=dtype)
    for part in gradient.split(max(1, numbers_at_once(gradient.device) // len(columns))):
        squares = part.to(dtype).square()
        rows.append(squares.sum(1))
        columns += squares.sum(0)
    return torch.cat([*rows, columns]).double()
