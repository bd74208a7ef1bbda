"""GraSS and FactGraSS: keep some of a gradient's coordinates, and project those."""

import math
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend import operators as _operators
from sjlt._backend.extension import native
from sjlt._core import masks as _masks
from sjlt._core.masks import Mask
from sjlt._inputs import lists as _lists
from sjlt._inputs.lists import Pieces, TensorList
from sjlt._modules import state as _state
from sjlt._modules.projection import Device, SJLTProjection

SETTINGS = "settings"


class _MaskedProjection(torch.nn.Module):
    """Holds masks, and the projection of the product of what they keep."""

    def __init__(
        self,
        masks: dict[str, tuple[Tensor, int]],  # indices, and the features that they choose from
        proj_dim: int,
        c: SupportsIndex,
        rescale: bool,
        device: Device | None,
        seed: int,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self._features = {name: features for name, (_, features) in masks.items()}
        kept = math.prod(len(indices) for indices, _ in masks.values())
        self.projection = SJLTProjection(kept, proj_dim, c, device=device, seed=seed)
        self._rescale, self._bias = bool(rescale), bias
        self._scale = math.sqrt(math.prod(self._features.values()) / kept) if rescale else 1.0
        numbers = [_state.FORMAT, *self._features.values(), int(bias), int(self._rescale)]
        self.register_buffer(SETTINGS, torch.tensor(numbers, device="cpu"))
        for name, (indices, _) in masks.items():
            self.register_buffer(name, indices)
        self._follow_projection(copy=True)

    def _follow_projection(self, copy: bool = False) -> None:
        # Under a meta projection the masks wait on the CPU, since meta tensors hold no values.
        device = "cpu" if self.projection.device.type == "meta" else self.projection.device
        # A tensor made in inference mode could never be loaded into.
        with torch.inference_mode(False):
            for name in (SETTINGS, *self._features):
                self._buffers[name] = getattr(self, name).to(device, copy=copy)

    def _scaled(self, sums: Tensor) -> Tensor:
        return sums * self._scale if self._rescale else sums

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "_MaskedProjection":
        # Follow the projection's device, but never cast or empty the integers.
        self.projection._apply(fn)
        self._follow_projection()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # Raising at once keeps the projection from loading when the masks do not.
        try:
            self._check_saved(state_dict, prefix)
        except (TypeError, ValueError, IndexError) as error:
            raise RuntimeError(f"{prefix.rstrip('.') or type(self).__name__}: {error}") from None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_saved(self, state_dict: dict[str, Any], prefix: str) -> None:
        own = {name: getattr(self, name) for name in (SETTINGS, *self._features)}
        saved = {name: state_dict.get(prefix + name, tensor) for name, tensor in own.items()}
        if saved[SETTINGS].tolist() != own[SETTINGS].tolist():
            raise ValueError(
                f"(format, features, bias, rescale) is {saved[SETTINGS].tolist()} in the "
                f"state_dict, but {own[SETTINGS].tolist()} in the module"
            )
        for name, features in self._features.items():
            _masks.check(name, saved[name], features)
            if len(saved[name]) != len(own[name]):
                raise ValueError(
                    f"{name} has size {len(saved[name])} in the state_dict, "
                    f"but {len(own[name])} in the module"
                )
        inner = _state.saved_in(state_dict, f"{prefix}projection.")
        _state.check_saved(inner, self.projection._sizes())


class GraSSProjection(_MaskedProjection):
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
        indices = _masks.make("mask", mask, 4 * k, d, _masks.derived_seed(seed, 2))
        super().__init__({"mask": (indices, d)}, k, c, rescale, device, seed)
        self.original_dim, self.proj_dim = d, k

    def forward(self, x: Tensor | TensorList, dim: SupportsIndex = -1) -> Tensor:
        """Takes a dense tensor, or a list or dict of (batch, ...) tensors."""
        if _lists.is_list(x):
            pieces = Pieces(x, dim)
            self._check_input(pieces.width, pieces.is_distributed)
            kept, axis = pieces.gather(self.mask), 1
        else:
            axis = _checks.dense_input("x", x, dim)
            assert isinstance(x, Tensor)
            self._check_input(x.shape[axis], _checks.is_distributed(x))
            # index_select would copy the whole of a view on the CPU.
            kept = x.movedim(axis, -1)[..., self.mask.to(x.device)].movedim(-1, axis)
        sums = self.projection._matrix().project(
            kept.to(self.projection.device), axis, self._rescale
        )
        return self._scaled(sums).to(kept.dtype)

    def extra_repr(self) -> str:
        return f"original_dim={self.original_dim}, rescale={self._rescale}"

    def _check_input(self, width: int, is_distributed: bool) -> None:
        if is_distributed:
            raise TypeError("GraSSProjection takes no DTensor: call full_tensor() on it first")
        _checks.input_width(width, "original_dim", self.original_dim)


class FactGraSSProjection(_MaskedProjection):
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
        inputs = _checks.in_range("in_features", in_features, 1)
        outputs = _checks.in_range("out_features", out_features, 1)
        _, k, c = _checks.matrix_sizes(1, proj_dim, c)
        seed = _checks.given_or_drawn_seed(seed)
        side = _masks.side_of(4 * k)
        masks = {
            name: (_masks.make(name, mask, side, size, _masks.derived_seed(seed, stream)), size)
            for name, mask, size, stream in (
                ("output_mask", output_mask, outputs, 3),
                ("input_mask", input_mask, inputs + bool(bias), 4),
            )
        }
        super().__init__(masks, k, c, rescale, device, seed, bool(bias))
        self.in_features, self.out_features, self.proj_dim = inputs, outputs, k

    def forward(
        self, inputs: Tensor, output_grads: Tensor, token_mask: Tensor | None = None
    ) -> Tensor:
        """Takes (batch, ..., features) tensors, and gives (batch, proj_dim) in at least float32.

        Tokens where `token_mask`, (batch, ...), is zero are left out, whatever they hold.
        """
        for name, tensor in (("inputs", inputs), ("output_grads", output_grads)):
            if not _checks.is_usual(tensor):
                _checks.dense_input(name, tensor, -1)
        *tokens, features = inputs.shape
        *others, outputs = output_grads.shape
        fits = features == self.in_features and outputs == self.out_features
        if not (fits and tokens and tokens == others):
            raise ValueError(
                f"inputs and output_grads must be (batch, ..., {self.in_features}) and "
                f"(batch, ..., {self.out_features}), "
                f"but are {list(inputs.shape)} and {list(output_grads.shape)}"
            )
        if token_mask is not None:
            token_mask = torch.as_tensor(token_mask, device=inputs.device).bool()
            if list(token_mask.shape) != tokens:
                raise ValueError(
                    f"token_mask must have shape {tokens}, but has {list(token_mask.shape)}"
                )
            token_mask = as_tokens(token_mask[..., None])[..., 0]
        left, right = as_tokens(output_grads), as_tokens(inputs)
        return self._sketch(left, None, right, 1.0, token_mask)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self._bias}, rescale={self._rescale}"
        )

    def _sketch(
        self,
        left: Tensor,
        left_mask: Tensor | None,  # in place of the output mask
        right: Tensor,
        appended: float,
        counted: Tensor | None,
    ) -> Tensor:
        # The host's time is most of a call, and these lookups are quicker than attributes.
        buffers: dict[str, Any] = self._buffers
        projection: Any = self._modules["projection"]
        left_mask = buffers["output_mask"] if left_mask is None else left_mask
        right_mask = buffers["input_mask"]
        if not torch.compiler.is_compiling() and not projection._has_tables():
            matrix = self.proj_dim, projection.c, projection._buffers[_state.SPEC]
            factors = left, left_mask, right, right_mask, appended, counted
            if (sums := native._project_factored(*factors, *matrix)) is not None:
                return self._scaled(sums)

        dtype = torch.promote_types(_operators.result_dtype(left, True), right.dtype)
        device = right_mask.device
        left = left[..., left_mask.to(left.device)].to(device, dtype)
        is_appended = right_mask == self.in_features
        right = right[..., right_mask.masked_fill(is_appended, 0).to(right.device)]
        right = right.to(device, dtype).masked_fill(is_appended, appended)
        if counted is not None:
            skipped = ~counted[..., None].to(device)
            left, right = left.masked_fill(skipped, 0), right.masked_fill(skipped, 0)
        with torch.autocast(device.type, enabled=False):
            return self._scaled(projection((left.mT @ right).flatten(1)))


def as_tokens(tensor: Tensor) -> Tensor:
    """(batch, ..., features) as (batch, tokens, features)."""
    return tensor if tensor.dim() == 3 else tensor.unsqueeze(1).flatten(1, -2)
