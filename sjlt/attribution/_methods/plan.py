"""Gives each trainable parameter its projector, as docs/matrix-format.md defines the methods."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sjlt._core import masks
from sjlt._core.matrix import Matrix
from sjlt.attribution._methods import projectors
from sjlt.attribution._methods.adam import Adam, HeldGradient
from sjlt.attribution._methods.gradients import Gradient, Selection
from sjlt.attribution._methods.layers import Layer, find_layers
from sjlt.attribution._methods.projectors import Projector
from sjlt.attribution._methods.sums import LayerSum

METHODS = ("exact", "grass", "factgrass", "twosided")
FIRST_STREAM = 5  # the earlier ones make the matrix and the modules' masks
# The two-sided method shrinks a longer side by this factor, but not below this size.
MIN_SIDE, SIDE_FACTOR = 512, 8
# Larger pieces of a gradient are quicker to form and project. They take this share of the memory
# that ordinary gradients would, within these bounds. Beside those gradients they stay smaller.
FORMED_SHARE = 3 / 4
MIN_FORMED_BYTES, MAX_FORMED_BYTES, MAX_FORMED_BYTES_IN_TRAINING = 2**25, 2**32, 2**28
MAX_STEP_BYTES = 2**28  # Adam's steps gain nothing from larger pieces

Sketch = Tensor | dict[str, Tensor]
Assigned = Iterator[tuple[Tensor, Projector]]


class Settings(NamedTuple):
    matrix: Matrix
    method: str
    per_layer: bool
    mask_size: int
    rescale: bool


class Plan:
    """Parameters are known by their index in `names`."""

    def __init__(
        self, model: nn.Module, trainable: dict[str, Tensor], settings: Settings, adam: Adam | None
    ) -> None:
        self.settings, self.adam = settings, adam
        self.names, self.parameters = list(trainable), list(trainable.values())
        self.devices = list(dict.fromkeys(each.device for each in self.parameters))
        layers = find_layers(model, self.parameters)
        assigned = dict(_projectors(self.parameters, layers, settings))
        # None for a parameter of which the method keeps nothing.
        self.projectors = [assigned.get(parameter) for parameter in self.parameters]
        owners = {each: layer.name for layer in layers for each in layer.parameters}
        self.layer_names = [layer.name for layer in layers] if settings.per_layer else [""]
        self.owners = [
            owners.get(each, "") if settings.per_layer else "" for each in self.parameters
        ]
        share = int(sum(each.nbytes for each in self.parameters) * FORMED_SHARE)
        self.formed_bytes = min(max(share, MIN_FORMED_BYTES), MAX_FORMED_BYTES)

    def as_sketch(self, stacked: Tensor | list[Tensor]) -> Sketch:
        """From a (samples, k) tensor for each layer to what the user asked for."""
        if self.settings.per_layer:
            return dict(zip(self.layer_names, stacked, strict=True))
        return stacked[0]


class Sums:
    """Adds up the sketches of one batch."""

    def __init__(
        self,
        plan: Plan,
        samples: int,
        in_training: bool = False,
        is_linear: bool = False,  # sketch the gradients, even if there is an optimizer
        weights: Tensor | None = None,  # that the samples' gradients carry, and that we divide out
    ) -> None:
        self.plan, self.samples, self._weights = plan, samples, weights
        limit = MAX_FORMED_BYTES_IN_TRAINING if in_training else plan.formed_bytes
        self.max_bytes = min(plan.formed_bytes, limit)
        self._layers = {name: LayerSum(self.max_bytes) for name in plan.layer_names}
        self._adam = None if is_linear or not samples else plan.adam
        self._held = [
            HeldGradient(each, samples) if each.numel() else None
            for each in (plan.parameters if self._adam else ())
        ]

    def add(self, index: int, gradient: Gradient) -> None:
        if self._adam:
            if held := self._held[index]:
                held.add(gradient)
        elif projector := self.plan.projectors[index]:
            total = self._layers[self.plan.owners[index]]
            projector.add(gradient, total)
            if self.plan.settings.per_layer:  # or terms would wait in every layer at once
                total.result()

    def add_part(self, part: "Sums", samples: Tensor) -> None:
        """Adds each sketch of `part` to the sample that is named for it."""
        for total, own in zip(self._layers.values(), part._layers.values(), strict=True):
            if (rows := own.result()) is not None:
                zeros = rows.new_zeros(self.samples, rows.shape[1])
                total.add(zeros.index_put_((samples,), rows, accumulate=True))

    def stacked(self) -> Tensor:
        """(layers, samples, k), in at least float32, on the device of the first parameter."""
        if self._adam:
            self._add_steps(self._adam)
        first = self.plan.parameters[0]
        dtype = torch.promote_types(first.dtype, torch.float32)
        zeros = first.new_zeros((), dtype=dtype).expand(self.samples, self.plan.settings.matrix.k)
        results = (layer.result() for layer in self._layers.values())
        sums = torch.stack([zeros if each is None else each.to(first.device) for each in results])
        weights = None if self._adam else self._weights
        return sums if weights is None else sums / weights.to(sums)[:, None]

    def _add_steps(self, adam: Adam) -> None:
        """Also for a parameter that got no gradient, as its momentum still moves it."""
        plan = self.plan
        starts = _first_columns(plan.parameters)
        for held, moments, start, owner in zip(
            self._held, adam.moments(), starts[:-1], plan.owners, strict=True
        ):
            if held:
                total = self._layers[owner]
                max_bytes = min(total.max_bytes, MAX_STEP_BYTES)
                for offset, steps in held.steps(moments, max_bytes, self._weights):
                    total.add_projection(plan.settings.matrix.shifted(start + offset), steps)
                if plan.settings.per_layer:
                    total.result()


def _projectors(parameters: list[Tensor], layers: list[Layer], settings: Settings) -> Assigned:
    matrix = settings.matrix
    if settings.method in ("exact", "twosided"):
        for index, start in enumerate(_first_columns(parameters)[:-1]):
            parameter, own = parameters[index], matrix.shifted(start)
            if parameter.numel() and settings.method == "twosided" and parameter.dim() == 2:
                sides = _sides(parameter, index, matrix.seed)
                yield parameter, projectors.TwoSided(own, parameter, sides)
            elif parameter.numel():
                yield parameter, Projector(own)
    elif settings.method == "grass" and not settings.per_layer:
        yield from _grass(parameters, matrix, settings)
    else:
        seeds = (masks.derived_seed(matrix.seed, each) for each in itertools.count(FIRST_STREAM))
        blocks = (Matrix(matrix.k, matrix.c, seed) for seed in seeds)
        for layer in layers:
            factored = layer.factored if settings.method == "factgrass" else []
            if factored:
                yield from _factgrass(layer, next(blocks), settings)
            if rest := [each for each in layer.parameters if each not in set(factored)]:
                yield from _grass(rest, next(blocks), settings)


def _first_columns(parameters: list[Tensor]) -> list[int]:
    """Where each starts in their concatenation, and where the last one ends."""
    return [0, *itertools.accumulate(parameter.numel() for parameter in parameters)]


def _sides(parameter: Tensor, index: int, seed: int) -> list[Matrix]:
    sizes = (min(size, max(MIN_SIDE, size // SIDE_FACTOR)) for size in parameter.shape)
    return [
        Matrix(size, 1, masks.derived_seed(seed, FIRST_STREAM + 2 * index + dim))
        for dim, size in enumerate(sizes)
    ]


def _mask(features: int, size: int, seed: int, stream: int) -> Tensor:
    return masks.seeded_subset(features, min(features, size), masks.derived_seed(seed, stream))


def _grass(parameters: list[Tensor], matrix: Matrix, settings: Settings) -> Assigned:
    columns = _first_columns(parameters)
    mask = _mask(columns[-1], settings.mask_size, matrix.seed, masks.GRASS_STREAM)
    scale = math.sqrt(columns[-1] / len(mask)) if settings.rescale else 1.0
    bounds = torch.searchsorted(mask, mask.new_tensor(columns)).tolist()
    for parameter, first, low, high in zip(parameters, columns, bounds, bounds[1:], strict=False):
        if low < high:
            positions = (mask[low:high] - first).to(parameter.device)
            selection = Selection(positions, parameter.shape[1:].numel())
            yield parameter, projectors.Masked(matrix.shifted(low), selection, scale)


def _factgrass(layer: Layer, matrix: Matrix, settings: Settings) -> Assigned:
    weight, *bias = layer.factored
    inputs, outputs = weight.shape if layer.transposed else weight.shape[::-1]
    side = masks.side_of(settings.mask_size)
    output_mask = _mask(outputs, side, matrix.seed, masks.OUTPUT_STREAM)
    input_mask = _mask(inputs + len(bias), side, matrix.seed, masks.INPUT_STREAM)
    ratio = outputs * (inputs + len(bias)) / (len(output_mask) * len(input_mask))
    scale = math.sqrt(ratio) if settings.rescale else 1.0
    if input_mask[0] < inputs:
        both = output_mask, input_mask
        yield weight, projectors.FactoredWeight(matrix, weight, both, layer.transposed, scale)
    if input_mask[-1] == inputs:
        mask = output_mask.to(weight.device)
        yield bias[0], projectors.FactoredBias(matrix, mask, len(input_mask), scale)
