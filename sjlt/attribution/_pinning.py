"""A GPU reads pinned memory of the host several times as fast as any other."""

import torch
from torch import Tensor

from sjlt.attribution._threads import threads_for_copy

# PyTorch never gives pinned memory back to the system.
MAX_PINNED_BYTES = 2**29


def pinned(tensor: Tensor) -> Tensor:
    """A pinned copy of a tensor on the CPU, unless it is large. Any other stays as it is."""
    if not tensor.is_cpu or tensor.nbytes > MAX_PINNED_BYTES or tensor.is_pinned():
        return tensor
    with torch.inference_mode(False), threads_for_copy(tensor.nbytes):
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
