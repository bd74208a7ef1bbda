"""Refuses a DataLoader whose sketches would not come in the order of its data set."""

from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any

import torch
from torch.utils import data

from sjlt.attribution._randomness import preserved_randomness

# On a tiny data set, these may well draw the rows in order.
RANDOM_SAMPLERS = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


def check_order(batches: Any) -> None:
    cause = _cause_of_other_order(batches)
    if cause is not None:
        raise ValueError(
            "batches is a DataLoader that shuffles or may reorder its samples, so sketch i would "
            f"not be that of sample i: {cause}, or pass iter(loader) if the order does not matter"
        )


def _cause_of_other_order(loader: Any) -> str | None:
    workers = getattr(loader, "num_workers", 0)
    if (
        isinstance(loader, data.DataLoader)
        and workers > 1
        and not getattr(loader, "in_order", True)
    ):
        return "leave out in_order=False"
    if isinstance(getattr(loader, "dataset", None), data.IterableDataset):
        return "use at most one worker for an IterableDataset" if workers > 1 else None
    sampler = getattr(loader, "batch_sampler", None)
    if sampler is None:
        sampler = getattr(loader, "sampler", None)
    if sampler is None or _keeps_order(sampler):
        return None
    return "use shuffle=False and no sampler"


def _keeps_order(sampler: Any) -> bool:
    """A sampler may leave samples out, as one that gives each process a share does."""
    if type(sampler) is data.SequentialSampler:
        return True
    if isinstance(sampler, RANDOM_SAMPLERS):
        return False
    if type(sampler) is data.DistributedSampler:
        return not sampler.shuffle
    if type(sampler) is data.BatchSampler:
        return _keeps_order(sampler.sampler)
    if type(sampler).__module__.startswith("accelerate.") and hasattr(sampler, "batch_sampler"):
        return _keeps_order(sampler.batch_sampler)
    if isinstance(sampler, Iterator):  # looking would use it up
        return False
    with preserved_randomness([]):
        return _is_rising(_indices(sampler))


def _indices(sampler: Iterable[Any]) -> Iterator[Any]:
    for item in sampler:
        if hasattr(item, "tolist"):
            item = item.tolist()
        if isinstance(item, slice) and item.stop is not None:
            item = range(item.start or 0, item.stop, item.step or 1)
        if isinstance(item, (list, tuple, range)):  # a batch
            yield from item
        else:
            yield item


def _is_rising(indices: Iterator[Any]) -> bool:
    last = -1
    for index in indices:
        if not isinstance(index, (Integral, torch.Tensor)) or int(index) <= last:
            return False
        last = int(index)
    return True
