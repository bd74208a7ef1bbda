"""Fits an index's H on a stream of sketches, which are never stored."""

import contextlib
import functools
from collections.abc import Iterator

import numpy
import torch
from torch import Tensor

from sjlt.attribution._description import origin_of_store
from sjlt.attribution._engine.forward import Loss
from sjlt.attribution._index import defaults
from sjlt.attribution._index.folder import Contents
from sjlt.attribution._index.probing import ProbedLoss, sketches_of
from sjlt.attribution._index.stage import Job, Stage, Work
from sjlt.attribution._index.stamps import Stamp, digest
from sjlt.attribution._scoring import spectrum_file
from sjlt.attribution._scoring.spectrum_fit import SpectraFit
from sjlt.attribution._state import State
from sjlt.attribution._store.manifest import Manifest
from sjlt.attribution._store.tables import InMemory


def ensure_curvature(
    job: Job, state: State, probed: ProbedLoss, wanted_rows: int, store: Manifest
) -> None:
    """Completes the index. An H from other rows or another loss is replaced."""
    folder = job.folder
    rows = job.data.chosen_rows(wanted_rows, job.seed, may_repeat=probed.is_random)
    stamp = Stamp(digest(store.id, len(rows), probed.is_random), probed.numbers, probed.tolerance)
    has_collate_fn = job.data.collate_fn is not None

    def is_fitted() -> bool:
        return stamp.matches(folder.read_contents().curvature) and _is_intact(job)

    def keep() -> None:
        folder.forget_progress()  # if a job was killed at its very end
        contents = folder.read_contents()
        if contents.has_collate_fn != has_collate_fn:
            folder.lock()
            folder.write_contents(contents._replace(has_collate_fn=has_collate_fn))

    if job.ranks.first(is_fitted):
        job.ranks.first(keep)
        return
    totals: list[_Rows] = []
    job.ranks.first(lambda: totals.append(_Rows(state, len(rows))))
    stage = Stage(job, state, rows, job.data.batch_size)
    stage.run("Fitting H", stamp, _sketching(state, probed.loss), totals[0] if totals else None)

    def finish() -> None:
        spectra = totals.pop().fit.finish(is_compact=True, sources=len(numpy.unique(rows)))
        # No stamp may outlast its H. But if a write fails, an earlier H still serves.
        folder.write_contents(folder.read_contents()._replace(curvature=None))
        spectrum_file.write(folder.curvature, spectra, origin_of_store(store)._asdict())
        folder.write_contents(Contents(job.data.safe_batch_size, store.id, stamp, has_collate_fn))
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
        self.fit = SpectraFit({"": k}, directions, scoring_device(state), rows)

    def add(self, result: Tensor) -> None:
        self.fit.add(InMemory("sketches", result))

    def state(self) -> dict[str, Tensor]:
        return self.fit.state()

    def restore(self, state: dict[str, Tensor]) -> None:
        self.fit.restore(state)


@contextlib.contextmanager
def _sketching(state: State, loss: Loss) -> Iterator[Work]:
    with state.sketching_batches(loss) as sketching:
        yield functools.partial(sketches_of, sketching)
