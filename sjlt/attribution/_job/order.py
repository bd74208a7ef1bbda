"""Detects a `collate_fn` that reorders its samples.

Each batch is collated again with its samples rolled by one place. If the order is kept, the result
rolls in the same way. Every batch is checked, as a collator that sorts leaves some as they are.
More calls follow only where the two results look wrong, to rule out innocent causes.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from sjlt.attribution._job.digests import MAX_FIELDS, digest_of

ATTEMPTS = 8  # what a collator draws at random may look reordered by chance
MAX_DEPTH = 3

Collate = Callable[[list[Any], int], Any]  # the number changes its random draws
Key = tuple[Any, ...]  # the indices and names that lead to a field of a batch
Fields = dict[Key, Any]  # the tensors and lists in a batch


def reorders(collate: Collate, samples: list[Any], batch: Any) -> bool:
    """`batch` is the result of `collate(samples, 0)`."""
    if len(samples) == 1:
        return False
    rolled_batch = collate(_rolled(samples), 0)
    if not _fails_to_roll(collate, samples, batch, rolled_batch, 0):
        return _packs_out_of_order(collate, samples, batch, rolled_batch)
    if _some_tensor_keeps_order(collate, samples, batch, rolled_batch):
        return False  # the other fields are permuted on purpose, as mixup does with labels
    for draw in range(1, ATTEMPTS):
        batch = collate(samples, draw)
        rolled_batch = collate(_rolled(samples), draw)
        if not _fails_to_roll(collate, samples, batch, rolled_batch, draw):
            return False
    return True


def _fails_to_roll(
    collate: Collate, samples: list[Any], batch: Any, rolled_batch: Any, draw: int
) -> bool:
    """Whether the batch ignores the roll, or a field has the same entries in a wrong order."""
    count = len(samples)

    @functools.cache
    def uniform_batch() -> Any:
        """Of copies of one sample. It shows what does not depend on the samples at all."""
        return collate([samples[0]] * count, draw)

    if _is_same_batch(batch, rolled_batch) and digest_of(batch) != digest_of(uniform_batch()):
        return True
    before = _stacked_fields(batch, count)
    after = _stacked_fields(rolled_batch, count)
    for key in before.keys() & after.keys():
        if _is_misordered(before[key], after[key]):
            # Offsets and the like follow the position, so they vary even among equal samples.
            uniform_entries = _stacked_fields(uniform_batch(), count).get(key, [])
            if _distinct_count(uniform_entries) == 1:
                return True
    return False


def _is_same_batch(batch: Any, other: Any) -> bool:
    other_tensors = _tensors(other)
    for key, tensor in _tensors(batch).items():  # first, as it is quicker than a digest
        if not _equal(tensor, other_tensors.get(key)):
            return False
    parts, problem = digest_of(batch)
    return not problem and (parts, problem) == digest_of(other)


def _is_misordered(before: Any, after: Any) -> bool:
    """Whether `after` has the entries of `before`, but not rolled by one place."""
    if isinstance(before, Tensor) and _equal(before.roll(1, 0), after):
        return False
    old = _digests(before)
    new = _digests(after)
    return new != _rolled(old) and sorted(new) == sorted(old)


def _some_tensor_keeps_order(
    collate: Collate, samples: list[Any], batch: Any, rolled_batch: Any
) -> bool:
    """Whether a tensor tells the samples apart, and follows them through three permutations."""
    count = len(samples)
    rows = list(range(count))
    permuted = [(_rolled(rows), _stacked_fields(rolled_batch, count))]
    for order in ([*rows[1:], 0], rows[::-1]):
        permuted_batch = collate([samples[row] for row in order], 0)
        permuted.append((order, _stacked_fields(permuted_batch, count)))
    for key, field in _stacked_fields(batch, count).items():
        if not isinstance(field, Tensor) or _distinct_count(field) == 1:
            continue
        if all(_equal(field[order], fields.get(key)) for order, fields in permuted):
            return True
    return False


def _packs_out_of_order(
    collate: Collate, samples: list[Any], batch: Any, rolled_batch: Any
) -> bool:
    """Whether a tensor joins the samples end to end, but in another order.

    Such a tensor does not show where a sample ends. Collating that sample alone does.
    """
    count = len(samples)

    @functools.cache
    def alone(row: int) -> Fields:
        try:
            return _tensors(collate([samples[row]], 0))
        except Exception:  # it may need several samples, as to mix them
            return {}

    stacked = _stacked_fields(batch, count)
    rolled_tensors = _tensors(rolled_batch)
    for key, tensor in _tensors(batch).items():
        if key in stacked or tensor.numel() <= count:
            continue
        last = alone(count - 1).get(key)
        if last is None or _rolls_by(last, tensor, rolled_tensors.get(key)):
            continue
        if _is_shuffled_join(tensor, (alone(row).get(key) for row in range(count))):
            return True
    return False


def _rolls_by(last: Tensor, packed: Tensor, rolled: Tensor | None) -> bool:
    """Whether `packed` ends with the last sample, and `rolled` has just moved that to the front.

    A sort or a fixed permutation that moves any sample fails one of the two, unless the samples'
    numbers happen to coincide.
    """
    if rolled is None:
        return False
    expected = packed.flatten().roll(last.numel())
    return _equal(expected, rolled.flatten()) and _equal(expected[: last.numel()], last.flatten())


def _is_shuffled_join(packed: Tensor, tensors: Iterable[Tensor | None]) -> bool:
    """Whether `packed` is the tensors end to end, in another order than theirs."""
    joined = _bytes(packed)
    parts = []
    for tensor in tensors:
        if tensor is None:
            return False
        part = _bytes(tensor.to(packed.dtype))
        if part not in joined:  # stop early, as each tensor costs a call of collate_fn
            return False
        parts.append(part)
    if joined == b"".join(parts):
        return False
    parts.sort(key=len, reverse=True)  # as a short sample may be the start of a longer one
    start = 0
    while parts:
        match = next((part for part in parts if joined.startswith(part, start)), None)
        if match is None:
            return False
        parts.remove(match)
        start += len(match)
    return start == len(joined)


def _fields(value: Any, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The dense tensors and the lists in a batch. NumPy's arrays become one or the other."""
    if isinstance(value, numpy.ndarray):
        value = torch.tensor(value.copy()) if value.dtype.kind in "bif" else value.tolist()
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested:
            yield key, value
    elif len(key) <= MAX_DEPTH:
        if isinstance(value, (list, tuple)):
            yield key, value
        for name, child in _children(value):
            yield from _fields(child, (*key, name))


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, (list, tuple)):
        return enumerate(value) if len(value) <= MAX_FIELDS else ()
    if isinstance(value, Mapping):
        return value.items()
    return getattr(value, "__dict__", {}).items()


def _tensors(batch: Any) -> Fields:
    return {key: field for key, field in _fields(batch) if isinstance(field, Tensor)}


def _stacked_fields(batch: Any, count: int) -> Fields:
    """Those that may have an entry for each of `count` samples, with the samples first."""
    stacked = {}
    for key, field in _fields(batch):
        sizes = field.shape[:2] if isinstance(field, Tensor) else [len(field)]
        if count in sizes:
            stacked[key] = field if len(field) == count else field.transpose(0, 1)
    return stacked


def _rolled(items: list[Any]) -> list[Any]:
    return [items[-1], *items[:-1]]


def _equal(tensor: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and torch.equal(tensor, other)


def _bytes(tensor: Tensor) -> bytes:
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    # A single element may have any stride, which view() would refuse. A clone's is 1.
    flat = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()


def _digests(entries: Any) -> list[tuple[int, ...]]:
    return [tuple(digest_of([entry])[0]) for entry in entries]


def _distinct_count(entries: Any) -> int:
    return len(set(_digests(entries)))
