"""The module hooks, which start and finish rides."""

import functools
import threading
from typing import Any

import torch
from torch import nn

from sjlt.attribution._capture import sources
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._model import (
    batch_norms,
    check_batch_norms,
    input_shapes,
    nested_tensors,
    takes_hooks,
)
from sjlt.attribution._proof.rule_check import RuleCheck
from sjlt.attribution._riding.ledger import Ledger
from sjlt.attribution._riding.proving import RideProver
from sjlt.attribution._riding.ride import Ride
from sjlt.attribution._riding.switch import Shared, Switch
from sjlt.attribution._torch_private import backward_pass_id, in_func_transform


class _Running(threading.local):
    switch: Switch | None = None
    is_rerun = False  # by a checkpoint, during a backward pass


class Rider:
    def __init__(self, model: nn.Module, plan: Plan, check: RuleCheck) -> None:
        self.ledger = Ledger(plan)
        self._model, self._plan, self._batch_norms = model, plan, batch_norms(model)
        self._known = {
            id(parameter): sources.Parameter(index, (), None)
            for index, parameter in enumerate(plan.parameters)
        }
        # Those that the user or a checkpoint may call to reach a trainable parameter.
        self.modules = [
            each
            for each in model.modules()
            if takes_hooks(each) and self._holds_any(each, recurse=True)
        ]
        self._reused: set[int] = set()
        self._prover = RideProver(self.ledger, check)
        self._quiet: frozenset[nn.Module] | None = None  # known after the first whole batch
        self._running = _Running()
        self._latest: tuple[Ride, frozenset[nn.Module]] | None = None  # its checkpoints may rerun
        self._handle_eagerly = torch.compiler.disable(Switch.handle)

    def reset(self) -> None:
        self.stop()
        self._latest = None
        self.ledger.reset()

    def stop(self) -> None:
        """Also after an interrupt, which skips the hook at the end of a module."""
        if switch := self._running.switch:
            self._running.switch = None
            switch.leave_all()
            switch.ride.casts.clear()

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        switch = self._running.switch
        if switch is None or module is self._model:
            switch = self._start(module is self._model, args, kwargs)
        if switch is not None:
            switch.enter(module)

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        switch = self._running.switch
        if switch is None or switch.stack[-1][0] is not module:
            return None
        switch.leave()
        if switch.stack:
            return None
        self.stop()
        return None if self._running.is_rerun or output is None else self._finish(switch, output)

    def _start(self, is_whole_model: bool, args: Any, kwargs: Any) -> Switch | None:
        self.stop()
        if not torch.is_grad_enabled() or in_func_transform():
            return None
        latest = self._latest
        in_backward = backward_pass_id() != -1 and not is_whole_model
        self._running.is_rerun = latest is not None and bool(in_backward or latest[0].receiver)
        if latest is None or not self._running.is_rerun:
            if is_whole_model:
                check_batch_norms(self._batch_norms)
            ride = Ride(self._plan, self.ledger, self._known, self._reused, is_whole_model)
            # Modules that are called directly follow the first of them, until the next collect().
            if latest and not is_whole_model:
                ride.note_inputs(latest[0].input_shapes)
            else:
                ride.note_inputs(input_shapes(args, kwargs))
            quiet = self._quiet if is_whole_model else None
            latest = self._latest = ride, quiet or frozenset()
        self._running.switch = Switch(*latest, self._handle_eagerly)
        return self._running.switch

    def _finish(self, switch: Switch, output: Any) -> Any:
        ride = switch.ride
        outputs = nested_tensors(output) or nested_tensors(getattr(output, "__dict__", ()))
        outputs = [each for each in outputs if each.requires_grad and each.is_floating_point()]
        self._prover.prove(ride, outputs)
        if not ride.is_whole_model:
            return Shared.wrap(output, switch)
        for each in outputs:
            if each.grad_fn is not None:
                hook = functools.partial(self._before_backward, ride, switch.quiet)
                each.grad_fn.register_prehook(hook)
        if self._quiet is None and ride.batch > 1:
            idle = () if ride.has_moved_samples else switch.visited - switch.needed
            self._quiet = frozenset(each for each in idle if not self._holds_any(each, False))
        return None

    def _before_backward(self, ride: Ride, quiet: frozenset[nn.Module], gradients: Any) -> None:
        if not ride.receiver:
            self._latest = ride, quiet
            self.ledger.note_pass()

    def _holds_any(self, module: nn.Module, recurse: bool) -> bool:
        return any(id(each) in self._known for each in module.parameters(recurse))
