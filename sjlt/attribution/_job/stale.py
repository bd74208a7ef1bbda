"""Finds stored rows that this job would not have written."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator

import numpy
import torch
from torch import Tensor

from sjlt._core.matrix import Matrix
from sjlt._integers import ceil_div
from sjlt.attribution._job.batching import spread
from sjlt.attribution._job.samples import UNSEEDED_GENERATOR, Samples
from sjlt.attribution._store.manifest import DTYPES
from sjlt.attribution._store.shards import RECORD, Array, Shards

CHECKED_BATCHES = 4
SUBSET_ROWS = 8  # of a batch, which are tried before the whole of it
# Relative errors: for that subset to stand for its batch, and for a store from another device.
SUBSET_TOLERANCE = 1e-3
ON_OTHER_HARDWARE = 0.2
ADVICE = "The store is unchanged. Choose another folder, or delete this one"

# Sketches batches again. It yields each one's records, and the error that rounding explains.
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
            batch_starts = numpy.diff(records["batch"][order]).nonzero()[0] + 1
            for places in numpy.split(order, batch_starts):
                yield (places + shard.start).tolist(), records["digest"][places]

    to_load, to_compare = itertools.tee(batches())
    loader = samples.loader((rows for rows, _ in to_load), collates=False)
    for loaded, (_, digests) in zip(loader, to_compare, strict=True):
        row = samples.first_change(loaded, digests)
        if row is not None:
            raise ValueError(
                f"sample {row} is not the one that row {row} of {shards.folder} was made from: the "
                f"data set's samples or their order have changed. {ADVICE}"
            )


def check_sketches(
    shards: Shards, stored: list[range], samples: Samples, batch_size: int, replay: Replay
) -> None:
    """Sketches some stored batches again, and raises if they come out otherwise."""
    for rows, wanted in _some_batches(shards, stored, batch_size):
        if _subset_matches(rows, wanted, batch_size, replay):
            continue
        # Noise in the loss, or rounding, may depend on the whole batch.
        with contextlib.closing(replay([rows, rows])) as attempts:
            found, allowed = next(attempts)
            error = _error(found, wanted)
            if error <= allowed:
                continue
            if numpy.isnan(error):
                samples.warn_once(*UNSEEDED_GENERATOR)
                return
            found_again, _ = next(attempts)
            is_repeatable = _error(found_again, found) <= allowed
            if not is_repeatable:
                reason = "the loss or collate_fn draws random numbers that cannot be replayed"
                samples.warn_once(reason, "either")
                return
        raise ValueError(
            f"row {rows[0]} of {shards.folder} and others differ by {error:.1%} when they are "
            "sketched again: the loss, collate_fn, the precision or the model's code has changed. "
            + ADVICE
        )


def _subset_matches(rows: list[int], wanted: Array, batch_size: int, replay: Replay) -> bool:
    """Whether a few of a batch's rows come out as stored, which saves sketching all of them."""
    step = ceil_div(len(rows), min(SUBSET_ROWS, batch_size))
    if step == 1:
        return False
    try:
        found, _ = next(replay([rows[::step]]))
        return _error(found, wanted[::step]) <= SUBSET_TOLERANCE
    except Exception:  # the user's code may need a whole batch
        return False


def _error(found: Array, wanted: Array) -> float:
    """The largest relative error of a row, among those whose samples were drawn alike, or NaN."""
    lack_digests = ~wanted["digest"].any(1)  # as in format 1
    are_alike = (found["digest"] == wanted["digest"]).all(1) | lack_digests
    if not are_alike.any():
        return numpy.nan
    new = found["sums"][are_alike].astype(float)
    old = wanted["sums"][are_alike].astype(float)
    is_finite = numpy.isfinite(old).all(1)
    if (numpy.isfinite(new).all(1) != is_finite).any():
        return numpy.inf
    if not is_finite.any():
        return 0.0
    errors = numpy.hypot.reduce(new[is_finite] - old[is_finite], axis=1)
    norms = numpy.hypot.reduce(old[is_finite], axis=1)
    # Divide by at least the mean norm, as a gradient near zero has a large relative error.
    least_norm = norms.mean() or 1e-300
    return float((errors / numpy.maximum(norms, least_norm)).max())


def _some_batches(
    shards: Shards, stored: list[range], batch_size: int
) -> Iterator[tuple[list[int], Array]]:
    """The rows and records of a few batches, from all over the stored shards."""
    stops = list(itertools.accumulate(map(len, stored)))
    seen = set()
    for position in spread(stops[-1], CHECKED_BATCHES).tolist():
        index = int(numpy.searchsorted(stops, position, "right"))
        shard = stored[index]
        row = shard.stop - (stops[index] - position)
        if shards.manifest.format > 1:
            rows, records = _recorded_batch(shards, shard, row)
        else:
            rows, records = _format_1_batch(shards, shard, row, batch_size)
        if rows[0] not in seen:
            seen.add(rows[0])
            yield rows.tolist(), records


def _recorded_batch(shards: Shards, shard: range, row: int) -> tuple[Array, Array]:
    """The rows and records of the batch that `row` was sketched in."""
    records = shards.records(shard)
    batch = records["batch"][row - shard.start]
    places = numpy.flatnonzero(records["batch"] == batch)
    return places + shard.start, records[places]


def _format_1_batch(shards: Shards, shard: range, row: int, batch_size: int) -> tuple[Array, Array]:
    """Format 1 has no records, so this guesses the batch and makes them from its sketches."""
    manifest = shards.manifest
    first = row - row % batch_size
    rows = numpy.arange(max(first, shard.start), min(first + batch_size, shard.stop))
    layers, _ = manifest.row_shape
    data = torch.empty(len(rows), layers, manifest.cell_bytes, dtype=torch.uint8)
    shards.read(shard, rows, numpy.arange(layers), data.numpy())
    records = numpy.zeros(len(rows), RECORD)
    records["sums"] = sums_of(data.view(DTYPES[manifest.dtype])).numpy()
    return rows, records
