"""Taps: nodes in the autograd graph that report the gradient of an operation's output.

Unlike a tensor hook, a tap survives changes in place, and gradient checkpointing drops and
recomputes what it saves. Its input `anchor` makes the output need a gradient without the weights.
"""

import ast
import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from sjlt.attribution._capture.sites import Site
from sjlt.attribution._torch_private import no_autocast, no_torch_function, unwrapped_apply

Report = Callable[[Site, Tensor, list[Tensor]], None]


class NeedsSlowPath(Exception):
    """Says why taps cannot serve a loss."""


class Listener(Protocol):
    keeps_gradients: bool
    is_own_pass: bool
    # By tap, or under None for compiled code. The other taps stay silent.
    reports: dict[Any, Report]

    def shrink(self, index: int, x: Tensor, dim: int) -> Tensor: ...


def outside_checkpoints() -> torch.autograd.graph.saved_tensors_hooks:
    """For work that a checkpoint will not repeat, and whose saved tensors it must not count."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


class Tap(torch.autograd.Function):
    """`inputs` are the operation's own, less those that the site reports on, with `x` first.

    They get no gradient from here. They let a walk of the graph step over the operation.
    """

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        anchor: Tensor,
        listener: Listener,
        site: Site,
        saved: list[Tensor],
        *inputs: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.listener, ctx.site, ctx.dtype = listener, site, output.dtype
        is_image = site.description[0] == "Convolution" and output.dim() == 4
        ctx.is_channels_last = is_image and output.stride(1) == 1 and not listener.keeps_gradients
        ctx.no_gradients, ctx.is_inner = (None,) * (4 + len(inputs)), listener.is_own_pass
        return output.detach()

    @staticmethod
    def backward(ctx: Any, delta: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not ctx.listener.keeps_gradients:
            raise NeedsSlowPath("the loss holds a gradient")
        if delta is not None and (report := ctx.listener.reports.get(ctx)):
            saved = list(ctx.saved_tensors)  # a checkpoint may compute these, under the capture
            with no_torch_function(), no_autocast():
                if ctx.is_channels_last:  # the convolution would make this copy anyway
                    delta = delta.contiguous(memory_format=torch.channels_last)
                report(ctx.site, delta, saved)
        elif delta is not None and ctx.is_inner:  # PyTorch 2.6 shows a mode no inner pass
            raise NeedsSlowPath("a reentrant checkpoint or other Function hides its backward pass")
        return delta, *ctx.no_gradients


apply_tap: Callable[..., Tensor] = unwrapped_apply(Tap)


class Fork(torch.autograd.Function):
    """Has the value of `usual`. Both tensors get its gradient, or in our own passes the copy."""

    @staticmethod
    def forward(ctx: Any, usual: Tensor, copy: Tensor, listener: Listener) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.listener = listener
        return usual.detach()

    @staticmethod
    def backward(ctx: Any, delta: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if ctx.listener.is_own_pass else delta, delta, None


# Compiled code can pass only tensors and constants to an operator. So it names a rule by a string,
# and a parameter by a key, which is a CPU tensor of the listener's id and the parameter's index.
_listeners: "weakref.WeakValueDictionary[int, Listener]" = weakref.WeakValueDictionary()
_parse = functools.cache(ast.literal_eval)
_library = torch.library.Library("sjlt_private", "DEF")
# Replaying a CUDA graph would skip these operators' Python code.
_TAGS = [tag for name, tag in torch.Tag.__members__.items() if name == "cudagraph_unsafe"]


def make_keys(listener: Listener, count: int) -> tuple[Tensor, ...]:
    _listeners[id(listener)] = listener
    return tuple(torch.tensor([id(listener), index], device="cpu") for index in range(count))


class CompiledTap(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        anchor: Tensor,
        rule: str,
        weight: Tensor | None,
        bias: Tensor | None,
        *saved: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(anchor, weight, bias, *saved)
        ctx.rule = rule
        return output.clone()  # the compiler removes the copy

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        anchor, weight, bias, *saved = ctx.saved_tensors
        # As the anchor's gradient, the report is not dead code.
        zero = torch.ops.sjlt_private.report(delta, anchor, ctx.rule, weight, bias, saved)
        return delta, zero, None, None, None, *[None for _ in saved]


def _report(
    delta: Tensor,
    anchor: Tensor,
    rule: str,
    weight: Tensor | None,
    bias: Tensor | None,
    saved: list[Tensor],
) -> Tensor:
    with no_torch_function(), no_autocast():
        if delta.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("cannot sketch inside a CUDA graph: compile with the default mode")
        keys = [[] if key is None else key.tolist() for key in (weight, bias)]
        indices = [key[1] if key else None for key in keys]
        site = Site(_parse(rule), indices[0], indices[1], delta.shape)
        if report := _listeners[(keys[0] or keys[1])[0]].reports.get(None):
            report(site, delta, saved)
        return torch.zeros_like(anchor)


def _shrink(x: Tensor, key: Tensor, dim: int, size: int) -> Tensor:
    with no_torch_function():
        listener, index = key.tolist()
        return _listeners[listener].shrink(index, x, dim).contiguous()


def _register(schema: str, kernel: Any, fake: Any) -> None:
    name = _library.define(schema, tags=_TAGS)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sjlt_private::{name}", fake, lib=_library)


_register(
    "report(Tensor delta, Tensor anchor, str rule, Tensor? weight, Tensor? bias, Tensor[] saved) "
    "-> Tensor",
    _report,
    lambda delta, anchor, *rest: torch.empty_like(anchor),
)
_register(
    "shrink(Tensor x, Tensor key, int dim, SymInt size) -> Tensor",
    _shrink,
    lambda x, key, dim, size: x.new_empty(*x.shape[:-1], size),
)
