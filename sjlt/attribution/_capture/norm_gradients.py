"""Keeps a fault of PyTorch's out of the backward passes of batch and instance normalisation.

On a CPU, they read the output's gradient as if it were laid out like the input, wherever both seem
to have one memory format. With a dimension of size 1, they can seem so although they differ.
"""

import torch
from torch import Tensor
from torch.nn import functional

from sjlt.attribution._capture.checks import BATCH_NORMS

INSTANCE_NORMS = {functional.instance_norm, torch.instance_norm}
NORMS = BATCH_NORMS | INSTANCE_NORMS
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def lay_out_like_input(func: object, x: Tensor, output: Tensor) -> None:
    """Gives the output's gradient the layout in which the operation read `x`."""
    if not (output.is_cpu and output.requires_grad and 1 in output.shape):
        return
    memory_format = torch.contiguous_format
    if func in BATCH_NORMS and not x.is_contiguous():  # instance normalisation makes it so
        memory_format = CHANNELS_LAST.get(x.dim(), memory_format)

    def laid_out(gradient: Tensor | None) -> Tensor | None:
        return None if gradient is None else gradient.contiguous(memory_format=memory_format)

    output.register_hook(laid_out)
