"""Turns the samples that a user asks about into batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from sjlt.attribution._index.data import Collate, is_indexed_otherwise
from sjlt.attribution._job.samples import ADVICE, Samples

SEARCH_NOTE = f"sjlt was sketching the queries, which must be like the data set's items. {ADVICE}"
EXPLAIN_NOTE = "explain takes two samples like dataset[row], and not lists, batches or row numbers"


def as_sequence(samples: Any) -> Any:
    """Something with a length that gives a sample for each index."""
    is_scalar = isinstance(samples, Tensor) and samples.dim() == 0
    is_indexed = hasattr(samples, "__len__") and hasattr(samples, "__getitem__")
    is_wrong = (
        is_indexed_otherwise(samples) or isinstance(samples, (Mapping, DataLoader)) or is_scalar
    )
    if is_wrong or not (is_indexed or isinstance(samples, Iterable)):
        raise TypeError(
            "samples must be a sequence of samples, as the data set was, but is a "
            f"{type(samples).__name__}. {ADVICE}"
        )
    is_indexed_by_label = hasattr(samples, "iloc")
    if is_indexed_by_label or isinstance(samples, IterableDataset) or not is_indexed:
        samples = list(samples)
    if not len(samples):
        raise ValueError("samples must hold at least one sample, but is empty")
    return samples


def batches_of(samples: Any, rows: range, size: int, collate_fn: Collate | None) -> Iterator[Any]:
    """It checks that `collate_fn` keeps their order."""
    batches = (list(rows[first : first + size]) for first in range(0, len(rows), size))
    loader = Samples(samples, collate_fn, 0, None).loader(batches, True, has_outlines=False)
    for loaded in loader:
        yield loaded.batch


def check_sketch_count(samples: int, sketches: int) -> None:
    if sketches != samples:
        raise ValueError(
            f"loss must give one value for each sample, but gave {sketches} for {samples}. {ADVICE}"
        )
