"""Reads samples so that each row gets the same random numbers in every run."""

import random
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import DataLoader, default_collate
from zlib_ng.zlib_ng import crc32

from sjlt.attribution._copies import copied
from sjlt.attribution._job.digests import PARTS, digest_of
from sjlt.attribution._job.order import reorders
from sjlt.attribution._store.shards import Array

# A part of the samples counts as not random once this many reads, and samples, leave it the same.
MIN_REREADS = 4
REREAD_SAMPLES = 1000
# The reason and the subject of a warning.
UNSEEDED_GENERATOR = (
    "a part of the samples is drawn from a generator of its own",
    "it or to the loss",
)


class Loaded(NamedTuple):
    rows: list[int]
    digests: Array
    problem: str  # why a digest leaves something out
    batch: Any = None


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
        self, batches: Iterable[list[int]], collates: bool, in_turn: bool = False
    ) -> Iterator[Loaded]:
        """All reads go through it: workers would share a file that the main process had opened."""
        rows: Any = range(len(self._dataset))
        workers = min(self._workers, 1) if in_turn else self._workers
        read: Any = self._batch if collates else self._digests
        for loaded in DataLoader(rows, batch_sampler=batches, num_workers=workers, collate_fn=read):
            if loaded.problem:
                self.warn_once(f"a sample cannot be digested ({loaded.problem})", "it")
            yield loaded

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

    def first_change(self, loaded: Loaded, wanted: Array) -> int | None:
        """The first row whose digest has changed, not counting parts that vary with each read."""
        differing = loaded.digests != wanted
        if not (differing & ~self._varying).any():
            return None
        rereads = max(MIN_REREADS, REREAD_SAMPLES // len(loaded.rows))
        for again in self.loader([loaded.rows] * rereads, collates=False, in_turn=True):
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

    def _read(self, rows: list[int]) -> Loaded:
        if read_all := getattr(self._dataset, "__getitems__", None):  # as a DataLoader does
            self.reseed("sample", rows[0])
            samples = read_all(rows)
        else:
            samples = self._read_each(rows)
        is_list = isinstance(samples, list) and len(samples) == len(rows)  # or a whole batch
        separate_samples = samples if is_list else self._read_each(rows)
        digests, problems = zip(*map(digest_of, separate_samples), strict=True)
        problem = max(problems)  # empty only if all are
        return Loaded(rows, numpy.array(digests, "<u4"), problem, samples)

    def _read_each(self, rows: list[int]) -> list[Any]:
        if not self._is_random:  # seeding takes longer than most reads
            before = _random_states()
            samples = [self._dataset[row] for row in rows]
            self._is_random = _random_states() != before
        if self._is_random:
            samples = []
            for row in rows:
                self.reseed("sample", row)
                samples.append(self._dataset[row])
        return samples

    def _digests(self, rows: list[int]) -> Loaded:
        return self._read(rows)._replace(batch=None)

    def _batch(self, rows: list[int]) -> Loaded:
        loaded = self._read(rows)

        def collate(samples: list[Any], draw: int = 0) -> Any:
            self.reseed(f"collate {draw}", rows[0])
            return self._collate_fn(_copied(samples))

        if self._collate_fn is None:
            return loaded._replace(batch=default_collate(loaded.batch))
        batch = collate(loaded.batch)
        is_list = isinstance(loaded.batch, list)
        if is_list and reorders(collate, loaded.batch, batch, self._collated):
            raise ValueError(
                "collate_fn must keep the order of the samples, or rows would hold other samples' "
                "sketches. To batch texts of like length, pass lengths="
            )
        self._collated += 1
        return loaded._replace(batch=batch)


def _copied(samples: Any) -> Any:
    """Some collators change their samples. One that occurs twice gets two copies."""
    if isinstance(samples, list):
        return [copied(sample) for sample in samples]
    return copied(samples)


def _random_states() -> tuple[Any, ...]:
    state: Any = numpy.random.get_state()
    _, key, *rest = state
    return random.getstate(), bytes(key), rest, torch.get_rng_state().numpy().tobytes()
