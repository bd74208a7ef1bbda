"""Reads samples so that each row gets the same random numbers in every run."""

import contextlib
import copy
import random
import warnings
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import DataLoader, default_collate
from zlib_ng.zlib_ng import crc32

from sjlt.attribution._job.digests import PARTS, digest_of
from sjlt.attribution._job.order import reorders
from sjlt.attribution._model import random_rewinder
from sjlt.attribution._store.shards import Array

REREADS = 100  # before a part of a sample counts as not random


class Loaded(NamedTuple):
    rows: list[int]
    digests: Array
    problem: str  # why a digest leaves something out
    batch: Any = None


class Samples:
    def __init__(self, dataset: Any, collate_fn: Any, workers: int, seed: int) -> None:
        self._dataset, self._collate_fn, self._workers = dataset, collate_fn, workers
        self.seed = seed
        self._is_random = self._has_warned = False
        self._varying = numpy.zeros(PARTS, bool)  # the parts that differ from read to read

    def loader(self, batches: Iterable[list[int]], collates: bool) -> Iterator[Loaded]:
        read = self.batch if collates else self.digests
        rows: Any = range(len(self._dataset))
        options: Any = {"num_workers": self._workers, "collate_fn": read}
        for loaded in DataLoader(rows, batch_sampler=batches, **options):
            if loaded.problem:
                self.warn_once(f"a sample cannot be digested ({loaded.problem})")
            yield loaded

    def digests(self, rows: list[int]) -> Loaded:
        return self._read(rows)._replace(batch=None)

    def batch(self, rows: list[int]) -> Loaded:
        loaded = self._read(rows)

        def collate(samples: list[Any], attempt: int = 0) -> Any:
            self.reseed(f"collate {attempt}", rows[0])
            # Some collators change the samples that they get.
            own = [copy.copy(x) if isinstance(x, (MutableMapping, list)) else x for x in samples]
            return self._collate_fn(own)

        if self._collate_fn is None:
            return loaded._replace(batch=default_collate(loaded.batch))
        batch = collate(loaded.batch)
        if reorders(collate, loaded.batch, batch):
            raise ValueError(
                "collate_fn must keep the order of the samples, or rows would hold other samples' "
                "sketches. To batch texts of like length, pass lengths="
            )
        return loaded._replace(batch=batch)

    def reseed(self, purpose: str, row: int, devices: Iterable[torch.device] = ()) -> None:
        seed = crc32(purpose.encode() + row.to_bytes(8, "little"), self.seed)
        random.seed(seed)
        numpy.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)

    def first_change(self, loaded: Loaded, wanted: Array) -> int | None:
        """The first row whose digest is another, not counting parts that are drawn afresh."""
        differing = (loaded.digests != wanted) & ~self._varying
        for place in numpy.flatnonzero(differing.any(1)):
            for _ in range(REREADS):
                if not (differing[place] & ~self._varying).any():
                    break
                row = loaded.rows[place]
                self._varying |= self.digests([row]).digests[0] != loaded.digests[place]
            else:
                return row
            self.warn_once("a part of the samples is drawn from a generator of its own")
        return None

    def warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{reason}, so a change there may go unnoticed when this store is resumed",
                stacklevel=5,
            )

    def _read(self, rows: list[int]) -> Loaded:
        if not self._is_random:  # seeding takes longer than most reads
            before = _random_states()
            samples = [self._dataset[row] for row in rows]
            self._is_random = _random_states() != before
        if self._is_random:
            samples = []
            for row in rows:
                self.reseed("sample", row)
                samples.append(self._dataset[row])
        digests, problems = zip(*map(digest_of, samples), strict=True)
        return Loaded(rows, numpy.array(digests, "<u4"), max(problems), samples)


def _random_states() -> tuple[Any, ...]:
    _, key, *rest = numpy.random.get_state()
    return random.getstate(), bytes(key), rest, torch.get_rng_state().numpy().tobytes()


@contextlib.contextmanager
def preserved_randomness(devices: list[torch.device]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random_rewinder(devices))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield
