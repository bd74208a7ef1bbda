"""Sparse random projection (the sparse Johnson-Lindenstrauss transform) for PyTorch."""

from sjlt import attribution, linalg
from sjlt._functional import project, transpose
from sjlt._grass import FactGraSSProjection, GraSSProjection
from sjlt._info import CUDA_AVAILABLE, EXTENSION_AVAILABLE, get_cuda_info
from sjlt._module import SJLTProjection
from sjlt._sampled import sampled_matmul
from sjlt._sizing import proj_dim_for

__version__ = "0.2.0"

__all__ = [
    "CUDA_AVAILABLE",
    "EXTENSION_AVAILABLE",
    "FactGraSSProjection",
    "GraSSProjection",
    "SJLTProjection",
    "attribution",
    "get_cuda_info",
    "linalg",
    "proj_dim_for",
    "project",
    "sampled_matmul",
    "transpose",
]
