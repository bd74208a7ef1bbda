"""Small helpers for a model and its tensors."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

# A copy of this size takes long enough for the GPU's later work to gain by running beside it.
MIN_OVERLAPPED_BYTES = 2**22


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts the copy. The function waits for it, and not for the GPU's later work.

    Nothing may write to the tensor until then.
    """
    if not tensor.is_cuda:
        copy = tensor.cpu()
        return lambda: copy
    stream = torch.cuda.current_stream(tensor.device)
    if tensor.nbytes >= MIN_OVERLAPPED_BYTES:
        own_stream = _copy_stream(tensor.device)
        own_stream.wait_stream(stream)
        tensor.record_stream(own_stream)
        stream = own_stream
    with torch.cuda.stream(stream):
        copy = tensor.to("cpu", non_blocking=True)
    done = stream.record_event()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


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
