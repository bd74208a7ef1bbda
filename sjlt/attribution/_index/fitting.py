"""Fits an index's H on a stream of sketches, which are never stored."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt._modules.functional import project
from sjlt.attribution._description import origin_of_store
from sjlt.attribution._engine.forward import Loss
from sjlt.attribution._engine.rounding import tolerance
from sjlt.attribution._index import defaults
from sjlt.attribution._index.folder import Contents
from sjlt.attribution._index.stage import Job, Stage, Work
from sjlt.attribution._index.stamps import Stamp, digest
from sjlt.attribution._job.samples import check_count
from sjlt.attribution._randomness import RandomState
from sjlt.attribution._scoring import spectrum_file
from sjlt.attribution._scoring.spectrum_fit import SpectraFit
from sjlt.attribution._sketching.batches import BatchSketcher
from sjlt.attribution._state import State
from sjlt.attribution._store.manifest import Manifest
from sjlt.attribution._store.tables import InMemory

# A few rows show whether the loss is random, and whether it is the one that H was fitted with.
PROBED_ROWS = 8
PROBED_BATCH_SIZE = 2  # which almost any job allows, so that the user's may change
PROBE_WIDTH = 16


class ProbedLoss(NamedTuple):
    loss: Loss
    is_random: bool
    numbers: list[float]  # from the sketches of a few rows
    tolerance: float  # the share by which rounding may move them


def ensure_curvature(
    job: Job, state: State, probed: ProbedLoss, wanted_rows: int, store: Manifest
) -> None:
    """Completes the index. An H from other rows or another loss is replaced."""
    folder = job.folder
    rows = job.data.chosen_rows(wanted_rows, job.seed, may_repeat=probed.is_random)
    stamp = Stamp(digest(store.id, len(rows), probed.is_random), probed.numbers, probed.tolerance)

    def is_fitted() -> bool:
        return stamp.matches(folder.read_contents().curvature) and _is_intact(job)

    if job.ranks.first(is_fitted):
        job.ranks.first(folder.forget_progress)  # if a job was killed at its very end
        return
    totals: list[_Rows] = []
    job.ranks.first(lambda: totals.append(_Rows(state, len(rows))))
    stage = Stage(job, state, rows, job.data.batch_size)
    stage.run("Fitting H", stamp, _sketching(state, probed.loss), totals[0] if totals else None)

    def finish() -> None:
        spectra = totals.pop().fit.finish(is_compact=True)
        folder.write_contents(Contents())  # so that no stamp outlasts its H
        spectrum_file.write(folder.curvature, spectra, origin_of_store(store)._asdict())
        folder.write_contents(Contents(job.data.safe_batch_size, store.id, stamp))
        folder.forget_progress()

    job.ranks.first(finish)


def scoring_device(state: State) -> torch.device:
    """Where the model is now, unless that may have no float64."""
    device = state.plan.parameters[0].device
    return device if device.type == "cuda" else torch.device("cpu")


def _is_intact(job: Job) -> bool:
    try:
        spectrum_file.verify(job.folder.curvature)
    except (FileNotFoundError, ValueError):
        return False
    return True


class _Rows:
    def __init__(self, state: State, rows: int) -> None:
        k = state.plan.settings.matrix.k
        directions = min(defaults.directions(k), rows)
        self.fit = SpectraFit({"": k}, directions, scoring_device(state))

    def add(self, result: Tensor) -> None:
        self.fit.add(InMemory("sketches", result))

    def state(self) -> dict[str, Tensor]:
        return self.fit.state()

    def restore(self, state: dict[str, Tensor]) -> None:
        self.fit.restore(state)


@contextlib.contextmanager
def _sketching(state: State, loss: Loss) -> Iterator[Work]:
    with state.sketching_batches(loss) as sketching:
        yield lambda batch, rows: _sketch(sketching, batch, rows)


def _sketch(sketching: BatchSketcher, batch: Any, rows: list[int]) -> Tensor:
    sketches = sketching.sketch(batch)[0]
    check_count(rows, len(sketches))
    return sketches


def probe_loss(job: Job, state: State, loss: Loss) -> ProbedLoss:
    stage = Stage(job, state, job.data.chosen_rows(PROBED_ROWS, job.seed), PROBED_BATCH_SIZE)
    has_drawn = False
    with state.sketching_batches(loss) as sketching:

        def summarize(batch: Any, rows: list[int]) -> Tensor:
            nonlocal has_drawn
            random_state = RandomState(state.plan.devices)
            sketches = _sketch(sketching, batch, rows)
            # A sure model draws the same labels each time, so the results alone would not show it.
            has_drawn = has_drawn or random_state.has_torch_drawn()
            return project(sketches, PROBE_WIDTH, seed=0).cpu().double().nan_to_num(0, 0, 0)

        def probe(seed: int) -> Stamp:
            numbers = torch.cat(list(stage.results(summarize, stage.all_batches(), seed)))
            return Stamp("", numbers.flatten().tolist(), tolerance(sketching.dtypes))

        first = probe(job.seed)
        is_random = has_drawn or not first.matches(probe(job.seed ^ 1))
    return ProbedLoss(loss, *job.ranks.first(lambda: (is_random, first.probe, first.tolerance)))
