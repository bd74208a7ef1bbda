"""Groups the rows of a site by the sample that owns them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Turns a (rows..., rest...) tensor into (samples, rows of each, rest...)."""

    samples: int
    layout: int = 1  # flattened, the rows are (layout, samples, others)
    order: Tensor | None = None  # or else these are each sample's rows, padded to one length
    padding: Tensor | None = None  # the places in `order` that only pad

    def of_input(self, tensor: Tensor, row_dims: int) -> Tensor:
        rest = tensor.shape[row_dims:]
        if self.order is not None:
            tensor = tensor.reshape(-1, *rest).index_select(0, self.order)
        if self.layout == 1:
            return tensor.reshape(self.samples, -1, *rest)
        return tensor.reshape(self.layout, self.samples, -1, *rest).transpose(0, 1).flatten(1, 2)

    def of_gradient(self, delta: Tensor, row_dims: int) -> Tensor:
        delta = self.of_input(delta, row_dims)
        if self.padding is not None:
            delta.flatten(0, 1).index_fill_(0, self.padding, 0)
        return delta


def padded_runs(order: Tensor, sizes: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """`order` starts with runs of these sizes. Pads each to its length, and says where it did."""
    runs = torch.repeat_interleave(lengths)
    offsets = torch.arange(len(runs), device=runs.device) - (lengths.cumsum(0) - lengths)[runs]
    places = (sizes.cumsum(0) - sizes)[runs] + offsets
    return order[places.clamp(max=len(order) - 1)], (offsets >= sizes[runs]).nonzero()[:, 0]
