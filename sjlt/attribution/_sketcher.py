"""The gradient sketcher: a model, and the settings of its sketches."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from sjlt import _checks
from sjlt._core import masks
from sjlt._core.matrix import Matrix
from sjlt.attribution._description import mark
from sjlt.attribution._methods.adam import unwrapped_adam
from sjlt.attribution._methods.factors import Factor, Factors, checked_factors
from sjlt.attribution._methods.settings import METHODS, Settings
from sjlt.attribution._model import trainable
from sjlt.attribution._old_pickles import Hook as _Hook  # noqa: F401 (pickled models name it)
from sjlt.attribution._sketching.history import AUDIT_CHOICES
from sjlt.attribution._state import State


class GradientSketcher:
    """Sketches each sample's gradient of a model's trainable parameters.

    Pass it to `sketch_dataset` or `sketch_to_store`, or call `record` in a training loop. Each
    takes a `loss` that returns a vector, and gives the sketch of each entry's gradient.

    Args:
        model: any module. Under FSDP2, all ranks make a sketcher.
        proj_dim: k, the size of a sketch.
        c: entries per column of the projection.
        seed: with the model's shapes and the other arguments, it fixes the sketch for good.
        method: "exact" projects the whole gradient. "twosided" first shrinks both sides of each
            large matrix. "grass" and "factgrass" keep only some entries.
        per_layer: give a dict with one sketch for each layer, by name.
        mask_size: the entries that "grass" and "factgrass" keep, 4k by default: in all for "grass"
            without `per_layer`, and otherwise in each layer.
        rescale: scale what those two keep, so that inner products are unbiased.
        optimizer: an Adam or AdamW. "exact" then sketches the step that it would take on each
            sample alone, in place of the gradient.
        factors: a positive number for some trainable parameters, by their names in the model. Their
            gradients, or steps, are multiplied by it. With "twosided", a matrix may instead have a
            pair of vectors, with a factor for each row and for each column.
        audit: how often a batch's sketches are checked against plain autograd. "sometimes" checks
            the first batch with each loss, and then ever more rarely. The other choices are
            "always", which about doubles the time, and "never".
    """

    # For pickles that lack them.
    _optimizer: torch.optim.Optimizer | None = None
    _audit = "sometimes"
    _factors: Factors | None = None

    def __init__(
        self,
        model: nn.Module,
        proj_dim: SupportsIndex,
        c: SupportsIndex = 1,
        *,
        seed: SupportsIndex,
        method: str = "exact",
        per_layer: bool = False,
        mask_size: SupportsIndex | None = None,
        rescale: bool = False,
        optimizer: torch.optim.Optimizer | None = None,
        factors: Mapping[str, Factor] | None = None,
        audit: str = "sometimes",
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
        if method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, but is {method!r}")
        if audit not in AUDIT_CHOICES:
            raise ValueError(f"audit must be one of {AUDIT_CHOICES}, but is {audit!r}")
        if optimizer is not None:
            optimizer = unwrapped_adam(optimizer)
            if method != "exact":
                raise ValueError(f"with an optimizer, method must be 'exact', but is {method!r}")
        _, self.proj_dim, c = _checks.matrix_sizes(1, proj_dim, c)
        seed = _checks.signed_seed(seed)
        if mask_size is None:
            mask_size = min(4 * self.proj_dim, masks.MAX_SIZE)
        mask_size = _checks.in_range("mask_size", mask_size, 1, masks.MAX_SIZE)
        self._model = model
        self._optimizer = optimizer
        self._audit = audit
        self._factors = checked_factors(factors, trainable(model))
        if self._factors and self._factors.sides and method != "twosided":
            raise ValueError(
                f"with a pair of factors, method must be 'twosided', but is {method!r}"
            )
        # Pickles hold this tuple.
        self._settings = self.proj_dim, c, seed, method, bool(per_layer), mask_size, bool(rescale)
        internals(self)  # which checks the model

    @functools.cached_property
    def _state(self) -> State:
        if not hasattr(self, "_settings"):
            raise RuntimeError("this sketcher was pickled by sjlt 0.2.0: make a new one")
        k, c, seed, method, per_layer, mask_size, rescale = self._settings
        matrix = Matrix(k, c, seed)
        settings = Settings(matrix, method, per_layer, mask_size, rescale, self._factors)
        return State(self._model, settings, self._optimizer, self._audit)

    def record(self, loss: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """Returns `loss(batch)`. The next backward pass through these losses also sketches them.

        That pass may weight them in any way, and gives the `.grad` that it would without us.
        Where gradients are disabled, nothing is recorded.
        """
        return self._state.record(loss, batch)

    def collect(self) -> Any:
        """Returns a sketch for each loss that was recorded since the last call, in order.

        That is a (losses, proj_dim) tensor in at least float32, or with `per_layer` a dict of them.
        """
        results: list[Any] = [each.result for each in self._state.recordings]
        if not results:
            raise RuntimeError(
                "there is nothing to collect: compute the losses with "
                "`losses = sketcher.record(loss, batch)`, and then run a backward pass"
            )
        if any(each is None for each in results):
            raise RuntimeError(
                "some recorded losses have had no whole backward pass: run one before collect(), "
                "or call reset() to forget all that was recorded"
            )
        self.reset()
        for result in results:
            if isinstance(result, Exception):
                raise result
        return mark(self._state.plan.as_sketch(torch.cat(results, 1)), self._state.origin)

    def reset(self) -> None:
        """Forgets what has not been collected, as after a backward pass that failed."""
        self._state.forget_recordings()

    def close(self) -> None:
        """Forgets the losses that have had no backward pass. The others can still be collected."""
        if "_state" in vars(self):
            self._state.forget_recordings(keeps_finished=True)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same settings, and has recorded nothing."""
        return {name: value for name, value in vars(self).items() if name != "_state"}

    def __enter__(self) -> "GradientSketcher":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def internals(sketcher: GradientSketcher) -> State:
    return sketcher._state
