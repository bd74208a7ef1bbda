"""dattri's own projector, unmodified. It uses whichever package sjlt it finds."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.cases import Case


def dattri_projector(case: Case) -> tuple[Any, Callable[[Tensor], Tensor]]:
    """Its SJLTProjection, and the call that users make."""
    from dattri.func.projection import CudaProjector, ProjectionType

    projector = CudaProjector(case.d, case.k, 0, ProjectionType.sjlt, torch.device("cuda"))
    call = functools.partial(projector.project, ensemble_id=0)
    call(torch.zeros(1, case.d, device=torch.device("cuda")))  # which makes the module
    return projector.sjlt, call
