"""Sketching inside the user's own backward pass, which must leave outputs and `.grad` alone.

Hooks switch a capture on while the model runs. Each tapped use of a parameter goes through an alias,
so a gradient that reaches the parameter by another way is noticed.
"""

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sjlt.attribution._capture import sources
from sjlt.attribution._capture.mode import Capture
from sjlt.attribution._capture.sites import Site
from sjlt.attribution._ledger import Ledger
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._model import (
    batch_norms,
    check_batch_norms,
    input_shapes,
    nested_tensors,
    preserved_gradients,
)
from sjlt.attribution._proof.graph import Graph
from sjlt.attribution._proof.layouts import SAMPLES_FIRST
from sjlt.attribution._proof.probe import Proof, prove
from sjlt.attribution._proof.rule_check import RuleCheck
from sjlt.attribution._torch_private import (
    backward_pass_id,
    grad_through_checkpoints,
    in_func_transform,
    is_computed,
    repeatable_backward,
)


# Another sketcher of the same model sees our aliases, and must know them for the parameters.
ALIAS_OF = "_sjlt_alias_of"


def _parameter_id(tensor: Tensor) -> int:
    return getattr(tensor, ALIAS_OF, id(tensor))


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: Tensor, ledger: Ledger, index: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.ledger, ctx.index = ledger, index
        return parameter.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is not None:
            ctx.ledger.note_sent(ctx.index, gradient)
        return gradient, None, None


