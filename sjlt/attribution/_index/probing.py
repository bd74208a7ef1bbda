"""Tries `curvature_loss` on some samples, to know whether it is random and to know it again."""

from typing import NamedTuple

import torch
from torch import Tensor

from sjlt._modules.functional import project
from sjlt.attribution._engine.forward import Loss
from sjlt.attribution._engine.rounding import tolerance
from sjlt.attribution._index.data import Batch
from sjlt.attribution._index.stage import Job, Stage
from sjlt.attribution._index.stamps import Stamp
from sjlt.attribution._job.samples import check_count
from sjlt.attribution._randomness import RandomState
from sjlt.attribution._sketching.batches import BatchSketcher
from sjlt.attribution._state import State

FEW_ROWS = 8  # which show whether the loss is random
# To know a loss again takes more: a sure model draws the same label for most samples, whatever
# the temperature, and H comes mostly from the other ones.
MAX_ROWS = 256
CURVATURE_ROWS_PER_ROW = 4  # at least, so that a small job stays small
BATCH_SIZE = 2  # which almost any job allows, so that the user's may change
NUMBERS_PER_ROW = 16


class ProbedLoss(NamedTuple):
    loss: Loss
    is_random: bool
    numbers: list[float]  # from the sketches of some rows
    tolerance: float  # the share by which rounding may move them


def probe_loss(job: Job, state: State, loss: Loss, curvature_rows: int) -> ProbedLoss:
    with state.sketching_batches(loss) as sketching:
        probe = _Probe(job, state, sketching)
        few = probe.stamp(FEW_ROWS, job.seed)
        # A sure model draws the same labels each time, so the results alone would not show it.
        is_random = probe.has_drawn or not few.matches(probe.stamp(FEW_ROWS, job.seed ^ 1))
        count = min(max(FEW_ROWS, curvature_rows // CURVATURE_ROWS_PER_ROW), MAX_ROWS)
        many = probe.stamp(count, job.seed, may_repeat=is_random)

    def outcome() -> tuple[bool, list[float], float]:
        if not probe.has_finite_row:
            raise ValueError(
                "the gradients must be finite, but those of all the samples that were tried hold a "
                "NaN or an infinity: check the loss and the data, and whether float16 overflows"
            )
        return is_random, many.probe, many.tolerance

    return ProbedLoss(loss, *job.ranks.first(outcome))


def sketches_of(sketching: BatchSketcher, batch: Batch) -> Tensor:
    sketches = sketching.sketch(batch.contents)[0]
    check_count(batch.rows, len(sketches))
    return sketches[: batch.counted]


class _Probe:
    def __init__(self, job: Job, state: State, sketching: BatchSketcher) -> None:
        self._job = job
        self._state = state
        self._sketching = sketching
        self.has_drawn = False
        self.has_finite_row = False

    def stamp(self, count: int, noise_seed: int, may_repeat: bool = False) -> Stamp:
        rows = self._job.data.chosen_rows(count, self._job.seed, may_repeat)
        stage = Stage(self._job, self._state, rows, BATCH_SIZE)
        results = stage.results(self._summarize, stage.all_batches(), noise_seed)
        numbers = torch.cat(list(results)).cpu().double()
        self.has_finite_row |= bool(numbers.isfinite().all(1).any())
        finite_numbers = numbers.nan_to_num(0, 0, 0).flatten().tolist()
        return Stamp("", finite_numbers, tolerance(self._sketching.dtypes))

    def _summarize(self, batch: Batch) -> Tensor:
        random_state = RandomState(self._state.plan.devices)
        sketches = sketches_of(self._sketching, batch)
        self.has_drawn |= random_state.has_torch_drawn()
        return project(sketches, NUMBERS_PER_ROW, seed=0)
