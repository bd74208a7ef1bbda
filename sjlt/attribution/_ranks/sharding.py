"""A model under FSDP2, whose ranks must join each other's all-gathers.

Ranks run different numbers of passes: their shares are uneven, and one may probe a new kind of
batch or take the slow path while another does not. So before each all-gather, every rank says which
unit it needs, if any, and all take part in the all-gather of each unit that was named. No gradient
is ever reduced, because the sketcher takes each one as it arrives.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from sjlt import _checks
from sjlt.attribution._model import preserved_gradients
from sjlt.attribution._ranks.group import Ranks
from sjlt.attribution._ranks.torch_private import (
    fsdp_resetter,
    fsdp_units,
    routing_all_gathers,
    showing_whole_parameters,
    whole_and_shard,
)

# What a rank says in place of a unit's number.
BETWEEN_BATCHES = -1
FINISHED = -2
FAILED = -3

Loss = Callable[[Any], Tensor]


def whole(tensor: Any) -> Tensor:
    """All ranks must call this for a DTensor, whose shards may have been offloaded to the CPU."""
    if _checks.is_distributed(tensor):
        tensor = tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor  # type: ignore[no-any-return]


class Sharding:
    """For a model that is not sharded, it does nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._units = fsdp_units(model)
        self._lockstep: _Lockstep | None = None
        for unit in self._units:
            unit.modules[0].unshard()  # the first one makes the whole parameters
            unit.modules[0].reshard()
        self.shards_gradients = any(shard.requires_grad for shard in self._shards().values())

    @contextlib.contextmanager
    def whole_parameters(self) -> Iterator[None]:
        """The model holds the parameters that its passes use. Their values must not be read."""
        with contextlib.ExitStack() as stack:
            for unit in self._units:
                stack.enter_context(showing_whole_parameters(unit))
            yield

    def as_held(self, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
        """From whole parameters to those that the user and the optimizer hold."""
        shards = self._shards()
        return {name: shards.get(each, each) for name, each in parameters.items()}

    @contextlib.contextmanager
    def in_lockstep(self, loss: Loss) -> Iterator[Loss]:
        """Gives the loss to call. A rank leaves only when all have finished, or one has failed."""
        if not self._units:
            yield loss
            return
        reset = fsdp_resetter(self._model)

        def from_a_clean_start(batch: Any) -> Tensor:
            reset()
            return loss(batch)

        with (
            preserved_gradients(self._shards().values()),  # which a reset would drop
            Ranks() as ranks,
            _Lockstep(ranks, self._units).running() as self._lockstep,
        ):
            try:
                yield from_a_clean_start
            finally:
                self._lockstep = None
                reset()

    def start_batch(self) -> None:
        """Ranks that start together mostly need the same units, which saves all-gathers."""
        if self._lockstep:
            self._lockstep.wait(BETWEEN_BATCHES)

    def _shards(self) -> dict[Tensor, Tensor]:
        """By their whole parameters."""
        shards = {}
        for unit in self._units:
            shards.update(whole_and_shard(unit))
        return shards


class _Lockstep:
    def __init__(self, ranks: Ranks, units: list[Any]) -> None:
        self._ranks = ranks
        self._units = units
        self._failure: str | None = None  # kept, as the slow path catches errors in the loss

    @contextlib.contextmanager
    def running(self) -> Iterator["_Lockstep"]:
        with routing_all_gathers(self._units, self._route) as self._contribute:
            try:
                yield self
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    self._exchange(FAILED)
                raise
            self.wait(FINISHED)

    def wait(self, state: int) -> None:
        """Serves the other ranks until they have come as far."""
        said = self._exchange(state)
        while max(said) > state:
            for number in _units_in(said):
                self._contribute(number)
            said = self._exchange(state)

    def _route(self, needed: int | None, all_gather: Callable[[], Any]) -> Any:
        if needed is None:
            raise RuntimeError(
                "the loss runs a module under FSDP2 that is outside the sketcher's model: make "
                "the sketcher on a module that holds them all"
            )
        result = None
        for number in _units_in(self._exchange(needed)):
            if number == needed:
                result = all_gather()
            else:
                self._contribute(number)
        return result

    def _exchange(self, state: int) -> list[int]:
        if self._failure is None:
            try:
                said = self._ranks.exchange(state)
                if FAILED not in said:
                    return said
                self._failure = f"sketching has failed on rank {said.index(FAILED)}"
            except RuntimeError as error:
                self._failure = str(error)
        raise RuntimeError(self._failure)


def _units_in(said: list[int]) -> list[int]:
    return sorted({number for number in said if number >= 0})
