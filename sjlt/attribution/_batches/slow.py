"""The slow paths, which take one sample at a time and so need no layouts."""

import enum
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._batches.passes import Passes
from sjlt.attribution._batches.splitting import Split, possible_splits, shapes_in, take_sample
from sjlt.attribution._proof.graph import Cut

# How far a sample by itself may be from its place in a batch, without and with 16-bit arithmetic.
# Both run different kernels, and a rounding can flip a ReLU or a router's choice.
LOSS_TOLERANCES = 2e-3, 5e-2
SKETCH_TOLERANCES = 5e-2, 25e-2


class Failure(enum.IntEnum):
    """Why a batch could not be split. Each says more than those before it."""

    NOT_RUN = 0
    OTHER_LOSSES = 1
    OTHER_SKETCH = 2
    RANDOM = 3


class Splitter:
    """Calls the loss on each sample alone, under plain autograd."""

    def __init__(
        self, passes: Passes, batch: Any, losses: Tensor, samples: int, is_vector: bool, rough: bool
    ) -> None:
        self._passes, self._batch, self._losses = passes, batch, losses
        self._samples, self._is_vector, self._rough = samples, is_vector, rough

    def search(self) -> tuple[Split, Tensor] | Failure:
        """Finds a split that gives the batch's losses, and sketches that add up to its sketch."""
        failure = Failure.NOT_RUN
        # A sum cannot show whether samples or tokens were split.
        dims = 2 if self._is_vector or self._passes.has_tokens_first else 1
        for split in possible_splits(self._batch, self._samples, dims):
            result = self._each_alone(split)
            if isinstance(result, Tensor):
                if self._adds_up(result[-1]):
                    return split, result[0]
                result = Failure.OTHER_SKETCH
            if result is not Failure.NOT_RUN and self._is_random(split):
                return Failure.RANDOM
            failure = max(failure, result)
        # If part of the batch could not be split, a difference says nothing about the model.
        is_whole = all(self._samples in shape[:dims] for shape in shapes_in(self._batch) if shape)
        return failure if is_whole or self._is_vector else Failure.NOT_RUN

    def run(self, split: Split) -> Tensor | Failure:
        result = self._each_alone(split)
        return result[0] if isinstance(result, Tensor) else result

    def _each_alone(self, split: Split) -> Tensor | Failure:
        sketches, values = [], []
        for index in range(self._samples):
            own = self._loss_of(split, index)
            if own is None:
                return Failure.NOT_RUN
            values.append(own.detach().sum(dtype=torch.float64))
            sketches.append(self._passes.sketch_as_one(own, is_plain=True))
        alone, together = torch.stack(values), self._losses.detach().double().flatten()
        scale = alone.abs().nanmean() + alone.abs()
        if not self._is_vector:
            alone, together, scale = alone.sum(), together.sum(), alone.abs().sum()
        # Losses near zero, as of memorised samples, have a large relative error.
        differs = (alone - together).abs() > LOSS_TOLERANCES[self._rough] * (scale + 1e-3)
        return Failure.OTHER_LOSSES if differs.any() else torch.cat(sketches, 2)

    def _loss_of(self, split: Split, index: int) -> Tensor | None:
        try:
            own = self._passes.plain_forward(take_sample(self._batch, split, index))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a wrong split can fail in any way
            return None
        return None if self._is_vector and own.numel() != 1 else own

    def _is_random(self, split: Split) -> bool:
        values = [self._loss_of(split, 0) for _ in range(3)]
        totals = torch.tensor([float(each.detach().sum()) for each in values if each is not None])
        return bool(totals.max() - totals.min() > 1e-5 * totals.abs().max())

    def _adds_up(self, sketches: Tensor) -> bool:
        error = sketches.sum(1, keepdim=True) - self._passes.sketch_as_one(self._losses)[-1]
        return not error.norm() > SKETCH_TOLERANCES[self._rough] * sketches.norm()


def backward_for_each(passes: Passes, losses: Tensor, cut: Cut, samples: int) -> Tensor | None:
    """One backward pass over the whole batch for each sample. None if gradient avoids the cut."""

    def sketch(index: int) -> Tensor:
        with cut.keeping(torch.arange(samples) == index):
            return passes.sketch_as_one(losses)

    if (sketch(-1)[-1].abs() > 0).any():
        return None
    return torch.cat([sketch(index)[0] for index in range(samples)], 1)
