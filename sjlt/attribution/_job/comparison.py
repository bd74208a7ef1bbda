"""Judges rows that were sketched again against their records: is the difference only rounding?

Rounding moves each row a little, in a direction of its own. A change moves most rows further, or a
few rows much further than the others, or all rows the same way.
"""

from pathlib import Path
from typing import NamedTuple

import numpy
import torch

from sjlt.attribution._job.outlines import differ_by_rounding
from sjlt.attribution._store.manifest import DTYPES, Manifest
from sjlt.attribution._store.shards import RECORD, Array

OUTLIER_FACTOR = 4  # times the typical error
STANDARD_ERRORS = 5
MIN_DISTINCT_ROWS = 8  # to tell a shift from scatter
# Rounding also has a part that all rows share, as they share some of the computation.
SHARED_ROUNDING = 0.5  # of the scatter, at most
TF32_SHIFT = 1e-3  # of a sum of products, if the factors are rounded toward zero


class Limits(NamedTuple):
    """The relative errors that rounding explains."""

    single: float  # of one row
    typical: float
    steady: float  # that all rows share


def limits_for(manifest: Manifest, tolerance: float, is_same_device: bool) -> Limits:
    """`tolerance` is for two passes over one batch."""
    limits = Limits(tolerance, tolerance, max(tolerance / 16, 1e-6))
    if not is_same_device:
        # One may compute float32 as TF32. In 16 bits, some ReLUs and routers decide otherwise.
        limits = Limits(max(0.2, 5 * tolerance), 0.2, 0.01)
    if manifest.format < 3:  # whose convolutions were summed without TF32
        limits = limits._replace(steady=max(limits.steady, min(tolerance, TF32_SHIFT)))
    if manifest.format == 1:  # whose sums come from the rounded rows
        rounding = 4 * torch.finfo(DTYPES[manifest.dtype]).eps
        limits = Limits(*(max(limit, rounding) for limit in limits))
    return limits


class Replayed(NamedTuple):
    """One batch."""

    rows: list[int]
    records: Array
    norms: Array  # of the sketches


class Comparison:
    """It leaves out rows whose samples were drawn otherwise."""

    def __init__(self, results: list[Replayed], stored_rows: Array, stored_records: Array) -> None:
        """The stored rows must rise, and include the replayed ones."""
        rows = numpy.array([row for result in results for row in result.rows], int)
        found = numpy.concatenate([numpy.empty(0, RECORD), *(each.records for each in results)])
        norms = numpy.concatenate([numpy.empty(0), *(each.norms for each in results)])
        wanted = stored_records[stored_rows.searchsorted(rows)]
        are_alike = _are_alike(found, wanted)
        self.rows = rows[are_alike]
        new = found["sums"][are_alike].astype(float)
        old = wanted["sums"][are_alike].astype(float)
        is_finite = numpy.isfinite(new).all(1)
        was_finite = numpy.isfinite(old).all(1)
        both = is_finite & was_finite

        # Divide by at least the mean norm, as a gradient near zero has a large relative error.
        norms = norms[are_alike][both, None]
        scales = numpy.maximum(norms, _trimmed_mean(norms) or 1e-100)
        moves = (new[both] - old[both]) / scales
        self._errors = numpy.where(is_finite == was_finite, 0.0, numpy.inf)
        self._errors[both] = numpy.hypot.reduce(moves, axis=1)
        # Copies of one sample round alike, which is no shift.
        _, distinct = numpy.unique(old[both], axis=0, return_index=True)
        self._before = (old[both] / scales)[distinct]
        self._moves = moves[distinct]
        self.typical_error = float(numpy.median(self._errors)) if len(self.rows) else 0.0

    def rows_beyond(self, allowed: float) -> list[int]:
        """The worst come first."""
        order = numpy.argsort(-self._errors, kind="stable")
        return [int(self.rows[place]) for place in order if self._errors[place] > allowed]

    def _outliers(self, limits: Limits) -> list[int]:
        return self.rows_beyond(max(limits.single, OUTLIER_FACTOR * self.typical_error))

    def is_surely_unchanged(self, limits: Limits) -> bool:
        if self.typical_error > limits.typical or self.rows_beyond(limits.single):
            return False
        return all(shift.size <= limits.steady for shift in self._shifts())

    def change(self, limits: Limits, folder: Path) -> str:
        """In words, if rounding cannot explain the differences."""
        count = len(self.rows)
        outliers = self._outliers(limits)
        if self.typical_error > limits.typical:
            return (
                f"the rows of {folder} differ by {self.typical_error:.1%} when {count} of them are "
                "sketched again"
            )
        if outliers:
            return (
                f"row {outliers[0]} of {folder} differs by {self._errors.max():.1%} when it is "
                f"sketched again, and {len(outliers)} of {count} such rows differ"
            )
        for size, scatter in self._shifts():
            chance = STANDARD_ERRORS * scatter / len(self._moves) ** 0.5
            if size > max(limits.steady, chance, SHARED_ROUNDING * scatter):
                return (
                    f"the rows of {folder} all shift by about {size:.2%} when {count} of them are "
                    "sketched again"
                )
        return ""

    def _shifts(self) -> list["_Shift"]:
        """The best fits of a common factor, and of a common term."""
        squares = numpy.square(self._before).sum()
        if len(self._moves) < MIN_DISTINCT_ROWS:
            return []
        factor = (self._moves * self._before).sum() / squares
        left_by_factor = numpy.square(self._moves - factor * self._before).sum() / squares
        term = self._moves.mean(0)
        left_by_term = numpy.square(self._moves - term).sum(1).mean()
        return [
            _Shift(abs(factor), left_by_factor**0.5),
            _Shift(numpy.hypot.reduce(term), left_by_term**0.5),
        ]


def between_rounds(first: list[Replayed], second: list[Replayed]) -> Comparison:
    """For the same batches, sketched twice."""
    records = numpy.concatenate([result.records for result in first])
    rows = numpy.concatenate([result.rows for result in first])
    order = rows.argsort()
    return Comparison(second, rows[order], records[order])


class _Shift(NamedTuple):
    size: float
    scatter: float  # of the rows around it


def _are_alike(found: Array, wanted: Array) -> Array:
    lack_digests = ~wanted["digest"].any(1)  # as in format 1
    are_equal = (found["digest"] == wanted["digest"]).all(1)
    are_close = differ_by_rounding(found["outline"], wanted["outline"])
    are_alike: Array = lack_digests | are_equal | are_close
    return are_alike


def _trimmed_mean(norms: Array) -> float:
    """Without the largest hundredth, as one huge gradient would hide all changes."""
    kept = numpy.sort(norms, None)[: len(norms) - len(norms) // 100]
    return float(kept.mean()) if len(kept) else 0.0
