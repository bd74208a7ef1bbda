"""The running sum of one layer's sketch, or of the whole model's."""

import torch
from torch import Tensor

from sjlt._backend.operators import result_dtype
from sjlt._core.matrix import Matrix
from sjlt._core.outer import project_outer

# Terms wait until they hold this share of a formed piece, so that one launch handles many of them.
WAITING_SHARE = 1 / 12
MIN_WAITING_BYTES = 2**23


def as_rows(values: Tensor) -> Tensor:
    return values if values.dim() == 2 else values.reshape(len(values), -1)


def scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values.to(result_dtype(values, True)) * scale


class LayerSum:
    """Adds each term as it comes. A sum owns its terms, and may write to them."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes  # of a gradient that is formed at once
        self._total: Tensor | None = None

    def add(self, sketch: Tensor) -> None:
        if self._total is None:
            self._total = sketch
        else:
            self._total = self._total + sketch.to(self._total.device)

    def add_projection(self, matrix: Matrix, values: Tensor) -> None:
        """Adds the projection of (samples, ...) values, flattened."""
        self.add(matrix.project(as_rows(values), 1, True))

    def add_outer(self, matrix: Matrix, rows: Tensor, columns: Tensor, factor: float = 1) -> None:
        """Adds the projection of a product for which `can_project_outer` holds."""
        latest = self._latest_term()
        sums = project_outer(matrix, rows, columns, factor, latest)
        if sums is not latest:
            self.add(sums)

    def times(self, factor: float) -> "LayerSum":
        """Takes terms for this sum that count `factor` times."""
        return self if factor == 1 else ScaledSum(self, factor)

    def result(self) -> Tensor | None:
        return self._total

    def _latest_term(self) -> Tensor | None:
        return self._total


class ScaledSum(LayerSum):
    """Multiplies each term by a factor, in at least float32, and adds it to another sum."""

    def __init__(self, total: LayerSum, factor: float) -> None:
        super().__init__(total.max_bytes)
        self._target = total
        self._factor = factor

    def add(self, sketch: Tensor) -> None:
        self._target.add(scaled(sketch, self._factor))

    def add_projection(self, matrix: Matrix, values: Tensor) -> None:
        if values.shape[1:].numel() > matrix.k:  # the shorter of the two is scaled
            super().add_projection(matrix, values)
        else:
            self._target.add_projection(matrix, scaled(values, self._factor))

    def add_outer(self, matrix: Matrix, rows: Tensor, columns: Tensor, factor: float = 1) -> None:
        self._target.add_outer(matrix, rows, columns, factor * self._factor)


class WaitingSum(LayerSum):
    """Lets small terms wait for each other, which saves the host most of its calls."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self._max_waiting = max(MIN_WAITING_BYTES, int(max_bytes * WAITING_SHARE))
        self._terms: list[Tensor] = []
        # The pieces that wait for their projection share a seed and a device.
        self._matrices: list[Matrix] = []
        self._pieces: list[Tensor] = []
        self._piece_bytes = 0

    def add(self, sketch: Tensor) -> None:
        self._terms.append(sketch)
        if len(self._terms) * sketch.nbytes > self._max_waiting:
            self._add_terms()

    def add_projection(self, matrix: Matrix, values: Tensor) -> None:
        if values.nbytes > self._max_waiting:  # the small pieces go on waiting
            super().add_projection(matrix, values)
            return
        if self._pieces and (
            self._matrices[0].seed != matrix.seed or self._pieces[0].device != values.device
        ):
            self._project_pieces()
        self._matrices.append(matrix)
        self._pieces.append(values)
        self._piece_bytes += values.nbytes
        if self._piece_bytes > self._max_waiting:
            self._project_pieces()

    def result(self) -> Tensor | None:
        self._project_pieces()
        self._add_terms()
        return self._terms[0] if self._terms else None

    def _latest_term(self) -> Tensor | None:
        return self._terms[-1] if self._terms else None

    def _project_pieces(self) -> None:
        if not self._pieces:
            return
        first = self._matrices[0]
        if len(self._pieces) == 1:  # this call takes the host a third of the time
            sketch = first.project(as_rows(self._pieces[0]), 1, True)
        else:
            offsets = [matrix.offset for matrix in self._matrices]
            sketch = Matrix(first.k, first.c, first.seed).project_pieces(self._pieces, offsets)
        self._matrices = []
        self._pieces = []
        self._piece_bytes = 0
        self.add(sketch)

    def _add_terms(self) -> None:
        if len(self._terms) < 2:
            return
        device = self._terms[0].device
        terms = [term if term.device == device else term.to(device) for term in self._terms]
        total = terms[0] + terms[1] if len(terms) == 2 else torch.stack(terms).sum(0)
        self._terms = [total]
