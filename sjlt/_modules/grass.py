"""GraSS and FactGraSS as modules."""

from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._core import masks
from sjlt._core.grass import as_tokens, factgrass, grass
from sjlt._core.masks import Mask
from sjlt._inputs.columns import gather
from sjlt._inputs.lists import Pieces, TensorList, is_list
from sjlt._modules.guarded import unguarded
from sjlt._modules.masked import MaskedProjection
from sjlt._modules.projection import Device


def _scaled(sums: Tensor, gain: float) -> Tensor:
    return sums if gain == 1 else sums * gain


class GraSSProjection(MaskedProjection):
    """Computes S x[mask], in time and memory that follow the mask and not `original_dim`.

    Args:
        original_dim: d, the size of the input.
        proj_dim: k, the size of the output.
        c: entries per column of S.
        mask: indices in any order, d booleans, or the size of a seeded uniform subset. By default
            that size is 4k, or d if that is less.
        rescale: multiply by √(d / mask size), which makes inner products unbiased.
        device, seed: as for `SJLTProjection`.
    """

    __module__ = "sjlt"

    mask: Tensor

    def __init__(
        self,
        original_dim: SupportsIndex,
        proj_dim: SupportsIndex,
        c: SupportsIndex = 1,
        *,
        mask: Mask = None,
        rescale: bool = False,
        device: Device | None = None,
        seed: SupportsIndex | None = None,
    ) -> None:
        d, k, c = _checks.matrix_sizes(original_dim, proj_dim, c)
        seed = _checks.given_or_drawn_seed(seed)
        mask_seed = masks.derived_seed(seed, masks.GRASS_STREAM)
        indices = masks.make("mask", mask, 4 * k, d, mask_seed)
        super().__init__({"mask": (indices, d)}, k, c, rescale, device, seed)
        self.original_dim = d
        self.proj_dim = k

    def forward(self, x: Tensor | TensorList, dim: SupportsIndex = -1) -> Tensor:
        """Takes a dense tensor, or a list or dict of (batch, ...) tensors."""
        buffers: dict[str, Any] = self._buffers  # quicker than the attribute
        mask = unguarded(buffers["mask"])
        gain = self._gain()
        if is_list(x):
            pieces = Pieces(x, dim)
            self._check_input(pieces.width, pieces.is_distributed)
            sums = self._matrix().project(gather(pieces, mask), 1, unrounded=gain != 1)
            return _scaled(sums, gain).to(pieces.dtype)
        axis = _checks.dense_input("x", x, dim)
        assert isinstance(x, Tensor)
        self._check_input(x.shape[axis], _checks.is_distributed(x))
        if gain == 1:
            return grass(self._matrix(), x, mask, axis, unrounded=False)
        sums = grass(self._matrix(), x, mask, axis, unrounded=True)
        return (sums * gain).to(x.dtype)

    def extra_repr(self) -> str:
        return f"original_dim={self.original_dim}, rescale={self._rescale}"

    def _check_input(self, width: int, is_distributed: bool) -> None:
        if is_distributed:
            raise TypeError("GraSSProjection takes no DTensor: call full_tensor() on it first")
        _checks.input_width(width, "original_dim", self.original_dim)


class FactGraSSProjection(MaskedProjection):
    """Sketches a linear layer's per-sample weight gradients without forming them.

    For inputs a and output gradients δ, y = S vec(Σ_t δ[t, output_mask] ⊗ a[t, input_mask]).

    Args:
        in_features, out_features: those of the layer.
        proj_dim: k, the size of the output.
        c: entries per column of S.
        bias: append a 1 to a, as feature number `in_features`.
        input_mask, output_mask: as the mask of `GraSSProjection`, by default of size ⌈√(4k)⌉.
        rescale: multiply by the root of the gradient's size over the kept size.
        device, seed: as for `SJLTProjection`.
    """

    __module__ = "sjlt"

    input_mask: Tensor
    output_mask: Tensor

    def __init__(
        self,
        in_features: SupportsIndex,
        out_features: SupportsIndex,
        proj_dim: SupportsIndex,
        c: SupportsIndex = 1,
        *,
        bias: bool = False,
        input_mask: Mask = None,
        output_mask: Mask = None,
        rescale: bool = False,
        device: Device | None = None,
        seed: SupportsIndex | None = None,
    ) -> None:
        in_features = _checks.in_range("in_features", in_features, 1)
        out_features = _checks.in_range("out_features", out_features, 1)
        _, k, c = _checks.matrix_sizes(1, proj_dim, c)
        seed = _checks.given_or_drawn_seed(seed)
        side = masks.side_of(4 * k)
        input_width = in_features + 1 if bias else in_features
        output_seed = masks.derived_seed(seed, masks.OUTPUT_STREAM)
        input_seed = masks.derived_seed(seed, masks.INPUT_STREAM)
        output_indices = masks.make("output_mask", output_mask, side, out_features, output_seed)
        input_indices = masks.make("input_mask", input_mask, side, input_width, input_seed)
        named_masks = {
            "output_mask": (output_indices, out_features),
            "input_mask": (input_indices, input_width),
        }
        super().__init__(named_masks, k, c, rescale, device, seed, bool(bias))
        self.in_features = in_features
        self.out_features = out_features
        self.proj_dim = k

    def forward(
        self, inputs: Tensor, output_grads: Tensor, token_mask: Tensor | None = None
    ) -> Tensor:
        """Takes (batch, ..., features) tensors, and gives (batch, proj_dim) in at least float32.

        Tokens where `token_mask`, (batch, ...), is zero are left out, whatever they hold.
        """
        if not (_checks.is_plain_dense(inputs) and _checks.is_plain_dense(output_grads)):
            _checks.dense_input("inputs", inputs, -1)
            _checks.dense_input("output_grads", output_grads, -1)
        input_shape = inputs.shape
        grad_shape = output_grads.shape
        # Test for the usual shapes inline, since the host's overhead is most of a call's time.
        has_usual_shapes = (
            len(input_shape) == len(grad_shape) == 3
            and grad_shape == (input_shape[0], input_shape[1], self.out_features)
            and input_shape[2] == self.in_features
        )
        if not has_usual_shapes:
            self._check_shapes(input_shape, grad_shape)
            inputs = as_tokens(inputs)
            output_grads = as_tokens(output_grads)
        if token_mask is not None:
            token_mask = torch.as_tensor(token_mask, device=inputs.device).bool()
            if token_mask.shape != input_shape[:-1]:
                raise ValueError(
                    f"token_mask must have shape {list(input_shape[:-1])}, "
                    f"but has {list(token_mask.shape)}"
                )
            token_mask = as_tokens(token_mask[..., None])[..., 0]
        buffers: dict[str, Any] = self._buffers
        rows = unguarded(buffers["output_mask"])
        columns = unguarded(buffers["input_mask"])
        sums = factgrass(self._matrix(), output_grads, rows, inputs, columns, 1.0, token_mask)
        return _scaled(sums, self._gain())

    def _check_shapes(self, inputs: torch.Size, output_grads: torch.Size) -> None:
        wanted_grads = (*inputs[:-1], self.out_features)
        if len(inputs) < 2 or inputs[-1] != self.in_features or output_grads != wanted_grads:
            raise ValueError(
                f"inputs and output_grads must be (batch, ..., {self.in_features}) and "
                f"(batch, ..., {self.out_features}), "
                f"but are {list(inputs)} and {list(output_grads)}"
            )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self._bias}, rescale={self._rescale}"
        )
