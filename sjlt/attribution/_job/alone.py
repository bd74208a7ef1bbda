"""Tries whether a sample alone gives another sketch than in a batch, as padding on the left can do.

Each check returns the text of a warning, or an empty one.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from sjlt.attribution._batch import is_flat, part_of
from sjlt.attribution._copies import copied
from sjlt.attribution._job.batching import spread
from sjlt.attribution._job.samples import Samples
from sjlt.attribution._randomness import RandomState, preserved_randomness

CANDIDATES = 32  # among which the shortest samples are sought
MAX_TRIALS = 3  # all must differ, as rounding moves the odd sample a long way
MIN_ERROR = 0.1
MASK = "attention_mask"

DEPENDS_ON_BATCH = (
    "a sample alone gives another sketch than in its batch: they differ by {:.0%}. Scores then "
    "depend on how samples are batched and padded. The loss must leave padding out, as "
    "next_token_losses does if it gets the attention_mask. If texts are padded on the left, pad "
    "them on the right, or pass the model position_ids=(attention_mask.cumsum(1) - 1).clamp(min=0)"
)

# From a batch and its number of samples, to the first one's sketch and the error of rounding.
SketchFirst = Callable[[Any, int], tuple[Tensor, float]]


class Trial(NamedTuple):
    batch: Any
    samples: int
    alone: Any  # its first sample


class _Outcome(NamedTuple):
    in_batch: Tensor
    alone: Tensor
    allowed: float


def is_padded_on_the_left(batch: Any) -> bool:
    mask = _mask_of(batch)
    return mask is not None and not mask[:, :1].all()


def check_batch(batch: Any, sketch: SketchFirst, devices: list[torch.device]) -> str:
    """Tries the rows of a tokenizer's batch that have most padding."""
    mask = batch[MASK]
    padding = ((mask != 0).cumsum(1) == 0).sum(1).tolist()
    padded_rows = [row for row, count in enumerate(padding) if 0 < count < mask.shape[1]]
    rows = sorted(padded_rows, key=lambda row: -padding[row])[:MAX_TRIALS]

    def trials() -> Iterator[Trial]:
        for row in rows + rows:
            part = part_of(dict(batch), len(mask), 0, slice(row, row + 1))
            part = _like(batch, part)
            yield Trial(part, 1, _unpadded(part))

    return _check(trials(), len(rows), sketch, devices)


def check_data_set(
    samples: Samples, count: int, sketch: SketchFirst, devices: list[torch.device]
) -> str:
    """Tries some short samples, each beside a long one."""
    samples = copy.copy(samples)  # whose first batches get the most thorough check of their order
    trial_count = min(MAX_TRIALS, count - 1)

    def trials() -> Iterator[Trial]:
        singles = samples.loader(spread(count, CANDIDATES)[:, None].tolist(), True, in_turn=True)
        sizes = {loaded.rows[0]: _size(loaded.batch) for loaded in singles}
        *shorter, longest = sorted(sizes, key=sizes.__getitem__)
        batches = [rows for row in shorter[:trial_count] for rows in ([row, longest], [row])]
        loader = samples.loader(batches + batches, True, in_turn=True)
        for pair, single in zip(loader, loader, strict=True):
            if pair.is_random or single.is_random:
                return
            yield Trial(pair.batch, 2, _unpadded(single.batch))

    return _check(trials(), trial_count, sketch, devices)


def _check(
    trials: Iterator[Trial], count: int, sketch: SketchFirst, devices: list[torch.device]
) -> str:
    """`trials` makes the same `count` trials twice. Usually only the first one is needed."""
    error = None
    # The user's code may need a whole batch.
    with preserved_randomness(devices), contextlib.suppress(Exception):
        outcomes = (_outcome(trial, sketch, devices) for trial in trials)
        error = _repeatable_error(outcomes, count)
    return "" if error is None else DEPENDS_ON_BATCH.format(error)


def _repeatable_error(outcomes: Iterator[_Outcome | None], count: int) -> float | None:
    """The least error, if all are beyond rounding and are not due to a generator of the user's."""
    first_round = []
    errors = []
    for outcome in itertools.islice(outcomes, count):
        first_round.append(outcome)
        if outcome:
            errors.append(_error(outcome.in_batch, outcome.alone))
            if errors[-1] <= outcome.allowed:
                return None
    if not errors:
        return None
    for first, second in itertools.zip_longest(first_round, outcomes):
        if bool(first) != bool(second):
            return None
        if first and second:
            moves = _error(second.in_batch, first.in_batch), _error(second.alone, first.alone)
            if max(moves) > first.allowed / 4:
                return None
    return min(errors)


def _outcome(trial: Trial, sketch: SketchFirst, devices: list[torch.device]) -> _Outcome | None:
    """None if the trial shows nothing."""
    state = RandomState(devices)
    try:
        alone, _ = sketch(copied(trial.alone), 1)
        if state.has_drawn():
            return None
        in_batch, tolerance = sketch(copied(trial.batch), trial.samples)
    except Exception:  # as for an empty text
        return None
    if state.has_drawn():
        return None
    if not all(0 < each.double().norm() < math.inf for each in (alone, in_batch)):
        return None
    return _Outcome(in_batch.double(), alone.double(), max(MIN_ERROR, 3 * tolerance))


def _error(found: Tensor, wanted: Tensor) -> float:
    return float((found - wanted).norm() / wanted.norm())


def _mask_of(batch: Any) -> Tensor | None:
    mask = batch.get(MASK) if isinstance(batch, Mapping) else None
    return mask if isinstance(mask, Tensor) and mask.dim() == 2 else None


def _unpadded(batch: Any) -> Any:
    """A batch of one sample, without the padding on its left if it has a tokenizer's mask."""
    if not is_padded_on_the_left(batch):
        return batch
    mask = batch[MASK]
    start = int(((mask != 0).cumsum(1) == 0).sum())
    fields = dict(batch)
    for name, field in fields.items():
        is_like_mask = isinstance(field, Tensor) and field.shape[:2] == mask.shape
        if is_like_mask and (field[:, :start] == field[:, :1]).all():  # unlike a decoder's labels
            fields[name] = field[:, start:]
    return _like(batch, fields)


def _like(batch: Any, fields: dict[Any, Any]) -> Any:
    result = copied(batch, lambda array: array)
    result.update(fields)
    return result


def _size(value: Any) -> int:
    """It leaves out zeros, which are mostly padding."""
    if isinstance(value, Tensor):
        return int(value.count_nonzero()) if value.layout == torch.strided else 0
    if isinstance(value, numpy.ndarray):
        return int(numpy.count_nonzero(value))
    if isinstance(value, (str, bytes)) or is_flat(value):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    return sum(map(_size, value)) if isinstance(value, (list, tuple)) else 1
