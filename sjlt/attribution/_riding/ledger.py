"""What the user's backward passes have added up since the last `collect()`, and what went wrong."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from sjlt.attribution._methods.plan import Plan, Sums
from sjlt.attribution._torch_private import after_backward_pass, backward_pass_id


class Ledger:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.is_open = False
        self.reset()

    def reset(self) -> None:
        self.mixed: set[int] = set()  # parameters whose rows cannot be given to the samples
        self._sums: Sums | None = None
        self._unfinished: set[int] = set()
        # By pass and parameter: the sum that tapped operations sent, and if there were several.
        self._sent: dict[tuple[int, int], tuple[Tensor, bool]] = {}
        self._strays: dict[int, Tensor | bool] = {}

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        was_open, self.is_open = self.is_open, False
        try:
            yield
        finally:
            self.is_open = was_open

    def note_pass(self) -> None:
        if self.is_open and (number := backward_pass_id()) not in self._unfinished:
            self._unfinished.add(number)
            after_backward_pass(functools.partial(self._unfinished.discard, number))

    def sums_for(self, samples: int) -> Sums:
        if self._sums is None:
            self._sums = Sums(self._plan, samples, is_riding=True)
        elif self._sums.samples != samples:
            raise RuntimeError(
                f"a batch of {samples} followed one of {self._sums.samples}: call collect() after "
                "each batch"
            )
        self.note_pass()
        return self._sums

    def note_sent(self, fed: list[tuple[int, int]], gradients: Any, _: object) -> None:
        """The hook of a node that sends the gradients in these slots to these parameters."""
        for slot, index in fed if self.is_open else ():
            if (gradient := gradients[slot]) is not None:
                key = backward_pass_id(), index
                earlier = self._sent.get(key)
                self._sent[key] = (earlier[0] + gradient, True) if earlier else (gradient, False)

    def note_arrived(self, index: int, total: Tensor | None) -> None:
        """A parameter's hook. Autograd passes a single term on as it is, and adds as we do."""
        sent, is_sum = self._sent.pop((backward_pass_id(), index), (None, False))
        if not self.is_open or total is None or total is sent:
            return
        differs = (
            ((total - sent).to_dense().abs() > 0).any() if sent is not None and is_sum else True
        )
        self._strays[index] = self._strays.get(index, False) | differs

    def take(self) -> Tensor:
        """(layers, samples, k), or an error if that would be wrong."""
        if self._unfinished:
            raise RuntimeError(
                "a backward pass failed part of the way, so its batch is partly counted: after "
                "such a failure, call reset() before you run the batch again"
            )
        strays = {index for index, differs in self._strays.items() if differs}
        causes = [
            f"{', '.join(self._plan.names[index] for index in sorted(indices))}, "
            + cause.format("are" if len(indices) > 1 else "is")
            for indices, cause in [
                (strays, "which {} used by an operation that has no rule, or outside the model"),
                (self.mixed, "which {} applied to rows that cannot be given to single samples"),
            ]
            if indices
        ]
        if causes:
            raise RuntimeError(
                f"inside your own backward pass, cannot sketch {'; nor '.join(causes)}. Use "
                "sketch_dataset, which has a slow path for them, or freeze them"
            )
        if self._sums is None:
            raise RuntimeError("there is nothing to collect: run a forward and a backward pass")
        return self._sums.stacked()
