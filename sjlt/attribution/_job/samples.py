"""Reads samples so that each row gets the same random numbers in every run."""

import functools
import random
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate
from zlib_ng.zlib_ng import crc32

from sjlt import _checks
from sjlt.attribution._copies import copied
from sjlt.attribution._job.batching import spread
from sjlt.attribution._job.columns import Columns, columns_of, gathered
from sjlt.attribution._job.digests import PARTS, digest_of
from sjlt.attribution._job.order import reorders
from sjlt.attribution._job.outlines import differ_by_rounding, outlines_of
from sjlt.attribution._randomness import RandomState
from sjlt.attribution._store.manifest import MAX_SAMPLES
from sjlt.attribution._store.shards import OUTLINE, Array

# A part of the samples counts as not random once this many reads, and samples, leave it the same.
MIN_REREADS = 4
REREAD_SAMPLES = 1000
SEEDING_SAMPLES = 256  # that the seed of a new store depends on
# The reason and the subject of a warning.
UNSEEDED_GENERATOR = (
    "a part of the samples is drawn from a generator of its own",
    "it or to the loss",
)
ADVICE = "For one sample, pass [sample]. For tensors x and y, pass list(zip(x, y))"


class ReorderedError(ValueError):
    """`collate_fn` has moved samples, and may have done so unseen in earlier batches."""


class Loaded(NamedTuple):
    rows: list[int]
    digests: Array
    outlines: Array
    problem: str  # why a digest leaves something out
    batch: Any = None
    is_random: bool = False  # whether the batch as a whole drew from a global generator


