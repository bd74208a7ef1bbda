"""What the GraSS and FactGraSS modules share: masks as saved state, around a projection."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sjlt._core.masks import check_mask, checked_indices
from sjlt._core.matrix import Matrix
from sjlt._modules import guarded, loading, reading, screens, seal, state, torch_private
from sjlt._modules.projection import Device, SJLTProjection

SETTINGS = "settings"
WIDTHS = "original_dim", "in_features", "out_features"


class MaskedProjection(guarded.GuardedModule):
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
        self._rescale = bool(rescale)
        self._bias = bias
        self._set_scale()
        numbers = seal.sealed([*self._features.values(), int(bias), int(self._rescale)])
        self.register_buffer(SETTINGS, torch.tensor(numbers, device="cpu"))
        for name, (indices, _) in masks.items():
            self.register_buffer(name, indices)
        self._follow_projection(copy=True)

    def _screens(self) -> Mapping[str, guarded.Screen]:
        settings_screen = functools.partial(screens.screen_beside_integers, SETTINGS)
        return {SETTINGS: settings_screen, **dict.fromkeys(self._features, seal.screen_integers)}

    def _set_scale(self) -> None:
        total_over_kept = math.prod(self._features.values()) / self.projection.original_dim
        self._scale = math.sqrt(total_over_kept) if self._rescale else 1.0

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = vars(self)
        if name in attributes.get("_features", ()):
            value = self._take_mask(name, value)
        elif name == "proj_dim" and name in attributes:
            self.projection.proj_dim = value
            value = self.projection.proj_dim
        elif name in WIDTHS and value != attributes.get(name, value):
            raise ValueError(
                f"{name} cannot become {value}, since the masks choose from {attributes[name]}: "
                "make a new module"
            )
        super().__setattr__(name, value)

    def _take_mask(self, name: str, mask: Any) -> Tensor:
        """Checks an assigned mask, and gives the projection as many columns as are now kept."""
        if not isinstance(mask, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, but is {type(mask).__name__}")
        indices = checked_indices(name, mask, self._features[name]).long()
        other_sizes = [len(getattr(self, other)) for other in self._features if other != name]
        self.projection.original_dim = math.prod(other_sizes) * len(indices)
        self._set_scale()
        return indices

    def _follow_projection(self, copy: bool = False) -> None:
        """Moves the buffers to the projection's device."""
        # Keep them on the CPU in place of the meta device, which would lose their values.
        device = "cpu" if self.projection.device.type == "meta" else self.projection.device
        # A tensor made in inference mode could never be loaded into.
        with torch.inference_mode(False):
            names = SETTINGS, *self._features
            self._hold({name: getattr(self, name).to(device, copy=copy) for name in names})

    def _matrix(self) -> Matrix:
        projection: Any = self._modules["projection"]  # quicker than the attribute
        buffers = torch_private.buffers_of(projection)
        factor = projection.normalization_factor
        return reading.matrix_in(buffers, projection.proj_dim, projection.c, factor)

    def _gain(self) -> float:
        """What the matrix's sums must still be multiplied by."""
        projection: Any = self._modules["projection"]
        return self._scale * state.gain(projection.normalization_factor, projection.c)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MaskedProjection":
        # Follow the projection's device, but never cast or empty the integers.
        torch_private.convert(self.projection, fn)
        self._follow_projection()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        buffers = torch_private.buffers_of(self.projection)
        # Raise at once, so that the projection is not loaded without its masks.
        try:
            loading.undo_averaging(state_dict, prefix, SETTINGS, self._buffers)
            loading.undo_averaging(state_dict, f"{prefix}projection.", state.SEED_TENSOR, buffers)
            self._check_saved(state_dict, prefix)
        except (TypeError, ValueError, IndexError) as error:
            module_name = prefix.rstrip(".") or type(self).__name__
            raise RuntimeError(f"{module_name}: {error}") from None
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_saved(self, state_dict: dict[str, Any], prefix: str) -> None:
        held = {name: getattr(self, name) for name in (SETTINGS, *self._features)}
        saved = {name: state_dict.get(prefix + name, tensor) for name, tensor in held.items()}
        seal.check(SETTINGS, saved[SETTINGS])
        if saved[SETTINGS].tolist() != held[SETTINGS].tolist():
            raise ValueError(
                f"(features, bias, rescale) is {saved[SETTINGS][1:].tolist()} in the "
                f"state_dict, but {held[SETTINGS][1:].tolist()} in the module"
            )
        for name, features in self._features.items():
            check_mask(name, saved[name], features)
            if len(saved[name]) != len(held[name]):
                raise ValueError(
                    f"{name} has size {len(saved[name])} in the state_dict, "
                    f"but {len(held[name])} in the module"
                )
        sizes = self.projection.original_dim, self.projection.proj_dim, self.projection.c
        loading.check_saved(loading.saved_in(state_dict, f"{prefix}projection."), sizes)
