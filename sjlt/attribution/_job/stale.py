"""Finds stored rows that this job would not have written."""

import bisect
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator

import numpy
import torch
from torch import Tensor

from sjlt._core.matrix import Matrix
from sjlt.attribution._job import own_noise
from sjlt.attribution._job.batching import Batching, spread
from sjlt.attribution._job.comparison import Comparison, Limits, Replayed, between_rounds
from sjlt.attribution._job.outlines import differ_by_rounding
from sjlt.attribution._job.samples import UNSEEDED_GENERATOR, Loaded, Samples
from sjlt.attribution._store.manifest import DTYPES
from sjlt.attribution._store.shards import RECORD, Array, Shards

# A change to 2% of the rows then goes unseen once in 400 times, and never if they are in one run.
REPLAYED_ROWS = 300
MIN_WHOLE_BATCHES = 6
ADVICE = "The store is unchanged. Choose another folder, or delete this one"
WORKERS_IN_FORMAT_2 = ", or its floats round otherwise, as they may with another num_workers"

UNREPLAYABLE = ("the loss or collate_fn draws random numbers that cannot be replayed", "either")

# Sketches each of these batches again.
Replay = Callable[[list[list[int]]], Generator[Replayed, None, None]]
# The reason and the subject of a warning.
Noise = tuple[str, str]


def sums_of(sketches: Tensor) -> Tensor:
    """From (samples, layers, k) to the few numbers that a row's record keeps."""
    return Matrix(RECORD["sums"].shape[0], 1).project(sketches.flatten(1), 1, True).float()


def check_samples(shards: Shards, stored: list[range], samples: Samples) -> list[int]:
    """Returns some of the rows whose samples differ, but only as rounding could make them."""
    if shards.manifest.format == 1:
        if stored:
            samples.warn_once("a store of format 1 has no digests of its samples", "them")
        return []

    def batches() -> Iterator[tuple[list[int], Array]]:
        """As they were first read, since random draws and padding may depend on the batch."""
        for shard in stored:
            records = shards.records(shard)
            order = numpy.argsort(records["batch"], kind="stable")
            batch_starts = numpy.diff(records["batch"][order]).nonzero()[0] + 1
            for places in numpy.split(order, batch_starts):
                yield (places + shard.start).tolist(), records[places]

    def pairs(has_outlines: bool) -> Iterator[tuple[Loaded, Array]]:
        to_load, to_compare = itertools.tee(batches())
        loader = samples.loader((rows for rows, _ in to_load), False, has_outlines=has_outlines)
        return zip(loader, (records for _, records in to_compare), strict=True)

    # Outlines take longer than digests, and are seldom needed.
    if all((loaded.digests == records["digest"]).all() for loaded, records in pairs(False)):
        return []
    rounded = []
    for loaded, records in pairs(True):
        row = samples.first_change(loaded, records["digest"], records["outline"])
        if row is not None:
            other_cause = WORKERS_IN_FORMAT_2 if shards.manifest.format == 2 else ""
            raise ValueError(
                f"sample {row} is not the one that row {row} of {shards.folder} was made from: the "
                f"data set's samples or their order have changed{other_cause}. {ADVICE}"
            )
        differs = (loaded.digests != records["digest"]).any(1)
        is_rounded = differs & differ_by_rounding(loaded.outlines, records["outline"])
        rounded.append(numpy.array(loaded.rows)[is_rounded])
    rows = numpy.concatenate(rounded)
    return rows[spread(len(rows), REPLAYED_ROWS)].tolist()  # type: ignore[no-any-return]


@dataclasses.dataclass
class SketchCheck:
    """Sketches stored rows again, and compares them with their records.

    Rows from all over the store come first, in new batches. But noise and rounding may depend on
    the batch, so only rows that differ in their own batches count as stale.
    """

    shards: Shards
    stored: list[range]
    samples: Samples
    batching: Batching
    replay: Replay
    limits: Callable[[], Limits]  # which depend on the dtypes that the batches have shown

    def run(self, doubtful_rows: list[int]) -> None:
        if change := self.find_change(doubtful_rows, may_be_noisy=True):
            raise ValueError(
                f"{change}: the loss, collate_fn, the precision or the model's code has changed. "
                + ADVICE
            )

    def find_change(self, doubtful_rows: list[int], may_be_noisy: bool) -> str:
        """In words. With `may_be_noisy`, a loss that never repeats itself is no change yet."""
        rows = self._chosen_rows(doubtful_rows)
        apart = self._replay_apart(rows)
        if len(apart.rows) == len(rows) and apart.is_surely_unchanged(self.limits()):
            return ""
        batches = self._whole_batches(self._by_suspicion(rows, apart), MIN_WHOLE_BATCHES)
        change, noise = self._compare_whole_batches(batches)
        if change and not (noise and may_be_noisy):
            return change
        if not noise:
            return ""
        change = self._change_beyond_noise(rows)
        if not change:
            self.samples.warn_once(*noise)
        return change

    def _chosen_rows(self, doubtful_rows: list[int]) -> Array:
        sizes = numpy.array([len(shard) for shard in self.stored])
        stops = sizes.cumsum()
        positions = spread(int(stops[-1]), REPLAYED_ROWS)
        indices = stops.searchsorted(positions, "right")
        last_rows = numpy.array([shard.stop for shard in self.stored])
        rows = last_rows[indices] - (stops[indices] - positions)
        doubtful = numpy.unique(numpy.array(doubtful_rows, int))
        return numpy.union1d(rows, doubtful[spread(len(doubtful), REPLAYED_ROWS)])

    def _replay_apart(self, rows: Array) -> Comparison:
        """It stops early if a whole batch differs, as it does for a random loss."""
        wanted = self._records(rows)
        batches = list(self.batching.split(rows))
        results: list[Replayed] = []
        with (
            contextlib.suppress(Exception),  # the user's code may need its own batches
            contextlib.closing(self.replay(batches)) as replayed,
        ):
            for result in replayed:
                results.append(result)
                so_far = Comparison(results, rows, wanted)
                if not len(so_far.rows) or so_far.typical_error > self.limits().typical:
                    break
        return Comparison(results, rows, wanted)

    def _by_suspicion(self, rows: Array, apart: Comparison) -> list[int]:
        """Rows that differed most take turns with rows from anywhere, as noise makes all differ."""
        suspects = apart.rows_beyond(self.limits().single)
        longest = self.batching.longest(rows)  # which a change of the truncation would move
        others = [longest, *numpy.random.default_rng(0).permutation(rows).tolist()]
        pairs = itertools.zip_longest(suspects, others)
        return [row for pair in pairs for row in pair if row is not None]

    def _whole_batches(self, rows: list[int], min_batches: int) -> list[list[int]]:
        """Those in which the first few of these rows were sketched."""
        batches: list[list[int]] = []
        covered: set[int] = set()
        for row in rows:
            if len(covered) >= REPLAYED_ROWS and len(batches) >= min_batches:
                break
            if row not in covered:
                batches.append(self._batch_of(row))
                covered.update(batches[-1])
        return batches

    def _compare_whole_batches(self, batches: list[list[int]]) -> tuple[str, Noise | None]:
        """How they differ from their records, and the noise that may cause or hide that."""
        rows = numpy.unique(numpy.concatenate(batches))
        # One loader reads both rounds, as a new worker would start its generators anew.
        with contextlib.closing(self.replay(batches + batches)) as replayed:
            first = list(itertools.islice(replayed, len(batches)))
            comparison = Comparison(first, rows, self._records(rows))
            change = comparison.change(self.limits(), self.shards.folder)
            if not change:
                return "", UNSEEDED_GENERATOR if len(comparison.rows) < len(rows) else None
            repeated = between_rounds(first, list(replayed))
        if not len(repeated.rows) or repeated.change(self.limits(), self.shards.folder):
            return change, UNREPLAYABLE
        return change, None

    def _change_beyond_noise(self, rows: Array) -> str:
        """It takes batches at random, as those under suspicion were chosen for being odd."""
        shuffled = numpy.random.default_rng(0).permutation(rows).tolist()
        batches = self._whole_batches(shuffled, own_noise.BATCHES)
        count = len(batches)
        if not own_noise.is_beyond_chance(count, count):
            return ""
        records = [result.records for result in self.replay(batches + batches)]
        odd = 0
        for batch, first, second in zip(batches, records[:count], records[count:], strict=True):
            stored = self._records(numpy.array(batch))
            odd += own_noise.is_odd_one_out(stored, first, second, self.limits().typical)
        if not own_noise.is_beyond_chance(odd, count):
            return ""
        return (
            f"{odd} of {count} batches of {self.shards.folder} differ by more than their noise "
            "when they are sketched again"
        )

    def _shard_of(self, row: int) -> range:
        return self.stored[bisect.bisect_right(self.stored, row, key=lambda shard: shard.stop)]

    def _batch_of(self, row: int) -> list[int]:
        shard = self._shard_of(row)
        if self.shards.manifest.format == 1:  # which has no records, so this is a guess
            first = row - row % self.batching.size
            return list(range(max(first, shard.start), min(first + self.batching.size, shard.stop)))
        batches = self.shards.records(shard)["batch"]
        places = numpy.flatnonzero(batches == batches[row - shard.start])
        return (places + shard.start).tolist()

    def _records(self, rows: Array) -> Array:
        """The rows must rise."""
        parts = []
        for shard, group in itertools.groupby(rows.tolist(), self._shard_of):
            own = numpy.array(list(group))
            if self.shards.manifest.format == 1:
                parts.append(_format_1_records(self.shards, shard, own))
            else:
                parts.append(self.shards.records(shard)[own - shard.start])
        return numpy.concatenate(parts)


def _format_1_records(shards: Shards, shard: range, rows: Array) -> Array:
    """Format 1 has none, so this makes them from its sketches."""
    manifest = shards.manifest
    layers, _ = manifest.row_shape
    data = torch.empty(len(rows), layers, manifest.cell_bytes, dtype=torch.uint8)
    shards.read(shard, rows, numpy.arange(layers), data.numpy())
    records = numpy.zeros(len(rows), RECORD)
    records["sums"] = sums_of(data.view(DTYPES[manifest.dtype])).numpy()
    return records
