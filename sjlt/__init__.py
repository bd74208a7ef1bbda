"""Sparse random projection (the sparse Johnson-Lindenstrauss transform) for PyTorch."""

from sjlt._functional import project, transpose
from sjlt._info import CUDA_AVAILABLE, EXTENSION_AVAILABLE, get_cuda_info
from sjlt._module import SJLTProjection

__version__ = "0.2.0"

__all__ = [
    "CUDA_AVAILABLE",
    "EXTENSION_AVAILABLE",
    "SJLTProjection",
    "get_cuda_info",
    "project",
    "transpose",
]
