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
from sjlt._integers import round_up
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
        in_channels, out_channels = x.shape[2], delta.shape[2]
        if self.groups == in_channels == out_channels > 1:
            sums = depthwise_sums(x, delta, self.kernel, self.stride, self.padding, self.dilation)
            if sums is not None:
                return Dense(sums)
        # These count the numbers that one sample needs.
        width = in_channels * math.prod(self.kernel)
        weights = width * out_channels // self.groups
        if width == in_channels and x.shape[3:] == delta.shape[3:]:
            held = 1  # the patches are a view of the input
        else:
            held = width * delta.shape[1] * math.prod(delta.shape[3:])
        if self.groups > 1 or width % ALIGNMENT:  # then `_product` forms the gradient itself
            held += weights
        room = MAX_BYTES[x.is_cuda] // x.itemsize
        return BySamples(x, delta, self._product, room // held, room // weights)

    def _product(self, x: Tensor, delta: Tensor) -> Dense | Outer:
        """A large image is taken in bands, along its first dimension."""
        patches = self._patches(x, delta.shape[3:])
        is_channels_last = x.stride(2) == 1
        height = delta.shape[3]
        max_bytes = max(MAX_BYTES[x.is_cuda], x.nbytes)
        band = max(1, height * max_bytes // (patches.numel() * x.itemsize))
        width = x.shape[2] // self.groups * math.prod(self.kernel)
        total = None
        bands = zip(split(delta, band, 3), split(patches, band, 3), strict=True)
        for delta_band, patch_band in bands:
            rows = self._matrices(delta_band, is_channels_last)
            columns = self._matrices(patch_band, is_channels_last)
            if x.is_cuda and x.itemsize == 2:
                rows, columns = _aligned(rows, columns)
            if self.groups == 1 and band >= height and columns.shape[2] == width:
                return Outer(rows, columns)
            product = (rows.mT @ columns)[..., :width]
            total = product if total is None else total.to(result_dtype(x, True)) + product
        assert total is not None
        return Dense(total.reshape(len(x), delta.shape[2], -1))

    def _patches(self, x: Tensor, positions: tuple[int, ...]) -> Tensor:
        """A view with the kernel's dimensions added at the end."""
        margins: list[int] = []  # from the last dimension to the first, as `pad` takes them
        for dim, size in enumerate(self.kernel):
            last_start = (positions[dim] - 1) * self.stride[dim] - self.padding[dim]
            end = last_start + (size - 1) * self.dilation[dim] + 1
            margins = [self.padding[dim], max(0, end - x.shape[3 + dim]), *margins]
        if any(margins) and x.stride(2) == 1:  # keeps the channels last
            x = functional.pad(x.movedim(2, -1), [0, 0, *margins]).movedim(-1, 2)
        elif any(margins):
            x = functional.pad(x, margins)
        pixel_strides = x.stride()[3:]
        between_patches = map(operator.mul, self.stride, pixel_strides)
        within_patch = map(operator.mul, self.dilation, pixel_strides)
        shape = (*x.shape[:3], *positions, *self.kernel)
        return x.as_strided(shape, (*x.stride()[:3], *between_patches, *within_patch))

    def _matrices(self, tensor: Tensor, is_channels_last: bool) -> Tensor:
        """(samples × groups, positions, features), copied in the order that reads best."""
        tensor = tensor.unflatten(2, (self.groups, -1))
        end_of_positions = 4 + len(self.kernel)
        position_dims = [1, *range(4, end_of_positions)]
        feature_dims = [3, *range(end_of_positions, tensor.dim())]
        count = len(tensor) * self.groups
        width = math.prod(tensor.shape[dim] for dim in feature_dims)
        if is_channels_last:
            return tensor.permute(0, 2, *position_dims, *feature_dims).reshape(count, -1, width)
        return tensor.permute(0, 2, *feature_dims, *position_dims).reshape(count, width, -1).mT


def _aligned(rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Pads the matrices with zeros."""
    _, positions, features = columns.shape
    more_positions = round_up(positions, ALIGNMENT) - positions
    more_features = round_up(features, ALIGNMENT) - features
    if columns.stride(2) == 1:  # then the positions need no alignment
        if more_features:
            columns = functional.pad(columns, (0, more_features))
        return rows, columns
    if more_positions or more_features:
        columns = functional.pad(columns.mT, (0, more_positions, 0, more_features)).mT
    if more_positions:
        rows = functional.pad(rows.mT, (0, more_positions)).mT
    return rows, columns
