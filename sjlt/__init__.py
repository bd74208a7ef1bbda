"""Sparse random projection (the sparse Johnson-Lindenstrauss transform) for PyTorch."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from sjlt import attribution, linalg
from sjlt._backend.info import CUDA_AVAILABLE, EXTENSION_AVAILABLE, get_cuda_info
from sjlt._core.sizing import proj_dim_for
from sjlt._modules.functional import project, transpose
from sjlt._modules.grass import FactGraSSProjection, GraSSProjection
from sjlt._modules.projection import SJLTProjection
from sjlt._sparse.sampled import sampled_matmul

__version__ = "0.5.0"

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

# A pickle names a function by its module. Naming "sjlt" lets the function move between files.
for _function in (get_cuda_info, proj_dim_for, project, sampled_matmul, transpose):
    _function.__module__ = __name__
# Pickles of release 0.2.0 name these modules instead.
for _name in ("_functional", "_info", "_sampled", "_sizing"):
    _sys.modules[f"{__name__}.{_name}"] = _sys.modules[__name__]

# Hidden from type checkers, which would otherwise accept every misspelt name.
if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "sklearn":  # scikit-learn is optional, and slow to import
            return _importlib.import_module("sjlt.sklearn")
        raise AttributeError(f"module 'sjlt' has no attribute {name!r}")
