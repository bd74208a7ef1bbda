"""The factors that a sketcher gives its parameters' gradients."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Sides = tuple[Tensor, Tensor]  # a factor for each row of a matrix, and one for each column
Factor = float | Sides


class Factors(NamedTuple):
    numbers: tuple[float, ...]  # one for each trainable parameter
    # By the parameter's index, in float64 on the CPU. None is above 1, so no dtype overflows.
    sides: dict[int, Sides]
    checksum_of_sides: str | None


def checked_factors(
    factors: Mapping[str, Factor] | None, trainable: dict[str, Tensor]
) -> Factors | None:
    """None if all are 1, as the sketches are then those of a sketcher without factors."""
    if factors is None:
        return None
    if not isinstance(factors, Mapping):
        raise TypeError(
            f"factors must be a dict by parameter name, but is {type(factors).__name__}"
        )
    for name in factors:
        if name not in trainable:
            raise ValueError(
                f"factors names {name!r}, which is no trainable one of model.named_parameters()"
            )
    numbers = []
    sides = {}
    for index, (name, parameter) in enumerate(trainable.items()):
        factor = factors.get(name, 1.0)
        if isinstance(factor, (tuple, list)):
            (rows, row_scale), (columns, column_scale) = _checked_sides(name, factor, parameter)
            sides[index] = rows, columns
            factor = row_scale * column_scale
        if not 0 < factor < math.inf:
            raise ValueError(f"factors must be positive and finite, but that of {name} is {factor}")
        numbers.append(float(factor))
    if not sides and set(numbers) <= {1}:
        return None
    return Factors(tuple(numbers), sides, _checksum(sides) if sides else None)


def _checksum(sides: dict[int, Sides]) -> str:
    """Stores hold it, so what it is must never change."""
    digest = hashlib.sha256()
    for index, pair in sides.items():
        digest.update(index.to_bytes(8, "little"))
        for side in pair:
            digest.update(side.numpy().tobytes())
    return digest.hexdigest()[:16]


def _checked_sides(name: str, pair: Any, parameter: Tensor) -> list[tuple[Tensor, float]]:
    """Each side divided by a power of two, which rounds nothing, and that power."""
    sides = [torch.as_tensor(side, dtype=torch.float64, device="cpu").detach() for side in pair]
    shapes = [list(side.shape) for side in sides]
    if len(sides) != 2 or not parameter.numel() or shapes != [[size] for size in parameter.shape]:
        raise ValueError(
            "a pair of factors has one for each row of a matrix and one for each column, but that "
            f"of {name} has the shapes {shapes}, and the parameter has {list(parameter.shape)}"
        )
    if not all(side.isfinite().all() and (side > 0).all() for side in sides):
        raise ValueError(f"factors must be positive and finite, but not all of {name}'s are")
    scales = [math.ldexp(1, math.frexp(float(side.max()))[1]) for side in sides]
    return [(side / scale, scale) for side, scale in zip(sides, scales, strict=True)]
