"""The slow path: plain autograd, for one loss at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.mode import Capture
from sjlt.attribution._engine.owners import tolerance
from sjlt.attribution._engine.step import Loss, Step
from sjlt.attribution._methods.plan import Sums
from sjlt.attribution._model import random_rewinder
from sjlt.attribution._torch_private import pytree


def sketch_slowly(capture: Capture, loss: Loss, batch: Any) -> tuple[Tensor, bool]:
    """The (layers, samples, k) sketches, and whether each sample alone gives the same."""
    whole = Step(capture, loss, batch)
    rewind = random_rewinder(capture.tapper.plan.devices)
    for dim in (0, 1) if whole.samples > 1 else ():
        sketches = _each_alone(whole, loss, _samples_of(batch, whole.samples, dim))
        rewind()
        if sketches is not None:
            return sketches, True
    one_hots = (torch.arange(whole.samples) == each for each in range(whole.samples))
    return torch.cat([_sketch(whole, each, True)[0] for each in one_hots], 1), whole.samples == 1


def _sketch(step: Step, weights: Tensor, keeps_graph: bool) -> list[Tensor]:
    """With an optimizer there are two: first that of the step, and last that of the gradient."""
    plan = step.tapper.plan
    both = [Sums(plan, 1)] * bool(plan.adam) + [Sums(plan, 1, is_linear=True)]
    return step.sketch_sum(weights, both, keeps_graph)


def _each_alone(whole: Step, loss: Loss, samples: Iterator[Any]) -> Tensor | None:
    """None unless the losses are the batch's, and a random sum of the gradients is too."""
    allowed = tolerance(whole.graph.dtypes | {whole.losses.dtype})
    together = whole.losses.detach().double().cpu()
    # Losses near zero, as of memorised samples, have a large relative error.
    limits = allowed * (together.abs() + together.abs().nanmean() + 1e-3)
    sketches, gradients = [], []
    for sample, expected, limit in zip(samples, together, limits, strict=False):
        try:
            step = Step(whole.capture, loss, sample)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a wrong split can fail in any way
            return None
        if step.samples != 1 or abs(step.losses.item() - expected) > limit:
            return None
        own = _sketch(step, torch.ones(1), False)
        sketches.append(own[0])
        gradients.append(own[-1])
    if not sketches:
        return None
    weights = torch.randn(whole.samples, generator=torch.Generator().manual_seed(0), device="cpu")
    terms = torch.cat(gradients, 1)
    terms *= weights.to(whole.losses).to(terms)[:, None]
    error = terms.sum(1, keepdim=True) - _sketch(whole, weights, True)[-1]
    return None if error.norm() > allowed * terms.norm() else torch.cat(sketches, 1)


def _samples_of(batch: Any, samples: int, dim: int) -> Iterator[Any]:
    """Batches of one sample each, or none. They share whatever is of another length."""

    def is_split(value: Any) -> bool:
        if isinstance(value, list):  # as of texts, but not a DataLoader's list of fields
            is_fields = any(getattr(each, "shape", ())[:1] == (samples,) for each in value)
            return len(value) == samples and not is_fields
        return tuple(getattr(value, "shape", ())[dim : dim + 1]) == (samples,)

    def take(value: Any, own: slice) -> Any:
        if is_split(value):
            found.append(value)
            return value[:, own].contiguous() if dim and isinstance(value, Tensor) else value[own]
        if isinstance(value, Mapping):  # of a kind that pytree does not know
            return type(value)(take_all(dict(value), own))  # type: ignore[call-arg]
        return value

    def take_all(value: Any, own: slice) -> Any:
        return pytree.tree_map(lambda leaf: take(leaf, own), value, is_leaf=is_split)

    found: list[Any] = []
    for index in range(samples):
        try:
            sample = take_all(batch, slice(index, index + 1))
        except TypeError:  # a mapping that cannot be made from a dict
            return
        if found:
            yield sample
