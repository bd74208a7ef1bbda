"""Detects a `collate_fn` that reorders its samples.

Every batch is checked, as a collator that sorts leaves some as they are. It is collated again with
its samples shifted, and the last one at both ends:

    a b c d e  ->  e a b c e

If the last sample is unlike the others, no sort, grouping or fixed permutation that moves a sample
gives a result that shifts in the same way. So a batch that does is accepted.

A result may also fail to shift for innocent reasons, such as random masks. So a refusal takes more
calls, and one of three kinds of evidence:

- Rolling the samples by one place gives the same entries, but in a wrong order.
- A tensor is the samples end to end, but in a wrong order.
- Replacing a sample changes other rows, but not its own.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from sjlt.attribution._job.digests import MAX_FIELDS, digest_of

ATTEMPTS = 8  # what a collator draws at random may look reordered by chance
MAX_DEPTH = 3
MAX_TRACED_ROWS = 8
THOROUGH_BATCHES = 4  # in these, any doubt is worth a call for each sample

Collate = Callable[[list[Any], int], Any]  # the number changes its random draws
Digest = tuple[int, ...]
Key = tuple[Any, ...]  # the indices and names that lead to a field of a batch
Fields = dict[Key, Any]  # the tensors and lists in a batch


class Alone(Protocol):
    def __call__(self, row: int, copies: int = 1) -> Fields:
        """The fields of a batch that has only the sample in this row."""


def reorders(collate: Collate, samples: list[Any], batch: Any, batches_before: int) -> bool:
    """`batch` is the result of `collate(samples, 0)`."""
    count = len(samples)
    if count == 1:
        return False

    @functools.cache
    def alone(row: int, copies: int = 1) -> Fields:
        return dict(_fields(_try_collate(collate, [samples[row]] * copies, 0)))

    shifted_batch = _try_collate(collate, _shifted(samples), 0)
    if _shifts(batch, shifted_batch, count, alone):
        return False
    rolled_batch = collate(_rolled(samples), 0)
    if _fails_to_roll(collate, samples, batch, rolled_batch, 0):
        # Beside a tensor in order, others are permuted on purpose, as mixup does with labels.
        is_meant = _some_tensor_keeps_order(collate, samples, batch, rolled_batch)
        if not is_meant and _fails_to_roll_in_other_draws(collate, samples):
            return True
    else:
        packed = _packed_tensors(batch, count)
        if batches_before >= THOROUGH_BATCHES:
            packed = _doubtful(packed, shifted_batch, rolled_batch, count, alone)
        for key, tensor in packed.items():
            if _is_shuffled_join(tensor, (alone(row).get(key) for row in reversed(range(count)))):
                return True
    if _needs_tracing(batch, shifted_batch, rolled_batch, count, alone):
        return _some_sample_lands_elsewhere(collate, samples, batch, alone)
    return False


def _try_collate(collate: Collate, samples: list[Any], draw: int) -> Any:
    """None if it fails: a collator may need several samples, or distinct ones."""
    try:
        return collate(samples, draw)
    except Exception:
        return None


def _shifts(batch: Any, shifted_batch: Any, count: int, alone: Alone) -> bool:
    """Whether the batch moves as its samples do, which shows that their order is kept."""
    before = _stacked_fields(batch, count)
    after = _stacked_fields(shifted_batch, count)
    shifted_tensors = _tensors(shifted_batch)
    last_is_unique = False  # in some tensor. Otherwise a like sample may have taken its place.
    for key, tensor in _packed_tensors(batch, count).items():
        last = alone(count - 1).get(key)
        if not _shifts_end_to_end(tensor, shifted_tensors.get(key), last):
            return False
        last_is_unique |= _occurs_once(alone(count - 1)[key], tensor)
    for key, field in before.items():
        if isinstance(field, Tensor) and field.numel() > count:
            if not _equal(field[_shifted(range(count))], after.get(key)):
                return False
            last_is_unique |= not any(_equal(entry, field[-1]) for entry in field[:-1])
        else:
            # Labels must shift too. Offsets and the like need not, and take new values instead.
            old = _digests(field)
            new = _digests(after.get(key, []))
            if new != _shifted(old) and set(new) <= set(old):
                return False
    return last_is_unique


def _occurs_once(part: Tensor, packed: Tensor) -> bool:
    joined = _bytes(packed)
    wanted = _bytes(part)
    return joined.find(wanted) == joined.rfind(wanted)


def _shifts_end_to_end(packed: Tensor, shifted: Any, last: Any) -> bool:
    """Whether `packed` ends with the last sample, and `shifted` is its start between two such."""
    if not isinstance(shifted, Tensor) or not isinstance(last, Tensor):
        return False
    joined = _bytes(packed)
    shifted_bytes = _bytes(shifted)
    end = _bytes(last)
    middle = shifted_bytes.removeprefix(end).removesuffix(end)
    if not end or shifted_bytes != end + middle + end:
        return False
    return joined.startswith(middle) and joined.endswith(end)


def _fails_to_roll_in_other_draws(collate: Collate, samples: list[Any]) -> bool:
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


def _needs_tracing(
    batch: Any, shifted_batch: Any, rolled_batch: Any, count: int, alone: Alone
) -> bool:
    """Whether a row turns up in a place that its sample did not go to, or padding may hide that."""
    shifted_fields = _stacked_fields(shifted_batch, count)
    for key, field in _stacked_fields(batch, count).items():
        shifted = shifted_fields.get(key)
        if not isinstance(field, Tensor) or not isinstance(shifted, Tensor):
            continue
        if field.shape != shifted.shape:  # the shift left out the longest sample
            return True
    rows = _row_digests(batch, count, alone)
    for other_batch, expected in ((shifted_batch, _shifted(rows)), (rolled_batch, _rolled(rows))):
        found = _row_digests(other_batch, count, alone)
        if any(row != wanted and row in rows for row, wanted in zip(found, expected, strict=True)):
            return True
    return False


def _some_sample_lands_elsewhere(
    collate: Collate, samples: list[Any], batch: Any, alone: Alone
) -> bool:
    """Whether replacing a sample changes other rows but not its own. Masks cannot hide that."""
    count = len(samples)
    if not alone(count - 1):
        return False  # there is no telling where the rows lie

    def rows_of(chosen: list[Any], draw: int) -> list[Digest]:
        return _row_digests(_try_collate(collate, chosen, draw), count, alone)

    @functools.cache
    def original_rows(draw: int) -> list[Digest]:
        return rows_of(samples, draw) if draw else _row_digests(batch, count, alone)

    def lands_elsewhere(row: int, draw: int) -> bool:
        replaced = list(samples)
        replaced[row] = samples[row - 1]
        before = original_rows(draw)
        after = rows_of(replaced, draw)
        if after == before or after[row] != before[row]:
            return False
        return rows_of(samples, draw) == before  # or it draws from a generator of its own

    step = math.ceil(count / MAX_TRACED_ROWS)
    for row in range(count - 1, -1, -step):
        if all(lands_elsewhere(row, draw) for draw in range(ATTEMPTS)):
            return True
    return False


def _row_digests(batch: Any, count: int, alone: Alone) -> list[Digest]:
    """For each sample, a digest of every part of the batch that may be that sample's."""
    rows: list[list[Any]] = [[] for _ in range(count)]
    lists_of_samples = set()
    for key, field in _fields(batch):
        if any(key[:depth] in lists_of_samples for depth in range(len(key))):
            continue
        if isinstance(field, Tensor):
            dims = _sample_dims(field, key, count, alone)
            for row, parts in enumerate(rows):
                parts.extend(field.select(dim, row) for dim in dims)
            if not dims and field.numel() > count:
                whole = _digests([field])
                for parts in rows:
                    parts.append(whole)
        # A pair of inputs and labels is as long as a batch of two, but stays so for one sample.
        elif len(field) == count and len(alone(count - 1).get(key, ())) == 1:
            lists_of_samples.add(key)
            for parts, entry in zip(rows, field, strict=True):
                parts.append(entry)
    return _digests(rows)


