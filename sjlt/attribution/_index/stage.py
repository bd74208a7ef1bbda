"""A pass over some samples whose results add up to one total, on one process or many.

The processes take a batch each, and rank 0 adds their results in order. So the total does not
depend on their number, and one file holds all the progress.
"""

import contextlib
import dataclasses
import reprlib
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy
import torch
from torch import Tensor

from sjlt.attribution._index.data import Batch, Data
from sjlt.attribution._index.folder import Folder
from sjlt.attribution._index.stamps import Stamp
from sjlt.attribution._notes import noting
from sjlt.attribution._ranks.group import Ranks
from sjlt.attribution._sketching.batches import UncheckedSketchesError
from sjlt.attribution._state import State
from sjlt.attribution._store.shards import Array

# Progress is saved this often, or more rarely if saving would take over a tenth of the time.
SAVE_SECONDS = 30.0
WORK_PER_SAVE = 10
SAVED_BYTES_PER_SECOND = 5e8
COMPANIONS = 16  # that are tried, one at a time, beside a batch on which the loss fails
NO_ROOM = "the disk of {} has no room to save this stage's progress, so a kill would lose it"

Work = Callable[[Batch], Tensor]  # the result of the samples that count


class Total(Protocol):
    def add(self, result: Tensor) -> None: ...

    def state(self) -> dict[str, Tensor]:
        """It copies nothing."""

    def restore(self, state: dict[str, Tensor]) -> None: ...


@dataclasses.dataclass(frozen=True)
class Job:
    """What all stages share."""

    folder: Folder
    data: Data
    ranks: Ranks
    seed: int  # from 0 to 2³² − 1
    shows_progress: bool


class Stage:
    def __init__(self, job: Job, state: State, rows: Array, batch_size: int) -> None:
        self._job = job
        self._state = state
        self._rows = rows
        self._batching = job.data.batching_of(rows, batch_size)

    def run(
        self,
        title: str,
        stamp: Stamp,
        working: contextlib.AbstractContextManager[Work],
        total: Total | None,
    ) -> None:
        """Only rank 0 has a total. It goes on from the progress that has this stamp, if any."""
        from tqdm.auto import tqdm  # in a notebook without widgets, importing it warns

        job = self._job
        ranks = job.ranks
        progress = _Progress(job.folder, stamp, len(self._rows), total)
        is_done = ranks.first(progress.resume)
        # All ranks must count the same rounds, whatever batch size each was given.
        batches = ranks.first(lambda: self._batches(_gaps(is_done)))
        rounds = [
            batches[first : first + ranks.count] for first in range(0, len(batches), ranks.count)
        ]
        options: Any = {"total": len(is_done), "initial": int(is_done.sum()), "unit": "sample"}
        is_shown = job.shows_progress and ranks.rank == 0
        with tqdm(desc=title, disable=not is_shown, **options) as bar, progress, working as work:
            results = self.results(work, batches[ranks.rank :: ranks.count], job.seed)
            for batches_of_round in rounds:
                own_result = next(results, None)
                self._state.sharding.start_batch()  # FSDP2 may still need this rank
                for places, result in zip(batches_of_round, ranks.gather(own_result), strict=False):
                    progress.add(places, result)
                    bar.update(len(places))

    def all_batches(self) -> list[list[int]]:
        return self._batches([range(len(self._rows))])

    def results(self, work: Work, batches: list[list[int]], seed: int) -> Iterator[Tensor]:
        """For batches of places among the stage's rows."""
        samples = self._job.data.samples_of(self._rows, seed)
        for loaded in samples.loader(batches, True, has_outlines=False):
            samples.reseed("loss", loaded.rows[0], self._state.plan.devices)
            rows = self._rows[loaded.rows].tolist()
            yield self._result(work, Batch(loaded.batch, rows, len(rows)), seed)

    def _batches(self, stretches: list[range]) -> list[list[int]]:
        return [places for _, places in self._batching.batches(stretches)]

    def _result(self, work: Work, batch: Batch, seed: int) -> Tensor:
        """Many losses fail on a single sample, or on texts that are all empty.

        A stage may make such a batch where the store makes none. It then gets one more sample.
        """
        data = self._job.data
        rows = batch.rows
        with _unless_the_loss_fails():
            return work(batch)
        for companion in data.chosen_rows(COMPANIONS, seed).tolist():
            with _unless_the_loss_fails():
                return work(data.batch_of([*rows, companion], len(rows), seed))
        # The first error was not kept, as its traceback holds the graph.
        with noting(f"sjlt was working on the batch with the samples {reprlib.repr(rows)}"):
            return work(data.batch_of(rows, len(rows), seed))


class _Progress:
    """Rank 0's total, which it saves now and then, and when there is an exception."""

    def __init__(self, folder: Folder, stamp: Stamp, rows: int, total: Total | None) -> None:
        self._folder = folder
        self._stamp = stamp
        self._total = total
        self._is_done = numpy.zeros(rows, numpy.uint8)
        self._is_worth_saving = False
        self._saved_at = time.monotonic()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is not None and self._is_worth_saving:
            with contextlib.suppress(OSError, RuntimeError):  # the first error says more
                self._save()

    def resume(self) -> Array:
        """For each row, whether it is in the total."""
        assert self._total is not None
        self._folder.lock()
        state = self._folder.read_progress(self._stamp)
        if state is not None:
            self._is_done = state.pop("is_done").numpy().copy()
            self._total.restore(state)
        return self._is_done.astype(bool)

    def add(self, places: list[int], result: Tensor) -> None:
        assert self._total is not None
        self._is_worth_saving = False  # an exception may leave the total half changed
        self._total.add(result)
        self._is_done[places] = True
        self._is_worth_saving = True
        size = sum(tensor.nbytes for tensor in self._total.state().values())
        pause = max(SAVE_SECONDS, WORK_PER_SAVE * size / SAVED_BYTES_PER_SECOND)
        if time.monotonic() - self._saved_at >= pause:
            self._save()

    def _save(self) -> None:
        assert self._total is not None
        self._is_worth_saving = False
        state = {"is_done": torch.from_numpy(self._is_done), **self._total.state()}
        size = sum(tensor.nbytes for tensor in state.values())
        if self._folder.has_room_for_progress(size):
            self._folder.write_progress(self._stamp, state)
        else:  # the index itself is far smaller, and may still fit
            warnings.warn(NO_ROOM.format(self._folder.path), stacklevel=1)
        self._saved_at = time.monotonic()


@contextlib.contextmanager
def _unless_the_loss_fails() -> Iterator[None]:
    """Suppresses the errors that another batch might not give."""
    try:
        yield
    except (UncheckedSketchesError, torch.OutOfMemoryError, Warning):
        raise
    except Exception:
        return


def _gaps(is_done: Array) -> list[range]:
    edges = numpy.flatnonzero(numpy.diff(is_done, prepend=True, append=True))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
