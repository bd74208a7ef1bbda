"""Groups the rows of a site by the sample that owns them."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor


@dataclasses.dataclass(eq=False, slots=True)
class Rows:
    """Turns a (rows..., rest...) tensor into (groups, rows of each, rest...).

    Group i holds the rows of sample i, unless `owners` names a sample for each group.
    """

    groups: int
    layout: int = 1  # flattened, the rows are (layout, groups, others)
    order: Tensor | None = None  # or else these are each group's rows, padded with -1
    is_padded: bool = False
    owners: Tensor | None = None
    # What a rule has worked out from these rows, for the next site that has them.
    memo: Any = None

    def group(self, tensor: Tensor, leading_dims: int) -> Tensor:
        """The first `leading_dims` dimensions count the rows. Padding repeats the last row."""
        shape = tensor.shape
        rest = shape[leading_dims:]
        if self.order is not None:
            tensor = tensor.reshape(-1, *rest)[self.order]
        elif leading_dims == 2 and self.layout == 1 and shape[0] == self.groups:
            return tensor
        elif leading_dims == 1 and self.layout == 1 and shape[0] == self.groups:
            return tensor.unsqueeze(1)  # which is quicker than reshaping
        if self.layout == 1:
            return tensor.reshape(self.groups, -1, *rest)
        interleaved = tensor.reshape(self.layout, self.groups, -1, *rest)
        return interleaved.transpose(0, 1).flatten(1, 2)

    def group_with_zeros(self, tensor: Tensor, leading_dims: int) -> Tensor:
        """The same, padded with zeros."""
        if not self.is_padded:
            return self.group(tensor, leading_dims)
        rows = tensor.reshape(-1, *tensor.shape[leading_dims:])
        return self.group(torch.cat([rows, torch.zeros_like(rows[:1])]), 1)


class Use:
    """What a rule gets of one call. `x` and `delta` are (samples, rows of each, ...)."""

    def __init__(self, rows: Rows, leading_dims: int, delta: Tensor, saved: list[Tensor]) -> None:
        """`saved` holds the operation's input and its buffers, if it has a weight."""
        self.rows = rows
        self.ungrouped_delta = delta
        self.buffers = saved[1:]
        # A rule that finds the bias's gradients in the same pass as the weight's leaves them here.
        self.of_bias: Tensor | None = None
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
    """`order` starts with runs of these sizes. Pads each to its length with -1, to `total` in all.

    It never waits for the GPU.
    """
    run_of_place = torch.repeat_interleave(lengths, output_size=total)
    padded_starts = lengths.cumsum(0) - lengths
    offsets = torch.arange(total, device=lengths.device) - padded_starts[run_of_place]
    starts = sizes.cumsum(0) - sizes
    places = (starts[run_of_place] + offsets).clamp(max=len(order) - 1)
    is_real = offsets < sizes[run_of_place]
    return order[places].where(is_real, -1)


def by_matrix(rows: Rows, matrix_of_row: Tensor, matrices: int) -> tuple[Rows, dict[int, int]]:
    """Sorts the rows into runs, each of one group's rows for one matrix of a stack.

    A matrix's runs are padded to the longest, whose length is given for each matrix that has rows.
    A row may also meet no matrix, which the number `matrices` stands for.
    """
    groups, device = rows.groups, matrix_of_row.device
    numbers = rows.group(torch.arange(len(matrix_of_row), device=device), 1)
    matrix_of_place = matrix_of_row[numbers]
    if rows.order is not None and rows.is_padded:
        matrix_of_place = matrix_of_place.flatten().where(rows.order >= 0, matrices)
    group_of_place = torch.arange(groups, device=device)[:, None]
    run_of_place = matrix_of_place.view(groups, -1) * groups + group_of_place
    sorted_runs, places = run_of_place.flatten().sort(stable=True)
    run_starts = torch.searchsorted(sorted_runs, torch.arange(matrices * groups + 1, device=device))
    sizes = run_starts.diff()
    longest = sizes.view(matrices, groups).amax(1)
    *all_longest, real = torch.cat([longest, run_starts[-1:]]).tolist()  # the only wait for the GPU
    if real == 0:  # a gradient needs a block, if only of zeros
        longest[0] = all_longest[0] = 1
    tokens = {place: length for place, length in enumerate(all_longest) if length}
    lengths = longest[:, None].expand(matrices, groups).flatten()
    total = groups * sum(all_longest)
    order = padded_runs(numbers.flatten()[places], sizes, lengths, total)
    return Rows(1, order=order, is_padded=real < total), tokens
