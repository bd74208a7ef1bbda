"""Gives each trainable parameter its projector, as docs/matrix-format.md defines the methods."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sjlt._core import masks
from sjlt._core.matrix import Matrix
from sjlt.attribution._methods import projectors
from sjlt.attribution._methods.gradients import Selection
from sjlt.attribution._methods.layers import Layer
from sjlt.attribution._methods.projectors import Projector
from sjlt.attribution._methods.settings import Settings

FIRST_STREAM = 5  # the earlier ones make the matrix and the modules' masks
# The two-sided method shrinks a longer side by this factor, but not below this size.
SIDE_FACTOR = 8
MIN_SIDE = 512

Assigned = Iterator[tuple[Tensor, Projector]]


def assign_projectors(
    parameters: list[Tensor], layers: list[Layer], settings: Settings
) -> dict[Tensor, Projector]:
    """It leaves out the parameters of which the method keeps nothing."""
    if settings.method in ("exact", "twosided"):
        return dict(_unmasked(parameters, settings))
    if settings.method == "grass" and not settings.per_layer:
        return dict(_grass(parameters, settings.matrix, settings))
    return dict(_in_blocks(layers, settings))


def first_columns(parameters: list[Tensor]) -> list[int]:
    """Where each starts in their concatenation, and where the last one ends."""
    return [0, *itertools.accumulate(parameter.numel() for parameter in parameters)]


def _unmasked(parameters: list[Tensor], settings: Settings) -> Assigned:
    starts = first_columns(parameters)
    for index, parameter in enumerate(parameters):
        if not parameter.numel():
            continue
        matrix = settings.matrix.shifted(starts[index])
        if settings.method == "twosided" and parameter.dim() == 2:
            sides = _sides(parameter, index, matrix.seed)
            factors = settings.factors.sides.get(index) if settings.factors else None
            yield parameter, projectors.TwoSided(matrix, parameter, sides, factors)
        else:
            yield parameter, Projector(matrix)


def _sides(parameter: Tensor, index: int, seed: int) -> list[Matrix]:
    sides = []
    for dim, size in enumerate(parameter.shape):
        shrunk_size = min(size, max(MIN_SIDE, size // SIDE_FACTOR))
        stream = FIRST_STREAM + 2 * index + dim
        sides.append(Matrix(shrunk_size, 1, masks.derived_seed(seed, stream)))
    return sides


def _in_blocks(layers: list[Layer], settings: Settings) -> Assigned:
    """Each block has a matrix and a mask of its own."""
    matrix = settings.matrix
    seeds = (masks.derived_seed(matrix.seed, stream) for stream in itertools.count(FIRST_STREAM))
    block_matrices = (Matrix(matrix.k, matrix.c, seed) for seed in seeds)
    for layer in layers:
        factored = set(layer.factored) if settings.method == "factgrass" else set()
        if factored:
            yield from _factgrass(layer, next(block_matrices), settings)
        rest = [parameter for parameter in layer.parameters if parameter not in factored]
        if rest:
            yield from _grass(rest, next(block_matrices), settings)


def _mask(features: int, size: int, seed: int, stream: int) -> Tensor:
    return masks.seeded_subset(features, min(features, size), masks.derived_seed(seed, stream))


def _grass(parameters: list[Tensor], matrix: Matrix, settings: Settings) -> Assigned:
    starts = first_columns(parameters)
    entries = starts[-1]
    mask = _mask(entries, settings.mask_size, matrix.seed, masks.GRASS_STREAM)
    scale = math.sqrt(entries / len(mask)) if settings.rescale else 1.0
    starts_in_mask = torch.searchsorted(mask, mask.new_tensor(starts)).tolist()
    for index, parameter in enumerate(parameters):
        low, high = starts_in_mask[index : index + 2]
        if low < high:
            positions = (mask[low:high] - starts[index]).to(parameter.device)
            selection = Selection(positions, parameter.shape[1:].numel())
            yield parameter, projectors.Masked(matrix.shifted(low), selection, scale)


def _factgrass(layer: Layer, matrix: Matrix, settings: Settings) -> Assigned:
    weight, *biases = layer.factored
    if layer.transposed:
        inputs, outputs = weight.shape
    else:
        outputs, inputs = weight.shape
    width = inputs + len(biases)  # a bias is one more column
    side = masks.side_of(settings.mask_size)
    output_mask = _mask(outputs, side, matrix.seed, masks.OUTPUT_STREAM)
    input_mask = _mask(width, side, matrix.seed, masks.INPUT_STREAM)
    kept_entries = len(output_mask) * len(input_mask)
    scale = math.sqrt(outputs * width / kept_entries) if settings.rescale else 1.0
    if input_mask[0] < inputs:
        both_masks = output_mask, input_mask
        yield weight, projectors.FactoredWeight(matrix, weight, both_masks, layer.transposed, scale)
    if input_mask[-1] == inputs:
        mask = output_mask.to(weight.device)
        yield biases[0], projectors.FactoredBias(matrix, mask, len(input_mask), scale)
