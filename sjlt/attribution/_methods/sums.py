"""The running sum of one layer's sketch, or of the whole model's."""

import torch
from torch import Tensor

from sjlt._core.matrix import Matrix

# Terms wait until they hold this share of a formed piece, so that one launch handles many of them.
WAITING_SHARE = 1 / 12
MIN_WAITING_BYTES = 2**23


def as_rows(values: Tensor) -> Tensor:
    return values if values.dim() == 2 else values.reshape(len(values), -1)


class LayerSum:
    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes  # of a gradient that is formed at once
        self._max_waiting = max(MIN_WAITING_BYTES, int(max_bytes * WAITING_SHARE))
        self._terms: list[Tensor] = []
        # The pieces that wait for their projection share a seed and a device.
        self._matrix: Matrix | None = None
        self._pieces: list[Tensor] = []
        self._offsets: list[int] = []
        self._piece_bytes = 0

    def add(self, sketch: Tensor) -> None:
        self._terms.append(sketch)
        if len(self._terms) * sketch.nbytes > self._max_waiting:
            self._add_terms()

    def add_projection(self, matrix: Matrix, values: Tensor) -> None:
        """Adds the projection of (samples, ...) values, flattened."""
        if values.nbytes > self._max_waiting:  # the small pieces go on waiting
            return self.add(matrix.project(as_rows(values), 1, True))
        if self._matrix and (
            self._matrix.seed != matrix.seed or self._pieces[0].device != values.device
        ):
            self.project_pieces()
        self._matrix = matrix
        self._pieces.append(values)
        self._offsets.append(matrix.offset)
        self._piece_bytes += values.nbytes
        if self._piece_bytes > self._max_waiting:
            self.project_pieces()

    def project_pieces(self) -> None:
        if self._matrix:
            if len(self._pieces) == 1:  # this call takes the host a third of the time
                sketch = self._matrix.project(as_rows(self._pieces[0]), 1, True)
            else:
                k, c, seed, *_ = self._matrix
                sketch = Matrix(k, c, seed).project_pieces(self._pieces, self._offsets)
            self._matrix, self._pieces, self._offsets, self._piece_bytes = None, [], [], 0
            self.add(sketch)

    def result(self) -> Tensor | None:
        self.project_pieces()
        self._add_terms()
        return self._terms[0] if self._terms else None

    def _add_terms(self) -> None:
        if len(self._terms) > 1:
            device = self._terms[0].device
            terms = [term if term.device == device else term.to(device) for term in self._terms]
            self._terms = [torch.stack(terms).sum(0) if terms[2:] else terms[0] + terms[1]]
