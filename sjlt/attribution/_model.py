"""Small questions about a model and its batches."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sjlt.attribution._torch_private import pytree


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def tensors_of(batch: Any) -> list[Tensor]:
    """Also those in a mapping that pytree does not know, such as a tokenizer's result."""
    found = []
    for leaf in pytree.tree_leaves(batch):
        if isinstance(leaf, Mapping):
            found += tensors_of(dict(leaf))
        elif isinstance(leaf, Tensor) and leaf.dim() and not leaf.is_nested:
            found.append(leaf)
    return found


def random_rewinder(devices: Iterable[torch.device]) -> Callable[[], None]:
    """The function puts PyTorch's generators back to where they are now."""
    cuda = [torch.cuda.default_generators[each.index] for each in devices if each.type == "cuda"]
    states = [(each, each.get_state()) for each in (torch.default_generator, *cuda)]

    def rewind() -> None:
        for generator, state in states:
            generator.set_state(state)

    return rewind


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
