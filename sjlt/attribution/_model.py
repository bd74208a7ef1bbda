"""Small helpers for a model and its tensors."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts the copy. The function waits for it, and not for the GPU's later work."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
    done = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait() -> Tensor:
        if done:
            done.synchronize()
        return copy

    return wait


@contextlib.contextmanager
def preserved_gradients(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Sets each `.grad` aside, and puts it back."""
    saved = {leaf: leaf.grad for leaf in leaves}
    for leaf in saved:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in saved.items():
            leaf.grad = gradient


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an attribute another value for the time being."""
    existed = name in vars(owner)
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if existed:
            setattr(owner, name, original)
        else:
            delattr(owner, name)
