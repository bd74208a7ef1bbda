"""Taps into the autograd graph, and finds uses of parameters that go around the taps."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


class Tap(torch.autograd.Function):
    """Passes a layer's output through, and reports its gradient beside the layer's input.

    Unlike a tensor hook it survives in-place operations on the output, and the input that it saves
    is dropped and recomputed by gradient checkpointing like any other.
    """

    @staticmethod
    def forward(
        ctx: Any, output: Tensor, layer_input: Tensor, report: Callable[[Tensor, Tensor], None]
    ) -> Tensor:
        ctx.save_for_backward(layer_input)
        ctx.set_materialize_grads(False)
        ctx.report = report
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is not None:
            ctx.report(ctx.saved_tensors[0], gradient.detach())
        return gradient, None, None


def untapped_leaves(tensor: Tensor, visitor: object) -> Iterator[Tensor]:
    """The leaves that `tensor` depends on by a path without a tap, and that is new to `visitor`."""
    if tensor.grad_fn is None:
        yield tensor
    pending: list[Any] = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or getattr(node, "_forward_cls", None) is Tap:
            continue
        if hasattr(node, "variable"):
            yield node.variable
        elif visitor not in node.metadata:
            node.metadata[visitor] = True
            pending += (following for following, _ in node.next_functions)
