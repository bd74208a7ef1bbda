"""Finds a `collate_fn` that reorders its samples, by calling it on them in other ways."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from sjlt.attribution._job.digests import MAX_FIELDS, digest_of

ATTEMPTS = 8  # what a collator draws at random may look reordered by chance
MAX_DEPTH = 3

Collate = Callable[[list[Any], int], Any]  # the number changes its random draws
Fields = dict[tuple[Any, ...], Any]  # the tensors and lists in a batch, by their place in it


def reorders(collate: Collate, samples: list[Any], batch: Any) -> bool:
    if len(samples) == 1:
        return False
    fields = dict(_fields(batch))
    if not _looks_reordered(collate, samples, batch, 0):
        return _joins_in_other_order(collate, samples, fields)
    return not _a_tensor_follows(collate, samples, fields) and all(
        _looks_reordered(collate, samples, collate(samples, draw), draw)
        for draw in range(1, ATTEMPTS)
    )


def _looks_reordered(collate: Collate, samples: list[Any], batch: Any, draw: int) -> bool:
    """Whether the batch, or a field with an entry for each sample, fails to roll as they do."""
    count, rolled = len(samples), collate([samples[-1], *samples[:-1]], draw)
    all_before, all_after = dict(_fields(batch)), dict(_fields(rolled))
    alike = functools.cache(lambda: collate([samples[0]] * count, draw))
    if all(_equal(x, all_after.get(a)) for a, x in all_before.items() if isinstance(x, Tensor)):
        digest = digest_of(batch)
        if not digest[1] and digest == digest_of(rolled) != digest_of(alike()):
            return True
    before, after = _with_entries(all_before, count), _with_entries(all_after, count)
    for place in before.keys() & after.keys():
        if isinstance(before[place], Tensor) and _equal(before[place].roll(1, 0), after[place]):
            continue
        old, new = _keys(before[place]), _keys(after[place])
        # Offsets and the like depend on the position, so they vary even among equal samples.
        if new != [old[-1], *old[:-1]] and sorted(old) == sorted(new):  # noqa: SIM102
            if len(set(_keys(_with_entries(dict(_fields(alike())), count).get(place, [])))) == 1:
                return True
    return False


def _a_tensor_follows(collate: Collate, samples: list[Any], fields: Fields) -> bool:
    """Then fields in another order are meant, such as the partners' labels in mixup."""
    count, entries = len(samples), _with_entries(fields, len(samples))
    found = {a: x for a, x in entries.items() if isinstance(x, Tensor) and len(set(_keys(x))) > 1}
    for order in ([-1, *range(count - 1)], [*range(1, count), 0], [*reversed(range(count))]):
        moved = _with_entries(dict(_fields(collate([samples[n] for n in order], 0))), count)
        found = {a: x for a, x in found.items() if _equal(x[order], moved.get(a))}
    return bool(found)


def _joins_in_other_order(collate: Collate, samples: list[Any], fields: Fields) -> bool:
    """Whether a tensor is that of each sample alone, joined end to end but not in their order."""
    stacked = _with_entries(fields, len(samples))
    places = [a for a, b in fields.items() if a not in stacked and _is_longer(b, len(samples))]
    try:
        alone = [dict(_fields(collate([each], 0))) for each in samples] if places else []
    except Exception:  # it may need several samples, as to mix them
        return False
    for place in places:
        if not all(_is_longer(each.get(place), -1) for each in alone):
            continue
        rest, *parts = (x[place].cpu().flatten().contiguous() for x in (fields, *alone))
        if len(rest) != sum(map(len, parts)) or torch.equal(rest, torch.cat(parts)):
            continue
        parts.sort(key=len, reverse=True)
        while starts := [n for n, x in enumerate(parts) if torch.equal(rest[: len(x)], x)]:
            rest = rest[len(parts.pop(starts[0])) :]
        if not parts:
            return True
    return False


def _fields(value: Any, place: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, numpy.ndarray):
        value = torch.tensor(value.copy()) if value.dtype.kind in "bif" else value.tolist()
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested:
            yield place, value
    elif len(place) <= MAX_DEPTH:
        if isinstance(value, (list, tuple)):
            yield place, value
            items: Any = enumerate(value) if len(value) <= MAX_FIELDS else ()
        else:
            items = (
                value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            ).items()
        for key, each in items:
            yield from _fields(each, (*place, key))


def _with_entries(fields: Fields, count: int) -> Fields:
    """Those that may have an entry for each sample, with the samples first."""
    return {
        place: each if len(each) == count else each.transpose(0, 1)
        for place, each in fields.items()
        if count in (each.shape[:2] if isinstance(each, Tensor) else [len(each)])
    }


def _equal(tensor: Tensor, other: Any) -> bool:
    return isinstance(other, Tensor) and torch.equal(tensor, other)


def _is_longer(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.numel() > count


def _keys(entries: Any) -> list[int]:
    return [digest_of([each])[0][0] for each in entries]
