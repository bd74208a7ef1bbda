"""The cross-entropy of each token, with kernels that read the logits once in each pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn import functional

from sjlt._backend.extension import native
from sjlt._backend.operators import cross_entropy_gradients, losses_and_normalisers, result_dtype
from sjlt._backend.torch_private import is_tracing, is_transforming

IGNORED = -100


def cross_entropies(logits: Tensor, labels: Tensor) -> Tensor:
    """For (texts, tokens, classes) logits and int64 labels, (texts, tokens) unrounded losses.

    Where the label is ignored, the loss and its gradient are zero whatever the logits hold.
    """
    if _suits_kernels(logits):
        losses: Tensor = SjltCrossEntropy.apply(logits, labels)
        return losses
    rows = _counted(logits, labels).flatten(0, 1)
    losses = functional.cross_entropy(
        rows, labels.flatten(), ignore_index=IGNORED, reduction="none"
    )
    return losses.view(labels.shape)


class SjltCrossEntropy(torch.autograd.Function):
    """The sketcher knows its node by name, and counts on it to change nothing in place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        losses, normalisers = losses_and_normalisers(logits, labels)
        ctx.save_for_backward(logits, labels, normalisers)
        return losses

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        logits, labels, normalisers = ctx.saved_tensors
        if torch.is_grad_enabled() or not _suits_kernels(weights):
            return _differentiable_gradients(logits, labels, weights), None
        return cross_entropy_gradients(logits, labels, normalisers, weights), None


def _suits_kernels(tensor: Tensor) -> bool:
    """PyTorch's own operations serve the compiler, which fuses them, and all transforms."""
    if is_compiling() or is_tracing() or is_transforming():
        return False
    has_kernels = tensor.is_cpu or (tensor.is_cuda and native._with_cuda)
    return has_kernels and type(tensor) in (Tensor, nn.Parameter) and tensor.numel() > 0


def _counted(logits: Tensor, labels: Tensor) -> Tensor:
    """In at least float32, with zeros where the label is ignored."""
    is_ignored = labels[..., None] == IGNORED
    return logits.masked_fill(is_ignored, 0).to(result_dtype(logits, True))


def _differentiable_gradients(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    probabilities = _counted(logits, labels).softmax(2)
    is_label = labels[..., None] == torch.arange(logits.shape[2], device=logits.device)
    slopes = torch.where(is_label, probabilities - 1, probabilities)
    counted_weights = weights.masked_fill(labels == IGNORED, 0)
    return (slopes * counted_weights[..., None]).to(logits.dtype)
