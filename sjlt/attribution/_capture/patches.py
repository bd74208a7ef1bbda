"""The per-sample gradients of a convolution's weight, as products with the input's patches.

Tensors here are (samples, images of each, channels, positions...).
"""

import math
import operator
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from sjlt._backend.operators import result_dtype
from sjlt._core.tokens import depthwise_sums
from sjlt.attribution._methods.gradients import BySamples, Dense, Gradient, Outer, split

# Of patches and gradients at once. A GPU wants few launches, and a CPU wants its cache.
MAX_BYTES = {True: 2**27, False: 2**24}
ALIGNMENT = 8  # of the sides of a 16-bit product that the tensor cores take at full speed


class Patches(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # at the start
    dilation: tuple[int, ...]
    groups: int

    def gradient(self, x: Tensor, delta: Tensor) -> Gradient:
        if self.groups == x.shape[2] == delta.shape[2] > 1:
            sums = depthwise_sums(x, delta, *self[:4])
            if sums is not None:
                return Dense(sums)
        width = x.shape[2] * math.prod(self.kernel)
        is_view = width == x.shape[2] and x.shape[3:] == delta.shape[3:]
        patches = 1 if is_view else width * delta.shape[1] * math.prod(delta.shape[3:])
        weights, room = width * delta.shape[2] // self.groups, MAX_BYTES[x.is_cuda] // x.itemsize
        held = patches + weights * (self.groups > 1 or width % ALIGNMENT > 0)
        return BySamples(x, delta, self._product, room // held, room // weights)

    def _product(self, x: Tensor, delta: Tensor) -> Dense | Outer:
        patches, is_channels_last = self._patches(x, delta.shape[3:]), x.stride(2) == 1
        max_bytes = max(MAX_BYTES[x.is_cuda], x.nbytes)
        step = max(1, delta.shape[3] * max_bytes // (patches.numel() * x.itemsize))
        width, total = x.shape[2] // self.groups * math.prod(self.kernel), None
        for both in zip(split(delta, step, 3), split(patches, step, 3), strict=True):
            rows, columns = (self._matrices(each, is_channels_last) for each in both)
            if x.is_cuda and x.itemsize == 2:
                rows, columns = _aligned(rows, columns)
            if self.groups == 1 and step >= delta.shape[3] and columns.shape[2] == width:
                return Outer(rows, columns)
            product = (rows.mT @ columns)[..., :width]
            total = product if total is None else total.to(result_dtype(x, True)) + product
        assert total is not None
        return Dense(total.reshape(len(x), delta.shape[2], -1))

    def _patches(self, x: Tensor, positions: tuple[int, ...]) -> Tensor:
        """A view with the kernel's dimensions added at the end."""
        margins: list[int] = []
        for dim, (size, stride, padding, dilation) in enumerate(zip(*self[:4], strict=True)):
            needed = (positions[dim] - 1) * stride + (size - 1) * dilation + 1 - padding
            margins = [padding, max(0, needed - x.shape[3 + dim]), *margins]
        if any(margins) and x.stride(2) == 1:  # keeps the channels last
            x = functional.pad(x.movedim(2, -1), [0, 0, *margins]).movedim(-1, 2)
        elif any(margins):
            x = functional.pad(x, margins)
        steps = map(operator.mul, self.stride + self.dilation, 2 * x.stride()[3:])
        return x.as_strided((*x.shape[:3], *positions, *self.kernel), (*x.stride()[:3], *steps))

    def _matrices(self, tensor: Tensor, is_channels_last: bool) -> Tensor:
        """(samples × groups, positions, features), copied in the order that reads best."""
        tensor, end = tensor.unflatten(2, (self.groups, -1)), 4 + len(self.kernel)
        positions, features = [1, *range(4, end)], [3, *range(end, tensor.dim())]
        count, width = len(tensor) * self.groups, math.prod(tensor.shape[dim] for dim in features)
        if is_channels_last:
            return tensor.permute(0, 2, *positions, *features).reshape(count, -1, width)
        return tensor.permute(0, 2, *features, *positions).reshape(count, width, -1).mT


def _aligned(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    positions, features = (-size % ALIGNMENT for size in columns.shape[1:])
    if columns.stride(2) == 1:
        return rows, functional.pad(columns, (0, features)) if features else columns
    if positions or features:
        columns = functional.pad(columns.mT, (0, positions, 0, features)).mT
    return functional.pad(rows.mT, (0, positions)).mT if positions else rows, columns
