"""Groups the rows of a site by the sample that owns them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Turns a (rows..., rest...) tensor into (samples, rows of each, rest...)."""

    samples: int
    layout: int = 1  # flattened, the rows are (layout, samples, others)
    order: Tensor | None = None  # or else these are each sample's rows, padded with -1

    def of_input(self, tensor: Tensor, row_dims: int) -> Tensor:
        rest = tensor.shape[row_dims:]
        if self.order is not None:
            tensor = tensor.reshape(-1, *rest)[self.order]
        if self.layout == 1:
            return tensor.reshape(self.samples, -1, *rest)
        return tensor.reshape(self.layout, self.samples, -1, *rest).transpose(0, 1).flatten(1, 2)

    def of_gradient(self, delta: Tensor, row_dims: int) -> Tensor:
        if self.order is None:
            return self.of_input(delta, row_dims)
        rows = delta.reshape(-1, *delta.shape[row_dims:])
        return self.of_input(torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])]), 1)


def padded_runs(order: Tensor, sizes: Tensor, lengths: Tensor, total: int) -> Tensor:
    """`order` starts with runs of these sizes. Pads each to its length with -1, `total` in all."""
    runs = torch.repeat_interleave(lengths, output_size=total)
    offsets = torch.arange(len(runs), device=runs.device) - (lengths.cumsum(0) - lengths)[runs]
    places = (sizes.cumsum(0) - sizes)[runs] + offsets
    return order[places.clamp(max=len(order) - 1)].where(offsets < sizes[runs], -1)
