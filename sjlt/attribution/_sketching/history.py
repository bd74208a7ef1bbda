"""What a sketcher has learnt about each loss, and when its next audit is due."""

import functools
import inspect
import warnings
from collections.abc import Hashable
from typing import Any

from sjlt.attribution._batch import tensors_of
from sjlt.attribution._engine.forward import Loss

AUDIT_CHOICES = ("sometimes", "always", "never")
# An audit takes about as long as a batch. They come on batches 1, 2, 4, 16, 64, 256 and so on.
GROWTH = 4
# One of compiled code takes about five batches' time, and such code has no branches to change.
SECOND_COMPILED_AUDIT = 256
MAX_WRAPPERS = 4  # around a loss, that tell it from other losses

UNAUDITABLE = (
    "these sketches cannot be audited: the loss's graph may allow only one backward pass, and the "
    "loss gave other values when it ran again. It will not be run again for audits"
)


class History:
    def __init__(self, audit: str) -> None:
        self._audit = audit
        self.batches = 0  # on the fast path
        self._next_audit = 1
        self._compiled_code: set[Hashable] = set()  # that has passed an audit
        self.has_unchecked_batches = False
        self.disagreement: str | None = None  # that an audit has found
        self.changes_batches: bool | None = None  # in place. None until the loss has run.
        # Whether the loss gives the same values when it runs again. Its own generator may not.
        self.is_repeatable = True
        self._can_be_audited = True

    def is_audit_due(self, compiled_code: Hashable | None = None) -> bool:
        if not self._can_be_audited:
            return False
        if self._audit != "sometimes":
            return self._audit == "always"
        is_new_code = compiled_code is not None and compiled_code not in self._compiled_code
        return is_new_code or self.batches + 1 >= self._next_audit

    def give_up_audits(self) -> None:
        self._can_be_audited = False
        warnings.warn(UNAUDITABLE, stacklevel=2)

    def count_unchecked(self) -> None:
        self.batches += 1
        self.has_unchecked_batches = True

    def count_checked(self, compiled_code: Hashable | None = None) -> None:
        self.batches += 1
        self._compiled_code.add(compiled_code)
        if self.batches < self._next_audit:  # it was audited for being new code
            return
        if compiled_code is not None:
            self._next_audit = max(SECOND_COMPILED_AUDIT, self.batches * GROWTH)
        else:
            self._next_audit = self.batches * (2 if self.batches < GROWTH else GROWTH)


class Histories:
    def __init__(self, audit: str) -> None:
        self._audit = audit
        self._histories: dict[Hashable, History] = {}

    def of(self, loss_key: Hashable, batch: Any) -> History:
        """Batches of one sample have their own, as they show nothing about owners."""
        has_one_sample = all(len(tensor) == 1 for tensor in tensors_of(batch))
        key = loss_key, has_one_sample
        if key not in self._histories:
            self._histories[key] = History(self._audit)
        return self._histories[key]


def key_of(loss: Loss) -> Hashable:
    """Equal for two losses with the same code, as for a lambda that is made for each query."""
    return _key(loss, MAX_WRAPPERS)


def _key(value: Any, depth: int) -> Hashable:
    if isinstance(value, bool):  # a switch between two losses
        return value
    if not callable(value) or depth < 0:
        return None
    if inspect.ismethod(value):
        return _key(value.__func__, depth)
    if isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
        return tuple(_key(each, depth - 1) for each in held)
    if inspect.isfunction(value):
        held = [*(value.__defaults__ or ()), *map(_contents, value.__closure__ or ())]
        return value.__code__, *(_key(each, depth - 1) for each in held)
    return value.__name__ if inspect.isbuiltin(value) else type(value).__qualname__


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
