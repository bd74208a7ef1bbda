"""Checks a batch's sketches against plain autograd.

For random weights w, Σ wᵢ · sketchᵢ must equal the sketch of the ordinary gradient of Σ wᵢ · lossᵢ.
That reference owes nothing to rules, layouts or owners. The sketches come from a pass with other
weights, so that rows which went to the wrong sample do not cancel.

The two sides round differently. If they are further apart than usual, a second reference shows how
far plain autograd is from itself on this batch, and that much more is allowed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt.attribution import _torch_private as private
from sjlt.attribution._engine import errors
from sjlt.attribution._engine.passes import GradientReceiver
from sjlt.attribution._engine.rounding import coarsest
from sjlt.attribution._engine.step import Step
from sjlt.attribution._methods.gradients import Dense
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._methods.sketches import GradientSketches, Sums
from sjlt.attribution._randomness import preserved_randomness
from sjlt.attribution._sketching.consumer import GradientConsumer
from sjlt.attribution._sketching.diagnosis import ParameterTotals, culprits
from sjlt.attribution._sketching.weights import random_weights
from sjlt.attribution._sketching.wide_sums import WideSums

# Of the size of the sum, by the coarsest dtype in the graph.
TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}
TOLERANCE_WITH_TF32 = 5e-3  # which a GPU's convolutions use by default
# Compiled code rounds its activations differently too, which the backward pass magnifies.
COMPILED_FACTOR = 5
NOISE_FACTOR = 2  # times the distance between the two references
# Further apart, two references for compiled code have drawn other random numbers. That is no noise.
MAX_COMPILED_NOISE = 0.8
# A layer's gradient may be only rounding noise. So each counts as this share of a typical one.
MIN_LAYER_SHARE = 0.1
SMALLEST_FLOAT16 = 2.0**-24
NUMBERS_AT_ONCE = 2**22


class Reference(NamedTuple):
    # Gives the receiver the ordinary gradient of the losses with these weights.
    run: Callable[[GradientReceiver, Tensor], None]
    scale: float = 1.0  # of the weights in that pass


class Disagreement(Exception):
    def __init__(self, place: str, is_compiled: bool) -> None:
        super().__init__(f"the fast path's sketches disagree with plain autograd in {place}")
        self.is_compiled = is_compiled


class Audit:
    def __init__(
        self, plan: Plan, step: Step, pass_weights: Tensor, sketches: Tensor, seed: int
    ) -> None:
        """`sketches` are the gradients', from a pass of `step` with `pass_weights`."""
        self._plan = plan
        self._step = step
        self._pass_weights = pass_weights
        forward = step.forward
        self._is_compiled = forward.graph.is_compiled
        self._max_bytes = plan.max_formed_bytes(forward.capture.purpose.in_training)
        dtypes = forward.dtypes | {parameter.dtype for parameter in plan.parameters}
        self._has_float16 = torch.float16 in dtypes
        self._tolerance = TOLERANCES.get(coarsest(dtypes), TOLERANCES[torch.bfloat16])
        if coarsest(dtypes) == torch.float32 and any(each.type == "cuda" for each in plan.devices):
            self._tolerance = TOLERANCE_WITH_TF32
        if self._is_compiled:
            self._tolerance *= COMPILED_FACTOR

        with private.no_torch_function(), private.no_autocast(), torch.no_grad():
            pieces = sketches.split(max(1, NUMBERS_AT_ONCE // sketches[:, 0].numel()), 1)
            norms = torch.cat([piece.double().norm(dim=2) for piece in pieces], 1).cpu()
            self._weights = random_weights(norms.norm(dim=0), dtypes, seed)
            self._sum = _weighted_sum(pieces, self._weights)  # (layers, k)
            sizes = (norms * self._weights).norm(dim=1)
        self._sizes = sizes.clamp_min(MIN_LAYER_SHARE * sizes.square().mean().sqrt())

    def run(self, first: Reference, second: Reference) -> bool:
        """Raises Disagreement. Returns False if it cannot tell, as the gradient is not finite."""
        with preserved_randomness(self._plan.devices):
            return self._compare(first, second)

    def _compare(self, first: Reference, second: Reference) -> bool:
        try:
            expected = self._sketch_of(first)
        except torch.OutOfMemoryError:
            if not self._is_compiled:
                raise
            first = second  # which needs less
        if first is second:
            expected = self._sketch_of(second)
        if not expected.isfinite().all():
            return False
        distances = _distances(self._sum, expected)
        underflow = self._underflow() / first.scale
        if (distances <= self._tolerance * self._sizes + underflow).all():
            return True

        also_expected = self._sketch_of(second)
        if not also_expected.isfinite().all():
            return False
        distances = distances.minimum(_distances(self._sum, also_expected))
        noise = NOISE_FACTOR * _distances(expected, also_expected)
        if self._is_compiled:
            noise = noise.where(noise <= MAX_COMPILED_NOISE * self._sizes, 0)
        noise += underflow
        if (distances <= self._tolerance * self._sizes + noise).all():
            return True

        # Where terms cancel, their rounding shows in a sum that is far smaller than they are.
        found = self._totals_of_fast_path()
        sizes = self._sizes.maximum(found.sizes_of_terms())
        if (distances <= self._tolerance * sizes + noise).all():
            return True
        unscaling = self._weights.new_tensor([1 / first.scale])
        wanted = ParameterTotals(self._plan, unscaling, self._max_bytes)
        self._add_reference(first, wanted)
        indices = culprits(found, wanted, self._tolerance, float(distances.norm()))
        place = "the sum over the layers"
        if indices:
            place = f"the layers of {errors.listed(self._plan.names, indices)}"
        raise Disagreement(place, self._is_compiled)

    def _sketch_of(self, reference: Reference) -> Tensor:
        """(layers, k). It adds its terms in a simpler way than the fast path does."""
        sums = GradientSketches(self._plan, 1, self._max_bytes, is_simple=True)
        self._add_reference(reference, sums)
        with private.no_torch_function():
            return sums.stacked()[:, 0].double() / reference.scale

    def _add_reference(self, reference: Reference, sums: Sums) -> None:
        def receive(index: int, gradient: Tensor) -> None:
            sums.add(index, Dense(gradient[None]))

        reference.run(receive, self._weights * reference.scale)

    def _totals_of_fast_path(self) -> ParameterTotals:
        weights = self._weights / self._pass_weights.double().cpu()
        totals = ParameterTotals(self._plan, weights, self._max_bytes)
        consumer = GradientConsumer(self._plan, [totals], self._max_bytes)
        self._step.feed(consumer, self._pass_weights, keeps_graph=True)
        return totals

    def _underflow(self) -> float:
        """float16 rounds each entry of each sample's gradient by this much, however small it is."""
        if not self._has_float16:
            return 0.0
        pairs = zip(self._plan.parameters, self._plan.factors, strict=True)
        entries = sum(parameter.numel() * factor**2 for parameter, factor in pairs)
        return SMALLEST_FLOAT16 * math.sqrt(entries * len(self._weights))


def on_same_graph(step: Step, loss_scale: float = 1.0) -> tuple[Reference, Reference]:
    """The references for a graph that has kept its weights.

    A factor that is no power of two changes each rounding of the second pass. It is near 1, so that
    a backward pass which is not linear does not look like noise.
    """

    def run(receiver: GradientReceiver, weights: Tensor) -> None:
        step.plain_gradients(receiver, weights, keeps_graph=True)

    def run_with_wide_sums(receiver: GradientReceiver, weights: Tensor) -> None:
        with WideSums():
            run(receiver, weights)

    return Reference(run, loss_scale), Reference(run_with_wide_sums, loss_scale * (1 + 2**-6))


def _weighted_sum(pieces: tuple[Tensor, ...], weights: Tensor) -> Tensor:
    """Of (layers, samples, k) pieces."""
    weights_of_pieces = weights.to(pieces[0].device).split(pieces[0].shape[1])
    total = pieces[0].new_zeros(pieces[0][:, 0].shape, dtype=torch.float64)
    for piece, its_weights in zip(pieces, weights_of_pieces, strict=True):
        total += (piece.double() * its_weights[:, None]).sum(1)
    return total


def _distances(first: Tensor, second: Tensor) -> Tensor:
    """For each layer. A NaN fails each comparison."""
    distances: Tensor = (first - second).norm(dim=1)
    return distances.cpu()
