"""Taps: nodes in the autograd graph that report the gradient of an operation's output.

Unlike a tensor hook, a tap survives changes in place, and gradient checkpointing drops and
recomputes what it saves.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._capture.purpose import Purpose
from sjlt.attribution._capture.sites import Site
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._torch_private import no_autocast, no_torch_function, unwrapped_apply

# Takes a site, the gradient of its output, and its input and buffers.
Report = Callable[[Site, Tensor, list[Tensor]], None]


class NeedsSlowPath(Exception):
    """Says why taps cannot serve a loss."""


class BackwardPass(NamedTuple):
    """What the taps and forks of a graph do in one backward pass."""

    # By tap, or under None for all of compiled code. The other taps stay silent.
    reports: dict[Any, Report]
    gives_ordinary_gradients: bool
    gives_sample_gradients: bool
    # In a pass of our own, it runs those that a custom Function starts, from roots and gradients.
    run_inner: Callable[[Any, Any], None] | None = None


running_pass = contextvars.ContextVar[BackwardPass | None]("running_pass", default=None)


@contextlib.contextmanager
def running(backward_pass: BackwardPass) -> Iterator[None]:
    """Autograd would give each device a thread. Reports must come one at a time, and in order."""
    token = running_pass.set(backward_pass)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        running_pass.reset(token)


class Tap(torch.autograd.Function):
    """`inputs` are the operation's own, less those that the site reports on, with `x` first.

    They get no gradient from here. They let a walk of the graph step over the operation.
    """

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        anchor: Tensor,
        trainable: Trainable,
        purpose: Purpose,
        site: Site,
        saved: list[Tensor],
        *inputs: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.trainable = trainable
        ctx.in_training = purpose.in_training
        ctx.site = site
        ctx.dtype = output.dtype
        ctx.is_channels_last = (
            site.rule.wants_output_strides and output.dim() == 4 and output.stride(1) == 1
        )
        ctx.made_in = running_pass.get()  # as a checkpoint recomputes
        ctx.no_gradients = (None,) * (5 + len(inputs))
        return output.detach()

    @staticmethod
    def backward(ctx: Any, delta: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not ctx.in_training:
            raise NeedsSlowPath("the loss holds a gradient")
        backward_pass = running_pass.get()
        if delta is None or backward_pass is None:
            return delta, *ctx.no_gradients
        report = backward_pass.reports.get(ctx)
        if report is not None:
            saved = list(ctx.saved_tensors)  # a checkpoint may compute these, under the capture
            with no_torch_function(), no_autocast():
                if ctx.is_channels_last and not ctx.in_training:
                    # The convolution would make this copy anyway.
                    delta = delta.contiguous(memory_format=torch.channels_last)
                report(ctx.site, delta, saved)
        elif ctx.made_in is backward_pass and not backward_pass.gives_ordinary_gradients:
            # PyTorch 2.6 shows the capture no inner pass.
            raise NeedsSlowPath("a reentrant checkpoint or other Function hides its backward pass")
        return delta, *ctx.no_gradients


apply_tap: Callable[..., Tensor] = unwrapped_apply(Tap)


class Fork(torch.autograd.Function):
    """Joins a tensor that all samples share with its copies for each. It has the first's value."""

    @staticmethod
    def forward(ctx: Any, shared: Tensor, copies: Tensor, trainable: Trainable) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.trainable = trainable
        return shared.detach()

    @staticmethod
    def backward(ctx: Any, delta: Tensor | None) -> tuple[Tensor | None, ...]:
        backward_pass = running_pass.get()
        if backward_pass is None:
            return delta, delta, None
        of_shared = delta if backward_pass.gives_ordinary_gradients else None
        of_copies = delta if backward_pass.gives_sample_gradients else None
        return of_shared, of_copies, None


apply_fork: Callable[..., Tensor] = unwrapped_apply(Fork)
