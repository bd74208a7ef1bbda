"""Finds stored rows that this job would not have written."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator

import numpy
import torch
from torch import Tensor

from sjlt._core.matrix import Matrix
from sjlt.attribution._job.batching import spread
from sjlt.attribution._job.samples import OWN_GENERATOR, Samples
from sjlt.attribution._store.manifest import DTYPES
from sjlt.attribution._store.shards import RECORD, Array, Shards

CHECKED_BATCHES, FEW_ROWS = 4, 8
CLOSE = 1e-3  # for a few rows to stand for their batch
ON_OTHER_HARDWARE = 0.2
ADVICE = "The store is unchanged. Choose another folder, or delete this one"

# From batches' rows to each one's records, and the error that rounding explains.
Replay = Callable[[list[list[int]]], Generator[tuple[Array, float], None, None]]


def sums_of(sketches: Tensor) -> Tensor:
    """From (samples, layers, k) to the few numbers that a row's record keeps."""
    return Matrix(RECORD["sums"].shape[0], 1).project(sketches.flatten(1), 1, True).float()


def check_samples(shards: Shards, stored: list[range], samples: Samples) -> None:
    if shards.manifest.format == 1:
        if stored:
            samples.warn_once("a store of format 1 has no digests of its samples", "them")
        return

    def batches() -> Iterator[tuple[list[int], Array]]:
        """As they were first read, since random draws and padding may depend on the batch."""
        for shard in stored:
            records = shards.records(shard)
            order = numpy.argsort(records["batch"], kind="stable")
            for own in numpy.split(order, numpy.diff(records["batch"][order]).nonzero()[0] + 1):
                yield (own + shard.start).tolist(), records["digest"][own]

    ahead, behind = itertools.tee(batches())
    loader = samples.loader((rows for rows, _ in ahead), False)
    for loaded, (_, digests) in zip(loader, behind, strict=True):
        if (row := samples.first_change(loaded, digests)) is not None:
            raise ValueError(
                f"sample {row} is not the one that row {row} of {shards.folder} was made from: the "
                f"data set's samples or their order have changed. {ADVICE}"
            )


def check_sketches(
    shards: Shards, stored: list[range], samples: Samples, batch_size: int, replay: Replay
) -> None:
    """Noise in the loss, or rounding, may depend on the whole batch. Mostly a few rows do."""
    for rows, wanted in _some_batches(shards, stored, batch_size):
        step = -(len(rows) // -min(FEW_ROWS, batch_size))
        if step > 1:
            with contextlib.suppress(Exception):  # the user's code may need a whole batch
                found = next(replay([rows[::step]]))[0]
                if _error(found, wanted[::step]) <= CLOSE:
                    continue
        with contextlib.closing(replay([rows, rows])) as attempts:
            found, allowed = next(attempts)
            if (error := _error(found, wanted)) <= allowed:
                continue
            if numpy.isnan(error):
                return samples.warn_once(*OWN_GENERATOR)
            if not _error(next(attempts)[0], found) <= allowed:
                reason = "the loss or collate_fn draws random numbers that cannot be replayed"
                return samples.warn_once(reason, "either")
        raise ValueError(
            f"row {rows[0]} of {shards.folder} and others differ by {error:.1%} when they are "
            "sketched again: the loss, collate_fn, the precision or the model's code has changed. "
            + ADVICE
        )


def _error(found: Array, wanted: Array) -> float:
    """The largest relative error of a row, among those whose samples were drawn alike, or NaN."""
    are_alike = (found["digest"] == wanted["digest"]).all(1) | ~wanted["digest"].any(1)
    if not are_alike.any():
        return numpy.nan
    new, old = (each["sums"][are_alike].astype(float) for each in (found, wanted))
    is_finite = numpy.isfinite(old).all(1)
    if (numpy.isfinite(new).all(1) != is_finite).any():
        return numpy.inf
    if not is_finite.any():
        return 0.0
    errors, sizes = (
        numpy.hypot.reduce(x[is_finite], 1) for x in (new - numpy.nan_to_num(old), old)
    )
    # A gradient near zero has a large relative error.
    return float((errors / numpy.maximum(sizes, sizes.mean() or 1e-300)).max())


def _some_batches(
    shards: Shards, stored: list[range], batch_size: int
) -> Iterator[tuple[list[int], Array]]:
    """Their rows and records. Format 1 has none, so they are made up from its sketches."""
    stops, seen = list(itertools.accumulate(map(len, stored))), set()
    for place in spread(stops[-1], CHECKED_BATCHES).tolist():
        number = int(numpy.searchsorted(stops, place, "right"))
        shard, place = stored[number], place - stops[number] + len(stored[number])
        if shards.manifest.format > 1:
            records = shards.records(shard)
            places = numpy.flatnonzero(records["batch"] == records["batch"][place])
            rows, records = places + shard.start, records[places]
        else:
            first = shard[place] - shard[place] % batch_size
            rows = numpy.arange(max(first, shard.start), min(first + batch_size, shard.stop))
            layers, records = shards.manifest.row_shape[0], numpy.zeros(len(rows), RECORD)
            data = torch.empty(len(rows), layers, shards.manifest.cell_bytes, dtype=torch.uint8)
            shards.read(shard, rows, numpy.arange(layers), data.numpy())
            records["sums"] = sums_of(data.view(DTYPES[shards.manifest.dtype])).numpy()
        if rows[0] not in seen:
            seen.add(rows[0])
            yield rows.tolist(), records
