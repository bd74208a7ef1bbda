"""A projector for the traker package."""

import math
from typing import SupportsIndex

from torch import Tensor

from sjlt import _checks
from sjlt._core import masks as _masks
from sjlt._core.matrix import Matrix
from sjlt._inputs import readers as _inputs
from sjlt._inputs.lists import TensorList


class TRAKProjector:
    """Pass it as `TRAKer(projector=...)`. Each `model_id` gets a matrix of its own.

    TRAK expects a dense matrix of ±1, which multiplies norms by √proj_dim. So this one does too.
    """

    def __init__(
        self, proj_dim: SupportsIndex, c: SupportsIndex = 1, *, seed: SupportsIndex = 0
    ) -> None:
        _, self.proj_dim, self._c = _checks.matrix_sizes(1, proj_dim, c)
        self._seed = _checks.signed_seed(seed)
        # TRAK saves this, and refuses to add to a store that was made with another.
        self.proj_type = f"sjlt(c={self._c}, seed={self._seed % 2**64})"

    def project(self, grads: Tensor | TensorList, model_id: SupportsIndex) -> Tensor:
        """Takes (batch, d) or a dict of (batch, ...) tensors. The result is at least float32."""
        model_id = _checks.in_range("model_id", model_id, 0, 2**62)
        matrix = Matrix(self.proj_dim, self._c, _masks.derived_seed(self._seed, model_id))
        sums = _inputs.read(grads, -1, None).project(matrix, True)
        return sums * math.sqrt(self.proj_dim)

    def free_memory(self) -> None:
        """Does nothing, as no matrix is stored."""
