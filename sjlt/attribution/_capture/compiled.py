"""Taps for compiled code, which reaches Python only through operators."""

from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.rules import rule_from_text
from sjlt.attribution._capture.sites import parameter_site
from sjlt.attribution._capture.tap import running_pass
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._torch_private import no_autocast, no_torch_function

_library = torch.library.Library("sjlt_private", "DEF")
# Replaying a CUDA graph would skip these operators' Python code.
_TAGS = [tag for name, tag in torch.Tag.__members__.items() if name == "cudagraph_unsafe"]


class CompiledTap(torch.autograd.Function):
    """It takes the rule as text, and the weight and the bias as their parameters' keys."""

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
        backward_pass = running_pass.get()
        report = None if backward_pass is None else backward_pass.reports.get(None)
        if report is not None:
            site = parameter_site(rule_from_text(rule), _index(weight), _index(bias), delta.shape)
            report(site, delta, saved)
        return torch.zeros_like(anchor)


def _index(key: Tensor | None) -> int | None:
    return None if key is None else Trainable.from_key(key)[1]


def _shrink(x: Tensor, key: Tensor, dim: int, size: int) -> Tensor:
    with no_torch_function():
        trainable, index = Trainable.from_key(key)
        return trainable.shrinker.shrink(index, x, dim).contiguous()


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
