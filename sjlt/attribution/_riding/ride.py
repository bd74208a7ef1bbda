"""A ride taps one call of the model, or of a module that the user calls directly.

It tells the ledger what the tapped operations send to each parameter, so that a gradient that comes
by another way is noticed.
"""

import functools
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
from sjlt.attribution._torch_private import backward_pass_id, is_computed

# Another sketcher of the same model sees our aliases, and must know them for the parameters.
ALIAS_OF = "_sjlt_alias_of"


class _Alias(torch.autograd.Function):
    """Adds up a parameter's uses, as the ledger checks a single term without a wait for the GPU."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class Ride(Tapper):
    def __init__(
        self,
        plan: Plan,
        ledger: Ledger,
        known: dict[int, sources.Parameter],  # by id
        reused: set[int],  # the parameters that earlier rides used more than once
        is_whole_model: bool,
    ) -> None:
        super().__init__(plan)
        self.attribute = f"{Tapper.attribute}_{id(ledger)}"  # each sketcher has its own
        self.is_whole_model = is_whole_model
        self.samples, self.proof = 0, Proof()
        self._ledger, self._known, self._reused = ledger, known, reused
        self._aliases: dict[int, Tensor] = {}
        self._accumulators: dict[int, Any] = {}  # the parameters' own nodes
        self._used: set[int] = set()

    def may_track(self, tensors: list[Tensor]) -> bool:
        for tensor in tensors:
            if tensor.requires_grad and (
                tensor.is_leaf or hasattr(tensor, self.attribute) or hasattr(tensor, ALIAS_OF)
            ):
                return True
        return False

    def source_of(self, tensor: Tensor) -> sources.Source | None:
        parameter = self._known.get(getattr(tensor, ALIAS_OF, id(tensor)))
        return parameter or getattr(tensor, self.attribute, None)

    def stand_in(self, parameter: Tensor, index: int) -> Tensor:
        if self.receiver:  # a checkpoint runs again for a probe, which must not reach the parameter
            return parameter.detach().requires_grad_()
        if index not in self._aliases:
            self._aliases[index] = _Alias.apply(parameter)
            setattr(self._aliases[index], ALIAS_OF, getattr(parameter, ALIAS_OF, id(parameter)))
        return self._aliases[index]

    def operand(self, tracked: sources.Tracked) -> Tensor:
        tensor, source = tracked
        if self.receiver or isinstance(source, sources.Recipe) or source.index in self._reused:
            return self.attached(tracked)
        if source.index in self._used and backward_pass_id() == -1:
            self._reused.add(source.index)
        self._used.add(source.index)
        return tensor

    def usual_value(self, tracked: sources.Tracked) -> Tensor:
        value = self.attached(tracked)
        self._watch(value.grad_fn, [])
        return value

    def watch(self, tap: Any, other_inputs: list[object]) -> None:
        """Only in the backward pass, where the host has more time."""
        if self._ledger.is_open and not self.receiver:
            self._watch(tap.next_functions[0][0], other_inputs)

    def _watch(self, output: Any, other_inputs: list[object]) -> None:
        """Hooks the nodes from an operation's output down to its parameters, but no other input."""
        pending = [] if output is None else [output]
        while pending:
            node = pending.pop()
            fed = []
            for slot, (earlier, _) in enumerate(node.next_functions):
                if earlier is None or earlier in other_inputs:
                    continue
                if (leaf := getattr(earlier, "variable", None)) is None:
                    pending.append(earlier)
                elif (known := self._known.get(id(leaf))) and id(leaf) not in other_inputs:
                    fed.append((slot, known.index))
                    self._accumulators[known.index] = earlier
            # Several operations may share the node of an alias or a cast.
            if fed and self.attribute not in (marks := node.metadata):
                marks[self.attribute] = True
                node.register_hook(functools.partial(self._ledger.note_sent, fed))

    def receive(self, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        if self.receiver or not self._ledger.is_open:
            return super().receive(site, delta, saved)
        if torch.is_grad_enabled():
            raise RuntimeError("cannot sketch a backward pass with create_graph=True")
        # A pass for the gradient of the model's input alone does not count.
        if not any(map(is_computed, map(self._accumulators.__getitem__, site.parameters))):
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
