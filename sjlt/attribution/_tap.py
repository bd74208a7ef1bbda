"""The tap: a node in the autograd graph that sees a layer's input and its output's gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sjlt.attribution._plan import ADVICE, Layer

Report = Callable[[Tensor, Tensor], None]


class Tap(torch.autograd.Function):
    """Passes the output through, and reports its gradient beside the input.

    Unlike a tensor hook it survives in-place operations on the output, and the input that it saves
    is dropped and recomputed by gradient checkpointing like any other.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, report: Report, repeats: str | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.set_materialize_grads(False)
        ctx.report, ctx.repeats = report, repeats
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if gradient is not None:
            ctx.report(ctx.saved_tensors[0], gradient)
        return gradient, None, None, None


def tapped(layer: Layer, x: Tensor, output: Tensor, input_shape: torch.Size, report: Report) -> Any:
    """A call that all samples share, such as that of a position embedding, is repeated for each."""
    batch = input_shape[0]
    if isinstance(layer.module, nn.Embedding) and x.dim() == 1:
        # One id for each sample, or the positions of all. With as many tokens as samples, the ids
        # themselves have to tell.
        is_square = 1 < len(x) == batch and input_shape[1:2] == (batch,)
        if is_square and x.equal(torch.arange(batch, device=x.device)):
            raise RuntimeError(
                f"cannot tell whether the ids of {layer.name} are positions or one for each "
                "sample: give them the shape (1, tokens) or (batch, 1), or change the batch size"
            )
        if len(x) != batch:
            x, output = x[None], output[None]
    if not (x.dim() and output.dim() > 1 and len(x) == len(output) and len(x) in (1, batch)):
        raise RuntimeError(
            f"cannot sketch {layer.name}: its input must have the batch size, {batch}, or 1 as its "
            f"first dimension, but has shape {list(x.shape)}. {ADVICE}"
        )
    if len(x) == batch:
        return Tap.apply(output, x.detach(), report, None)
    x, output = (each.expand(batch, *each.shape[1:]) for each in (x.detach(), output))
    return Tap.apply(output.contiguous(), x, report, layer.name)