class Ride(Capture):
    """The capture of one call of the model, or of a module that the user calls directly."""

    keeps_gradients = True

    def __init__(self, rider: "Rider", is_whole_model: bool) -> None:
        super().__init__(rider.plan)
        self.attribute = rider.attribute
        self.samples, self.proof = 0, Proof()
        self.is_whole_model = is_whole_model
        self._known, self._ledger = rider.known_parameters, rider.ledger
        self._handle_eagerly = rider.handle_eagerly
        self._aliases: dict[int, Tensor] = {}

    def may_have_source(self, tensor: Tensor) -> bool:
        if not tensor.requires_grad:
            return False
        return tensor.is_leaf or hasattr(tensor, self.attribute) or hasattr(tensor, ALIAS_OF)

    def source_of(self, tensor: Tensor) -> sources.Source | None:
        return self._known.get(_parameter_id(tensor)) or super().source_of(tensor)

    def stand_in(self, parameter: Tensor, index: int) -> Tensor:
        if self.receiver:  # a checkpoint runs again for a probe, which must not reach the parameter
            return parameter.detach().requires_grad_()
        if index not in self._aliases:
            self._aliases[index] = _Alias.apply(parameter, self._ledger, index)
            setattr(self._aliases[index], ALIAS_OF, _parameter_id(parameter))
        return self._aliases[index]

    def handle(self, *call: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._handle_eagerly(self, *call)  # aliases must stay outside compiled code
        return super().handle(*call)

    def receive(self, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        if self.receiver or not self._ledger.is_open:
            return super().receive(site, delta, saved)
        if torch.is_grad_enabled():
            raise RuntimeError("cannot sketch a backward pass with create_graph=True")
        # A pass for the gradient of the model's input alone does not count.
        if not any(is_computed(self._aliases[index].grad_fn) for index in site.parameters):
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


class _Shared(Tensor):
    """A shared tensor that left a directly called module. It takes its ride along."""

    ride: Ride
    plain: Tensor

    @staticmethod
    def wrap(value: Any, ride: Ride) -> Any:
        source = ride.source_of(value) if type(value) is Tensor else None
        if not isinstance(source, sources.Recipe) or not source.has_tap:
            return value
        shared = value.as_subclass(_Shared)
        shared.ride, shared.plain = ride, value
        return shared

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        old: list[Any] = [each for each in nested_tensors((args, kwargs)) if type(each) is cls]
        ride = old[0].ride
        with ride:
            result = sources.call_with(func, args, kwargs, old, [each.plain for each in old])
        return cls.wrap(result, ride)


class _Running(threading.local):
    module: nn.Module | None = None
    ride: Ride
    is_rerun: bool  # by a checkpoint, during a backward pass


class Rider:
    def __init__(self, model: nn.Module, plan: Plan, check: RuleCheck) -> None:
        self.plan, self.ledger = plan, Ledger(plan)
        self.attribute = f"{Capture.attribute}_{id(self)}"
        self.known_parameters = {
            id(parameter): sources.Parameter(index, (), None)
            for index, parameter in enumerate(plan.parameters)
        }
        self._model, self._check, self._batch_norms = model, check, batch_norms(model)
        self._proofs: dict[Hashable, tuple[int, Proof]] = {}
        self._running = _Running()
        self._latest: Ride | None = None  # whose checkpoints may run again
        self.handle_eagerly = torch.compiler.disable(Capture.handle)

    def modules(self) -> Iterator[nn.Module]:
        """Those that the user or a checkpoint may call to reach a trainable parameter."""
        for module in self._model.modules():
            if any(id(each) in self.known_parameters for each in module.parameters()):
                yield module

    def reset(self) -> None:
        self.stop()
        self._latest = None
        self.ledger.reset()

    def stop(self) -> None:
        """Also after an interrupt, which skips the hook at the end of a module."""
        if self._running.module is not None:
            self._running.module = None
            self._running.ride.__exit__(None, None, None)
            self._running.ride.casts.clear()
            del self._running.ride

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._running.module is not None and module is not self._model:
            return
        self.stop()
        if not torch.is_grad_enabled() or in_func_transform():
            return
        ride, is_whole_model = self._latest, module is self._model
        is_rerun = bool(
            ride and (ride.receiver or (backward_pass_id() != -1 and not is_whole_model))
        )
        if ride is None or not is_rerun:
            ride = self._new_ride(is_whole_model, input_shapes(args, kwargs))
        self._running.module, self._running.ride, self._running.is_rerun = module, ride, is_rerun
        ride.__enter__()

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._running.module is not module:
            return None
        ride = self._running.ride
        self.stop()
        if self._running.is_rerun or output is None:
            return None
        outputs = nested_tensors(output) or nested_tensors(getattr(output, "__dict__", ()))
        outputs = [each for each in outputs if each.requires_grad and each.is_floating_point()]
        self._prove(ride, outputs)
        for each in outputs:
            if each.grad_fn is not None and ride.is_whole_model:
                each.grad_fn.register_prehook(functools.partial(self._before_backward, ride))
        return None if ride.is_whole_model else _Shared.wrap(output, ride)

    def _new_ride(self, is_whole_model: bool, shapes: list[tuple[int, ...]]) -> Ride:
        if is_whole_model:
            check_batch_norms(self._batch_norms)
        ride = Ride(self, is_whole_model)
        # Modules that are called directly follow the first of them, until the next collect().
        follows = self._latest and not is_whole_model
        ride.note_inputs(self._latest.input_shapes if self._latest and follows else shapes)
        self._latest = ride
        return ride

    def _before_backward(self, ride: Ride, gradients: Any) -> None:
        if not ride.receiver:
            self._latest = ride
            self.ledger.note_pass()

    def _prove(self, ride: Ride, outputs: list[Tensor]) -> None:
        counts = _sample_counts(ride, outputs)
        ride.samples = counts[0]
        if not ride.samples or not ride.seen:
            return
        signature = frozenset(key for key, _ in ride.seen), tuple(count == 1 for count in counts)
        reading, proof = self._proofs.get(signature, (0, None))
        if proof is None or not proof.fits(ride, counts[reading]):
            # Other outputs, such as a shared bias, may have nothing to do with the loss.
            roots = [each for each in outputs if counts[0] in each.shape[:2]]
            if not roots and not (ride.is_whole_model and outputs):
                return
            proofs = [self._probe(ride, roots or outputs, count) for count in counts]
            reading = min(range(len(counts)), key=lambda each: proofs[each].has_mixed_rows)
            proof = proofs[reading]
            if proof.is_reusable and not proof.refused:
                self._proofs[signature] = reading, proof
        ride.samples, ride.proof = counts[reading], proof

    def _probe(self, ride: Ride, roots: list[Tensor], samples: int) -> Proof:
        graph = Graph(roots)
        generator = torch.Generator().manual_seed(0)
        gradients = [
            (torch.rand(root.shape[-1:], generator=generator) + 0.5).to(root).expand_as(root)
            for root in roots
        ]
        inputs = [ride.anchor]
        with contextlib.ExitStack() as stack:
            stack.enter_context(repeatable_backward())
            if graph.has("CheckpointFunctionBackward"):
                inputs += [leaf for leaf in graph.leaves() if id(leaf) not in self.known_parameters]
                stack.enter_context(grad_through_checkpoints())
                stack.enter_context(preserved_gradients(self.plan.parameters))
            stack.enter_context(self.ledger.closed())

            def backward() -> None:
                torch.autograd.grad(roots, inputs, gradients, retain_graph=True, allow_unused=True)

            dims = (0, 1) if ride.has_moved_samples and ride.is_whole_model else (0,)
            proof = prove(ride, graph, samples, dims, backward, self._check)
        failed = self._check.failures()
        proof.refused |= {key for key in proof.layouts if failed.intersection(key[1])}
        proof.layouts = {
            key: each for key, each in proof.layouts.items() if key not in proof.refused
        }
        return proof


def _sample_counts(ride: Ride, outputs: list[Tensor]) -> list[int]:
    """The input's first dimension, unless the outputs show that the samples lie elsewhere."""
    shapes = [each.shape for each in outputs if each.numel() > 1]
    if not ride.is_whole_model or not shapes or any(ride.batch in shape[:2] for shape in shapes):
        return [ride.batch]
    own = shapes[0][0]
    is_plausible = own < ride.batch or own in ride.input_shapes[0][:2]
    return [own, ride.batch] if is_plausible else [ride.batch]
