"""`next_token_losses`, forward and backward, beside PyTorch's cross-entropy in float32."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.workloads.comparisons import Comparison, check, compare
from sjlt.attribution import next_token_losses

# Texts, tokens, the vocabulary, the dtype and the target.
ON_GPU = [
    (32, 512, 50_304, torch.bfloat16, "2.2 ms"),
    (32, 512, 50_257, torch.bfloat16, ""),
    (32, 512, 50_257, torch.float32, ""),
    (4, 1024, 262_144, torch.bfloat16, ""),
    (1024, 1024, 259, torch.bfloat16, ""),
]
ON_CPU = [(4, 256, 50_257, torch.bfloat16, ""), (4, 256, 50_257, torch.float32, "")]


def unfused(logits: Tensor, labels: Tensor) -> Tensor:
    targets = functional.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
    return losses.view(labels.shape).sum(1)


def gradient(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, labels: Tensor) -> Tensor:
    return torch.autograd.grad(loss(logits, labels).sum(), logits)[0]


def losses(device: str) -> Iterator[Comparison]:
    """The floor reads the logits twice, and writes their gradient."""
    for texts, tokens, words, dtype, target in ON_GPU if device == "cuda" else ON_CPU:
        logits = torch.randn(texts, tokens, words, dtype=dtype, device=device, requires_grad=True)
        labels = torch.randint(words, (texts, tokens), device=device)
        name = f"{texts * tokens} × {words}, {str(dtype).removeprefix('torch.')}"
        calls: dict[str, Callable[[], object]] = {
            "sjlt": functools.partial(gradient, next_token_losses, logits, labels),
            "PyTorch": functools.partial(gradient, unfused, logits, labels),
        }
        expected = gradient(unfused, logits, labels)[-1].clone()
        check(name, gradient(next_token_losses, logits, labels)[-1], expected, 1e-3)
        yield compare(name, target, device, calls, 3 * logits.nbytes)
