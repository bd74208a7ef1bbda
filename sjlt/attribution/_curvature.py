"""`Curvature`: H's leading directions, fitted once for any number of searches."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt.attribution._description import Origin, check_comparable
from sjlt.attribution._score_arguments import (
    Fitted,
    Sketches,
    resolved_device,
    source_origin,
    table_of,
)
from sjlt.attribution._scoring import spectrum_file
from sjlt.attribution._scoring.spectrum_fit import DIRECTIONS, SpectraFit
from sjlt.attribution._sketch_store import SketchStore, as_source
from sjlt.attribution._store.files import local_path


class Curvature(Fitted):
    """The leading directions of H, the mean of g gᵀ over some sketches g. Pass it as `curvature=`.

    It reads the sketches once, in memory that does not grow with their number, and does not keep
    them. A sketch with a NaN or an infinity is left out.

    Args:
        sketches: (rows, k), a dict of those by layer, a store, or an iterable of any of these.
        directions: the most to keep for each layer. The other eigenvalues become their mean.
        device: where to compute. By default that of the first sketches.
    """

    def __init__(
        self,
        sketches: Sketches | SketchStore | Iterable[Sketches | SketchStore],
        *,
        directions: SupportsIndex = DIRECTIONS,
        device: torch.device | str | int | None = None,
    ) -> None:
        directions = _checks.in_range("directions", directions, 1)
        fit = None
        origin = None
        rows = 0
        for number, source in enumerate(map(as_source, _batches(sketches))):
            table = table_of("sketches", source)
            if fit is None:
                fit = SpectraFit(table.widths, directions, resolved_device(device, table.like))
            if table.widths != fit.widths:
                raise ValueError(
                    f"all batches must have the same layers and k, but batch {number} has "
                    f"{_shown(table.widths)}, and the first has {_shown(fit.widths)}"
                )
            origin = origin or source_origin(source)
            _check_alike(number, source_origin(source), origin)
            fit.add(table)
            rows += table.samples
        if fit is None or not rows:
            raise ValueError("sketches must hold at least one sketch, but is empty")
        super().__init__(fit.finish(), origin and _with_ready_checksums(origin))

    def __repr__(self) -> str:
        layers = self.spectra.layers.values()
        directions = max(len(layer.values) for layer in layers)
        shown = _shown(self.spectra.widths)
        return f"Curvature(rows={self.spectra.samples}, directions={directions}, {shown})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file, whole or not at all."""
        spectrum_file.write(local_path(path), self.spectra, self.origin and self.origin._asdict())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Curvature":
        """Runs no code from the file. A damaged one is an error."""
        with torch.inference_mode(False):
            spectra, origin = spectrum_file.read(local_path(path))
        loaded = cls.__new__(cls)
        Fitted.__init__(loaded, spectra, origin and Origin(**origin))
        return loaded


def _batches(sketches: Any) -> Iterator[Any]:
    is_one = isinstance(sketches, (Tensor, Mapping, SketchStore, str))
    return iter(sketches if isinstance(sketches, Iterable) and not is_one else [sketches])


def _check_alike(number: int, origin: Origin | None, earlier: Origin | None) -> None:
    try:
        check_comparable("batch", origin, earlier)
    except ValueError as error:
        raise ValueError(
            "all batches must come from the same settings and weights, but batch "
            f"{number} differs from those before it. To mix them on purpose, pass clones"
        ) from error


def _with_ready_checksums(origin: Origin) -> Origin:
    return origin._replace(weights=dict(origin.weights))


def _shown(widths: dict[str, int]) -> str:
    return f"k={widths['']}" if list(widths) == [""] else f"k={widths}"
