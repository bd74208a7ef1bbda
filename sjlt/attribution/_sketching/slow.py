"""The slow path: plain autograd, for one loss at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._capture.purpose import PLAIN
from sjlt.attribution._engine.rounding import tolerance
from sjlt.attribution._engine.step import Step
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._randomness import preserved_randomness
from sjlt.attribution._sketching.replay import Replay
from sjlt.attribution._sketching.sketching import Sketching


class SlowResult(NamedTuple):
    sketches: Tensor  # (layers, samples, k)
    is_independent: bool  # whether each sample alone gives the same


def sketch_slowly(plan: Plan, replay: Replay, runs_loss_for_each_pass: bool) -> SlowResult:
    whole = replay.step(PLAIN, runs_loss_for_each_pass)
    samples = whole.forward.samples
    if samples == 0:
        return SlowResult(Sketching(plan, 0, is_checked=False).finish()[0], is_independent=True)
    if samples > 1:
        for dim in (0, 1):
            with preserved_randomness(plan.devices):
                sketches = _each_alone(plan, whole, replay, dim)
            if sketches is not None:
                return SlowResult(sketches, is_independent=True)
    rows = []
    for sample in range(samples):
        one_hot = torch.arange(samples, device="cpu") == sample
        rows.append(sketch_of_sum(plan, whole, one_hot, keeps_graph=True)[0])
    return SlowResult(torch.cat(rows, 1), is_independent=samples == 1)


def sketch_of_sum(
    plan: Plan, step: Step, weights: Tensor, keeps_graph: bool
) -> tuple[Tensor, Tensor]:
    """It takes the weighted losses for one sample, and returns what `Sketching.finish` does."""
    sketching = Sketching(plan, 1, is_checked=True)
    step.plain_gradients(sketching.add_ordinary, weights, keeps_graph)
    return sketching.finish()


def _each_alone(plan: Plan, whole: Step, replay: Replay, dim: int) -> Tensor | None:
    """None unless the losses are the batch's, and a random sum of the gradients is too."""
    samples = whole.forward.samples
    allowed = tolerance(whole.forward.dtypes)
    expected = whole.forward.losses.detach().double().cpu()
    # Losses near zero, as of memorised samples, have a large relative error.
    limits = allowed * (expected.abs() + expected.abs().nanmean() + 1e-3)
    results, of_gradients = [], []
    for sample in range(samples):
        forward = replay.forward_of_part(PLAIN, samples, dim, slice(sample, sample + 1))
        if forward is None or abs(forward.losses.item() - expected[sample]) > limits[sample]:
            return None
        result, of_gradient = sketch_of_sum(plan, Step(forward), torch.ones(1), keeps_graph=False)
        results.append(result)
        of_gradients.append(of_gradient)

    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(samples, generator=generator, device="cpu").to(whole.forward.losses)
    terms = torch.cat(of_gradients, 1)
    terms *= weights.to(terms)[:, None]
    _, of_sum = sketch_of_sum(plan, whole, weights, keeps_graph=True)
    if (terms.sum(1, keepdim=True) - of_sum).norm() > allowed * terms.norm():
        return None
    return torch.cat(results, 1)
