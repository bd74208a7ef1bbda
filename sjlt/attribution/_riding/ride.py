"""A ride taps one call of the model, or of a module that the user calls directly.

Each tapped use of a parameter goes through an alias, so that a gradient that reaches the parameter
by another way is noticed.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture import sources
from sjlt.attribution._capture.sites import Site
from sjlt.attribution._capture.tapper import Tapper
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._proof.layouts import SAMPLES_FIRST
from sjlt.attribution._proof.probe import Proof
from sjlt.attribution._riding.ledger import Ledger
from sjlt.attribution._torch_private import is_computed

# Another sketcher of the same model sees our aliases, and must know them for the parameters.
ALIAS_OF = "_sjlt_alias_of"


def _parameter_id(tensor: Tensor) -> int:
    return getattr(tensor, ALIAS_OF, id(tensor))


class _Alias(torch.autograd.Function):
    """Slower than a view, but it keeps its node when `max_norm` changes an embedding in place."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class Ride(Tapper):
    keeps_gradients = True

    def __init__(
        self,
        plan: Plan,
        ledger: Ledger,
        known: dict[int, sources.Parameter],  # by id
        embeddings: set[int],  # the ids of their weights
        is_whole_model: bool,
    ) -> None:
        super().__init__(plan)
        self.attribute = f"{Tapper.attribute}_{id(ledger)}"  # each sketcher has its own
        self.is_whole_model = is_whole_model
        self.samples, self.proof = 0, Proof()
        self._ledger, self._known, self._embeddings = ledger, known, embeddings
        self._aliases: dict[int, Tensor] = {}
        self._nodes: dict[int, Any] = {}  # of the aliases
        self._watched: set[int] = set()

    def may_track(self, tensors: list[Tensor]) -> bool:
        for tensor in tensors:
            if tensor.requires_grad and (
                tensor.is_leaf or hasattr(tensor, self.attribute) or hasattr(tensor, ALIAS_OF)
            ):
                return True
        return False

    def source_of(self, tensor: Tensor) -> sources.Source | None:
        return self._known.get(_parameter_id(tensor)) or getattr(tensor, self.attribute, None)

    def stand_in(self, parameter: Tensor, index: int) -> Tensor:
        if self.receiver:  # a checkpoint runs again for a probe, which must not reach the parameter
            return parameter.detach().requires_grad_()
        alias = self._aliases.get(index)
        if alias is None:
            own = _parameter_id(parameter)
            alias = _Alias.apply(parameter) if own in self._embeddings else parameter[...]
            setattr(alias, ALIAS_OF, own)
            self._aliases[index], self._nodes[index] = alias, alias.grad_fn
        return alias

    def watch(self, indices: Iterable[int]) -> None:
        for index in indices:
            if index not in self._watched and index in self._nodes:
                self._watched.add(index)
                self._nodes[index].register_hook(self._ledger.sent_hooks[index])

    def usual_value(self, tracked: sources.Tracked) -> Tensor:
        value = self.attached(tracked)
        self.watch(index for index, _ in self.stand_ins_of(tracked))  # no tap comes before it
        return value

    def receive(self, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        if self.receiver or not self._ledger.is_open:
            return super().receive(site, delta, saved)
        if torch.is_grad_enabled():
            raise RuntimeError("cannot sketch a backward pass with create_graph=True")
        self.watch(site.parameters)  # only now, as the host has more time in the backward pass
        # A pass for the gradient of the model's input alone does not count.
        if not any(map(is_computed, map(self._nodes.__getitem__, site.parameters))):
            return None
        sums = self._ledger.sums_for(self.samples)
        arrange = self.proof.arrangement(site, self.samples)
        if not arrange and site.key not in self.proof.refused and self._looks_usual(site):
            arrange = functools.partial(SAMPLES_FIRST.arrange, self.samples)
        if arrange:
            site.add_to(sums, self.plan, arrange, delta, saved)
        elif delta.numel():
            self._ledger.mixed.update(site.parameters)
        return None

    def _looks_usual(self, site: Site) -> bool:
        """For a site that does not lead to the outputs, so that no probe reached it."""
        is_ambiguous = self.is_whole_model and self.samples in site.rows[1:]
        return site.rows[:1] == (self.samples,) and not is_ambiguous
