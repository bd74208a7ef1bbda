"""The forward and backward passes of `sketch_dataset`, which owns the parameters' gradients."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from sjlt.attribution._capture.mode import Capture
from sjlt.attribution._capture.sites import Site
from sjlt.attribution._capture.sources import Parameter
from sjlt.attribution._capture.tap import make_keys
from sjlt.attribution._capture.tapper import Receiver, Tapper
from sjlt.attribution._methods.gradients import Dense
from sjlt.attribution._methods.plan import Plan, Sums
from sjlt.attribution._model import (
    batch_norms,
    check_batch_norms,
    has_tokens_first,
    input_shapes,
    preserved_gradients,
    takes_hooks,
)
from sjlt.attribution._proof.layouts import as_one_sample
from sjlt.attribution._torch_private import compiling_backward_early, no_torch_function, running_ddp

StrayReceiver = Callable[[int, Tensor], None]


class NeedsPlainAutograd(Exception):
    """Taps cannot serve this loss at all, as when it holds a gradient itself."""


class DetachingTapper(Tapper):
    """Detaches each tapped weight, so that autograd computes no gradient for it."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._stand_ins: dict[int, Tensor] = {}

    def start_batch(self) -> None:
        self.input_shapes, self.has_moved_samples = [], False
        for cache in (self.seen, self.casts, self._stand_ins):
            cache.clear()

    def stand_in(self, parameter: Tensor, index: int) -> Tensor:
        return self._stand_ins.setdefault(index, parameter.detach().requires_grad_())

    def receive(self, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        if torch.is_grad_enabled():  # a backward pass with create_graph=True
            raise NeedsPlainAutograd
        super().receive(site, delta, saved)


class _DetachingCapture(Capture):
    def handle(self, func: Any, *call: Any) -> Any:
        if func is torch.autograd.grad:  # of parameters that are detached
            raise NeedsPlainAutograd
        return super().handle(func, *call)


class Passes:
    def __init__(self, model: nn.Module, plan: Plan, loss: Callable[[Any], Tensor]) -> None:
        self.plan, self.tapper = plan, DetachingTapper(plan)
        self._capture = _DetachingCapture(self.tapper)
        self.uses_taps = True
        self.has_tokens_first = has_tokens_first(model)
        self._batch_norms = batch_norms(model)
        self._model, self._loss = model, loss
        self._stray_receiver: StrayReceiver | None = None
        self._cleanup = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        parameters = self.plan.parameters
        with self._cleanup as cleanup:
            cleanup.enter_context(preserved_gradients(parameters))
            cleanup.enter_context(compiling_backward_early())
            cleanup.enter_context(torch.enable_grad())
            if takes_hooks(self._model):
                handle = self._model.register_forward_pre_hook(self._before_model, with_kwargs=True)
                cleanup.enter_context(handle)
            for module in self._model.modules():
                self._stop_syncing(module)
                if isinstance(module, nn.RNNBase) and not module.training:
                    # cuDNN has no backward pass in eval mode. This computes the same.
                    cleanup.enter_context(mock.patch.multiple(module, training=True, dropout=0.0))
            for index, key in enumerate(make_keys(self.tapper, len(parameters))):
                parameter, projector = parameters[index], self.plan.projectors[index]
                source = Parameter(index, projector.shrunk_shape if projector else (), key)
                setattr(parameter, self.tapper.attribute, source)
                cleanup.callback(delattr, parameter, self.tapper.attribute)
                hook = functools.partial(self._take_stray, index)
                cleanup.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            cleanup.callback(self.tapper.start_batch)
            yield

    def forward(self, batch: Any) -> Tensor:
        check_batch_norms(self._batch_norms)
        self.tapper.start_batch()
        with self._capturing():
            return self.plain_forward(batch)

    def plain_forward(self, batch: Any) -> Tensor:
        losses = self._loss(batch)
        if not isinstance(losses, Tensor):
            raise TypeError(f"loss must return a tensor, but returned {type(losses).__name__}")
        if not losses.requires_grad:
            raise RuntimeError("the loss has no gradient: it must depend on a trainable parameter")
        return losses

    def backward(
        self, losses: Tensor, receiver: Receiver | None, strays: StrayReceiver, keep: bool
    ) -> None:
        """Without a `receiver`, the taps report to the one that they have."""
        ones = torch.ones_like(losses)
        self._stray_receiver = strays
        try:
            with self.tapper.reporting_to(receiver or self.tapper.receiver), self._capturing():
                torch.autograd.backward([get_gradient_edge(losses)], [ones], retain_graph=keep)
        finally:
            self._stray_receiver, self.tapper.anchor.grad = None, None

    def sketch_as_one(self, losses: Tensor, is_plain: bool = False) -> Tensor:
        """The sketch of a whole gradient, (1, layers, 1, k). It needs no layouts.

        With an optimizer there are two: first that of the step, and last that of the gradient.
        """
        both = [Sums(self.plan, 1)] if self.plan.adam else []
        both.append(Sums(self.plan, 1, is_linear=True))

        def add(site: Site, delta: Tensor, saved: list[Tensor]) -> None:
            for sums in both:
                site.add_to(sums, self.plan, as_one_sample, delta, saved)

        def add_stray(index: int, gradient: Tensor) -> None:
            for sums in both:
                add_whole(sums, index, gradient)

        uses_taps, self.uses_taps = self.uses_taps, self.uses_taps and not is_plain
        try:
            self.backward(losses, add, add_stray, keep=not is_plain)
        finally:
            self.uses_taps = uses_taps
        return torch.stack([sums.stacked() for sums in both])

    def others(self, leaves: Iterable[Tensor]) -> list[Tensor]:
        """The leaves that are not ours."""
        return [leaf for leaf in leaves if not hasattr(leaf, self.tapper.attribute)]

    def _capturing(self) -> contextlib.AbstractContextManager[Any]:
        return self._capture if self.uses_taps else contextlib.nullcontext()

    def _before_model(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self.tapper.note_inputs(input_shapes(args, kwargs))
        if not torch.compiler.is_compiling():
            self._stop_syncing(running_ddp())

    def _stop_syncing(self, module: nn.Module | None) -> None:
        """DistributedDataParallel would wait for gradients that never come."""
        if isinstance(module, DistributedDataParallel) and module.require_backward_grad_sync:
            self._cleanup.enter_context(module.no_sync())

    def _take_stray(self, index: int, parameter: Tensor) -> None:
        with no_torch_function():
            gradient, parameter.grad = parameter.grad, None
            if self._stray_receiver and gradient is not None:
                self._stray_receiver(index, gradient)


def add_whole(sums: Sums, index: int, gradient: Tensor) -> None:
    sums.add(index, Dense(gradient.to_dense()[None]))
