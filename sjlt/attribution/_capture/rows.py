"""Groups the rows of a site by the sample that owns them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """Turns a (rows..., rest...) tensor into (groups, rows of each, rest...).

    Group i holds the rows of sample i, unless `owners` names a sample for each group.
    """

    groups: int
    layout: int = 1  # flattened, the rows are (layout, groups, others)
    order: Tensor | None = None  # or else these are each group's rows, padded with -1
    owners: Tensor | None = None

    def group(self, tensor: Tensor, leading_dims: int) -> Tensor:
        """The first `leading_dims` dimensions count the rows. Padding repeats the last row."""
        rest = tensor.shape[leading_dims:]
        if self.order is not None:
            tensor = tensor.reshape(-1, *rest)[self.order]
        if self.layout == 1:
            return tensor.reshape(self.groups, -1, *rest)
        interleaved = tensor.reshape(self.layout, self.groups, -1, *rest)
        return interleaved.transpose(0, 1).flatten(1, 2)

    def group_with_zeros(self, tensor: Tensor, leading_dims: int) -> Tensor:
        """The same, padded with zeros."""
        if self.order is None:
            return self.group(tensor, leading_dims)
        rows = tensor.reshape(-1, *tensor.shape[leading_dims:])
        zeros = rows.new_zeros(1, *rows.shape[1:])
        return self.group(torch.cat([rows, zeros]), 1)


class Use:
    """What a rule gets of one call. `x` and `delta` are (samples, rows of each, ...)."""

    def __init__(self, rows: Rows, leading_dims: int, delta: Tensor, saved: list[Tensor]) -> None:
        """`saved` holds the operation's input and its buffers, if it has a weight."""
        self.rows = rows
        self.ungrouped_delta = delta
        self.buffers = saved[1:]
        self._leading_dims = leading_dims
        self._saved = saved

    @property
    def ungrouped_x(self) -> Tensor:
        x, dtype = self._saved[0], self.ungrouped_delta.dtype
        if x.dtype != dtype and x.is_floating_point():
            return x.to(dtype)
        return x

    @functools.cached_property
    def x(self) -> Tensor:
        """The operation's input. Unless it holds ids, it has the dtype of `delta`."""
        return self.rows.group(self.ungrouped_x, self._leading_dims)

    @functools.cached_property
    def delta(self) -> Tensor:
        """The gradient of the operation's output. It is zero in the rows that only pad."""
        return self.rows.group_with_zeros(self.ungrouped_delta, self._leading_dims)


def padded_runs(order: Tensor, sizes: Tensor, lengths: Tensor, total: int) -> Tensor:
    """`order` starts with runs of these sizes. Pads each to its length with -1, `total` in all."""
    run_of_place = torch.repeat_interleave(lengths, output_size=total)
    padded_starts = lengths.cumsum(0) - lengths
    offsets = torch.arange(total, device=lengths.device) - padded_starts[run_of_place]
    starts = sizes.cumsum(0) - sizes
    places = (starts[run_of_place] + offsets).clamp(max=len(order) - 1)
    return order[places].where(offsets < sizes[run_of_place], -1)
