"""Adam's step for each sample, which the exact method can project in place of the gradient."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._methods.gradients import Blocks, Convolved, Dense, Gradient, Lookup, Outer

# Forming a step takes a gradient and two more tensors of its size.
COPIES = 3


class Moments(NamedTuple):
    """Adam's state for one parameter. A parameter that has had no step has no tensors."""

    first: Tensor | None
    second: Tensor | None
    betas: tuple[float, float]
    eps: float


def unwrapped_adam(optimizer: Any) -> torch.optim.Optimizer:
    """accelerate, and so Hugging Face's Trainer, wraps an optimizer."""
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)):
        kind = type(optimizer)
        raise TypeError(
            f"optimizer must be a torch.optim.Adam or AdamW, but is {kind.__name__} from "
            f"{kind.__module__.partition('.')[0]}"
        )
    return optimizer


class Adam:
    """Reads an optimizer's state as it is at the time, and never changes it."""

    def __init__(self, optimizer: torch.optim.Optimizer, parameters: dict[str, Tensor]) -> None:
        self._optimizer = optimizer
        self._parameters = parameters
        self._fixed: list[Moments] | None = None
        self.moments()  # which checks the optimizer

    def moments(self) -> list[Moments]:
        if self._fixed is not None:
            return self._fixed
        groups = {each: group for group in self._optimizer.param_groups for each in group["params"]}
        return [self._read(name, each, groups.get(each)) for name, each in self._parameters.items()]

    def steps_taken(self) -> int:
        states = (self._optimizer.state.get(each) for each in self._parameters.values())
        return int(sum(state["step"] for state in states if state))

    @contextlib.contextmanager
    def fixed(self, whole: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Reads the state once for many batches. `whole` gathers a tensor that is sharded."""
        gathered = []
        for moments in self.moments():
            if moments.first is not None and moments.second is not None:
                moments = moments._replace(first=whole(moments.first), second=whole(moments.second))
            gathered.append(moments)
        self._fixed = gathered
        try:
            yield
        finally:
            self._fixed = None

    def _read(self, name: str, parameter: Tensor, group: dict[str, Any] | None) -> Moments:
        if group is None:
            raise ValueError(f"the optimizer must hold every trainable parameter, but lacks {name}")
        for option in ("amsgrad", "maximize"):
            if group.get(option):
                raise ValueError(f"cannot sketch the step of an optimizer with {option}=True")
        state = self._optimizer.state.get(parameter, {})  # indexing would add an entry
        for key in ("exp_avg", "exp_avg_sq"):
            if key in state and state[key].shape != parameter.shape:
                raise ValueError(
                    f"the optimizer's state for {name} has the shape {list(state[key].shape)}, but "
                    f"the parameter has {list(parameter.shape)}"
                )
        betas = float(group["betas"][0]), float(group["betas"][1])
        return Moments(state.get("exp_avg"), state.get("exp_avg_sq"), betas, float(group["eps"]))


class HeldGradient:
    """A parameter's per-sample gradients, as (samples, height, width), summed over its uses.

    The step is not linear, so it must wait for the last use. Until then the gradients stay as
    factors, unless those take more memory.
    """

    def __init__(self, parameter: Tensor, samples: int) -> None:
        height = len(parameter) if parameter.dim() else 1
        self._shape = torch.Size((samples, height, parameter.numel() // height))
        self._dtype = torch.promote_types(parameter.dtype, torch.float32)
        self._device = parameter.device
        self._terms: list[Gradient] = []

    def add(self, gradient: Gradient) -> None:
        if isinstance(gradient, Convolved):
            gradient = Dense(gradient.dense())
        self._terms.append(gradient)
        held_bytes = sum(x.nbytes for term in self._terms for x in term if isinstance(x, Tensor))
        if held_bytes >= self._shape.numel() * self._dtype.itemsize:
            self._terms = [Dense(self._rows(0, self._shape[1]))]
        else:  # compiled code, or the user, may overwrite the tensors that we were given
            copies: list[Any] = [x.clone() if isinstance(x, Tensor) else x for x in gradient]
            self._terms[-1] = type(gradient)(*copies)

    def steps(
        self, moments: Moments, max_bytes: int, weights: Tensor | None
    ) -> Iterator[tuple[int, Tensor]]:
        """The steps in pieces, each with the position of its first entry in the parameter."""
        samples, height, width = self._shape
        rows_at_once = max(1, max_bytes // (COPIES * samples * width * self._dtype.itemsize))
        beta1, beta2 = moments.betas
        for start in range(0, height, rows_at_once):
            stop = min(start + rows_at_once, height)
            gradient = self._rows(start, stop)
            if weights is not None:
                gradient /= weights.to(gradient)[:, None, None]
            first = self._rows_of_moment(moments.first, start, stop)
            second = self._rows_of_moment(moments.second, start, stop)
            new_second = torch.addcmul(beta2 * second, gradient, gradient, value=1 - beta2)
            new_first = gradient.lerp_(first, beta1)
            yield start * width, new_first.div_(new_second.sqrt_().add_(moments.eps))
        self._terms.clear()

    def _rows_of_moment(self, moment: Tensor | None, start: int, stop: int) -> Tensor:
        if moment is None:
            return torch.zeros((), dtype=self._dtype, device=self._device)
        return moment.reshape(self._shape[1:])[start:stop].to(self._device, self._dtype)

    def _rows(self, start: int, stop: int) -> Tensor:
        samples, _, width = self._shape
        total = torch.zeros(samples, stop - start, width, dtype=self._dtype, device=self._device)
        for term in self._terms:
            if isinstance(term, Outer):
                total += term.rows[..., start:stop].mT @ term.columns
            elif isinstance(term, Lookup):
                ids = term.ids.long()[..., None] - start
                inside = ids.clamp(0, stop - start - 1)
                columns = term.columns.to(self._dtype).where(inside == ids, 0)
                total.scatter_add_(1, inside.expand_as(columns), columns)
            elif isinstance(term, Blocks):
                for place, part in term.parts():
                    if start <= place < stop:
                        total[:, place - start] += part.dense().flatten(1)
            else:
                total += term.dense().reshape(self._shape)[:, start:stop]
        return total
