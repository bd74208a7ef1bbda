"""The private names of PyTorch that this layer needs, apart from the hooks that it overrides."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Tensors made inside a torch.func transform die with it, and nothing public steps outside one.
outside_transforms = torch._C._DisableFuncTorch


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Reading a buffer as an attribute would add about a tenth to the time of a small call."""
    return module._buffers


def convert(module: torch.nn.Module, fn: Callable[[Tensor], Tensor]) -> None:
    """Passes `to()` and the like on to a child, which `_apply` can only do along with buffers."""
    module._apply(fn)
