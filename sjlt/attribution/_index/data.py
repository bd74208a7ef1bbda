"""A data set, and the user's choices of how to read it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import Subset

from sjlt import _checks
from sjlt.attribution._job.batching import Batching, checked_lengths, spread
from sjlt.attribution._job.samples import Samples, length_of
from sjlt.attribution._randomness import preserved_randomness
from sjlt.attribution._store.shards import Array

Collate = Callable[[list[Any]], Any]


class Batch(NamedTuple):
    contents: Any  # what the loss gets
    rows: list[int]  # of the data set
    counted: int  # of its first samples. Any other is there only to keep the loss from failing.


class Data:
    def __init__(
        self,
        dataset: Any,
        batch_size: Any,
        collate_fn: Collate | None,
        num_workers: Any,
        lengths: Any,
        max_tokens: Any,
    ) -> None:
        if is_indexed_otherwise(dataset):
            raise TypeError(
                f"dataset must give a sample for each index, but is a {type(dataset).__name__}. "
                "Pass a list of the samples, such as list(zip(x, y)) for tensors x and y"
            )
        self.dataset = dataset
        self.count = length_of(dataset)
        self.batch_size = Batching(self.count, batch_size, lengths, max_tokens).size
        self.collate_fn = collate_fn
        self.num_workers = _checks.in_range("num_workers", num_workers, 0)
        self.lengths = None if lengths is None else checked_lengths(lengths, self.count)
        self.max_tokens = None if max_tokens is None else _checks.integer("max_tokens", max_tokens)

    @property
    def safe_batch_size(self) -> int:
        """For samples whose lengths are not known, but which are like these."""
        if self.lengths is None or self.max_tokens is None:
            return self.batch_size
        return min(self.batch_size, self.max_tokens // max(1, int(self.lengths.max())))

    def chosen_rows(self, count: int, seed: int, may_repeat: bool = False) -> Array:
        """At most `count` rows from all over, shuffled. Texts of under two tokens are out.

        Those say little, and many models fail on a batch of them.
        """
        usable = None
        if self.lengths is not None and self.lengths.max() > 1:
            usable = numpy.flatnonzero(self.lengths > 1)
        available = self.count if usable is None else len(usable)
        passes, rest = divmod(count, available)
        if passes and not may_repeat:
            passes, rest = 1, 0
        parts = [numpy.arange(available) for _ in range(passes)]
        if rest:
            parts.append(spread(available, rest))
        places = numpy.concatenate(parts)
        generator = torch.Generator().manual_seed(seed)
        places = places[torch.randperm(len(places), generator=generator, device="cpu").numpy()]
        rows: Array = places if usable is None else usable[places]
        return rows

    def samples_of(self, rows: Array, seed: int) -> Samples:
        """They are numbered by their place in `rows`, so a row that repeats gets new noise."""
        return Samples(Subset(self.dataset, rows.tolist()), self.collate_fn, self.num_workers, seed)

    def batch_of(self, rows: list[int], counted: int, seed: int) -> Batch:
        samples = self.samples_of(numpy.array(rows), seed)
        places = list(range(len(rows)))
        with preserved_randomness([]):  # or the loss would draw alike for every such batch
            (loaded,) = samples.loader([places], True, in_turn=True, has_outlines=False)
        return Batch(loaded.batch, rows, counted)

    def batching_of(self, rows: Array, batch_size: int) -> Batching:
        lengths = None if self.lengths is None else self.lengths[rows]
        return Batching(len(rows), min(batch_size, self.batch_size), lengths, self.max_tokens)


def is_indexed_otherwise(samples: Any) -> bool:
    """Whether an index gives a character or a column, and not a sample."""
    is_table = hasattr(samples, "columns") and hasattr(samples, "iloc")
    has_named_columns = isinstance(samples, Mapping) and 0 not in samples
    return isinstance(samples, (str, bytes)) or is_table or has_named_columns