class Samples:
    def __init__(self, dataset: Any, collate_fn: Any, workers: int, seed: int | None) -> None:
        self._dataset = dataset
        self._collate_fn = collate_fn
        self._workers = workers
        self.seed = seed
        self._is_random = False
        self._has_warned = False
        self._collated = 0  # batches, in this process
        self._varying = numpy.zeros(PARTS, bool)  # the parts that differ from read to read

    def loader(
        self,
        batches: Iterable[list[int]],
        collates: bool,
        in_turn: bool = False,
        has_outlines: bool = True,
    ) -> Iterator[Loaded]:
        """All reads go through it: workers would share a file that the main process had opened."""
        rows: Any = range(len(self._dataset))
        workers = min(self._workers, 1) if in_turn else self._workers
        read: Any = functools.partial(self._batch if collates else self._digests, has_outlines)
        for loaded in DataLoader(rows, batch_sampler=batches, num_workers=workers, collate_fn=read):
            if loaded.problem:
                self.warn_once(f"a sample cannot be digested ({loaded.problem})", "it")
            yield loaded

    def seed_for_data(self) -> int:
        """Mixes the samples into the seed, so that jobs with other data get other noise."""
        count = len(self._dataset)
        seed = crc32(count.to_bytes(8, "little"), self.seed or 0)
        for loaded in self.loader(spread(count, SEEDING_SAMPLES)[:, None].tolist(), False):
            (outline,) = loaded.outlines
            if outline["reader"]:  # so that the rounding of its floats does not count
                numbers = [outline["rest"], *numpy.rint(100 * outline["floats"])]
            else:
                numbers = loaded.digests[0].tolist()
            seed = crc32(numpy.array(numbers).astype("<i8").tobytes(), seed)
        return seed

    def reseed(self, purpose: str, row: int, devices: Iterable[torch.device] = ()) -> None:
        if self.seed is None:
            return
        seed = crc32(purpose.encode() + row.to_bytes(8, "little"), self.seed)
        random.seed(seed)
        numpy.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)

    def first_change(
        self, loaded: Loaded, wanted: Array, outlines: Array | None = None
    ) -> int | None:
        """The first row whose digest has changed, not counting parts that vary with each read.

        Given the wanted outlines too, it does not count rounding either.
        """
        differing = loaded.digests != wanted
        if outlines is not None:
            differing[differ_by_rounding(loaded.outlines, outlines)] = False
        if not (differing & ~self._varying).any():
            return None
        rereads = max(MIN_REREADS, REREAD_SAMPLES // len(loaded.rows))
        for again in self.loader([loaded.rows] * rereads, False, in_turn=True, has_outlines=False):
            self._varying |= (again.digests != loaded.digests).any(0)
            if not (differing & ~self._varying).any():
                self.warn_once(*UNSEEDED_GENERATOR)
                return None
        has_changed = (differing & ~self._varying).any(1)
        return loaded.rows[int(has_changed.argmax())]

    def warn_once(self, reason: str, subject: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{reason}, so a change to {subject} may go unnoticed when this store is resumed",
                stacklevel=5,
            )

    def _read(self, has_outlines: bool, rows: list[int]) -> Loaded:
        is_random = False
        if read_all := getattr(self._dataset, "__getitems__", None):  # as a DataLoader does
            self.reseed("sample", rows[0])
            before = RandomState([])
            samples = read_all(rows)
            is_random = before.has_drawn()
        else:
            samples = self._read_each(rows)
        is_list = isinstance(samples, list) and len(samples) == len(rows)  # or a whole batch
        separate_samples = samples if is_list else self._read_each(rows)
        digests, outlines, problem = _described(separate_samples, has_outlines)
        return Loaded(rows, digests, outlines, problem, samples, is_random)

    def _read_each(self, rows: list[int]) -> list[Any]:
        if not self._is_random:  # seeding takes longer than most reads
            before = RandomState([])
            samples = [self._dataset[row] for row in rows]
            self._is_random = before.has_drawn()
        if self._is_random:
            samples = []
            for row in rows:
                self.reseed("sample", row)
                samples.append(self._dataset[row])
        return samples

    def _gather(self, has_outlines: bool, rows: list[int]) -> Loaded | None:
        """The default batch, if it can be made with no call for each sample."""
        found = gathered(self._dataset, rows)
        if found is None:
            return None
        columns, batch = found
        return Loaded(rows, *_of_columns(columns, has_outlines), batch)

    def _digests(self, has_outlines: bool, rows: list[int]) -> Loaded:
        loaded = self._gather(has_outlines, rows) or self._read(has_outlines, rows)
        return loaded._replace(batch=None)

    def _batch(self, has_outlines: bool, rows: list[int]) -> Loaded:
        if self._collate_fn is None and (whole := self._gather(has_outlines, rows)):
            return whole
        loaded = self._read(has_outlines, rows)

        def collate(samples: list[Any], draw: int = 0) -> Any:
            self.reseed(f"collate {draw}", rows[0])
            return self._collate_fn(_copied(samples))

        if self._collate_fn is None:
            return loaded._replace(batch=_stacked(loaded.batch))
        self.reseed("collate 0", rows[0])
        before = RandomState([])
        batch = collate(loaded.batch)
        is_random = loaded.is_random or before.has_drawn()
        is_list = isinstance(loaded.batch, list)
        if is_list and reorders(collate, loaded.batch, batch, self._collated):
            raise ReorderedError(
                "collate_fn must keep the order of the samples, or rows would hold other samples' "
                "sketches. To batch texts of like length, pass lengths="
            )
        self._collated += 1
        return loaded._replace(batch=batch, is_random=is_random)


def length_of(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise TypeError(
            "dataset must have a length and give a sample for each index, but is a DataLoader. "
            "Pass its .dataset, and its collate_fn if you gave it one"
        )
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, IterableDataset):
        raise TypeError(
            "dataset must have a length and give a sample for each index, but is a "
            f"{type(dataset).__name__}. Cut a stream into lists, and give each its own folder"
        )
    return _checks.in_range("the length of dataset", len(dataset), 1, MAX_SAMPLES)


def check_count(rows: list[int], sketches: int) -> None:
    if sketches != len(rows):
        raise ValueError(
            f"the batch that starts with sample {rows[0]} must give {len(rows)} sketches, but gave "
            f"{sketches}: collate_fn must keep every sample, and loss should return one value for "
            "each"
        )


def _described(samples: list[Any], has_outlines: bool) -> tuple[Array, Array, str]:
    """Their digests, their outlines or zeros, and the reason if a digest leaves something out."""
    if columns := columns_of(samples):
        return _of_columns(columns, has_outlines)
    digests, problems = zip(*map(digest_of, samples), strict=True)
    outlines = outlines_of(samples) if has_outlines else numpy.zeros(len(samples), OUTLINE)
    return numpy.array(digests, "<u4"), outlines, max(problems)  # which is empty only if all are


def _of_columns(columns: Columns, has_outlines: bool) -> tuple[Array, Array, str]:
    digests = columns.digests()
    return digests, columns.outlines() if has_outlines else numpy.zeros(len(digests), OUTLINE), ""


def _stacked(samples: Any) -> Any:
    try:
        return default_collate(samples)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"cannot make a batch of these samples ({error}). If they need padding, pass a "
            f"collate_fn. {ADVICE}"
        ) from error


def _copied(samples: Any) -> Any:
    """Some collators change their samples. One that occurs twice gets two copies."""
    if isinstance(samples, list):
        return [copied(sample) for sample in samples]
    return copied(samples)