def _sample_dims(tensor: Tensor, key: Key, count: int, alone: Alone) -> list[int]:
    """Those along which the samples may lie. Another, such as the tokens', may be just as long."""
    dims = [dim for dim, size in enumerate(tensor.shape) if size == count]
    if dims in ([], [0]):
        return dims
    for copies in (1, 2):
        small = alone(count - 1, copies).get(key)
        if isinstance(small, Tensor) and small.ndim == tensor.ndim:
            dims = [dim for dim in dims if small.shape[dim] == copies]
    return dims


def _doubtful(
    packed: Fields, shifted_batch: Any, rolled_batch: Any, count: int, alone: Alone
) -> Fields:
    """The packed tensors, less those that both shift and roll as their samples do."""
    shifted = _tensors(shifted_batch)
    rolled = _tensors(rolled_batch)
    doubtful = dict(packed)
    for key in packed.keys() & rolled.keys():
        last = alone(count - 1).get(key)
        if last is None or not _shifts_end_to_end(packed[key], shifted.get(key), last):
            continue
        if _equal(packed[key].flatten().roll(last.numel()), rolled[key].flatten()):
            del doubtful[key]
    return doubtful


def _is_shuffled_join(packed: Tensor, last_first: Iterable[Any]) -> bool:
    """Whether `packed` is the tensors end to end, in another order than theirs.

    It does not show where a sample ends. Collating that sample alone does.
    """
    joined = _bytes(packed)
    parts: list[bytes] = []
    for tensor in last_first:
        if not isinstance(tensor, Tensor):
            return False
        part = _bytes(tensor.to(packed.dtype))
        if part not in joined:  # stop early, as each tensor costs a call of collate_fn
            return False
        parts.insert(0, part)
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
    if isinstance(value, PackedSequence):  # it sorts its data, but remembers the samples' order
        value, _ = pad_packed_sequence(value, batch_first=True)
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


def _packed_tensors(batch: Any, count: int) -> Fields:
    """Those that may hold `count` samples end to end."""
    stacked = _stacked_fields(batch, count)
    tensors = _tensors(batch)
    return {key: x for key, x in tensors.items() if key not in stacked and x.numel() > count}


def _shifted(items: Sequence[Any]) -> list[Any]:
    return [items[-1], *items[:-2], items[-1]]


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


def _digests(entries: Any) -> list[Digest]:
    return [tuple(digest_of([entry])[0]) for entry in entries]


def _distinct_count(entries: Any) -> int:
    return len(set(_digests(entries)))
