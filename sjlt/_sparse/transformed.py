"""A sparse result under forward mode or a torch.func transform.

PyTorch's sparse tensors cannot hold a tangent or a transform's wrapper, but dense values can.
"""

from typing import Any

import torch
from torch import Tensor

from sjlt._backend.torch_private import is_transformed, outside_transforms
from sjlt._sparse import torch_private
from sjlt._sparse.build import coo_tensor, csr_tensor
from sjlt._sparse.pattern import Pattern

# The properties and methods that need only the pattern, as `__torch_function__` sees them.
_PATTERN_PROPERTIES = (
    "shape",
    "dtype",
    "device",
    "layout",
    "ndim",
    "is_sparse",
    "is_sparse_csr",
    "is_cuda",
    "is_cpu",
    "is_nested",
)
_PATTERN_METHODS = (
    "size",
    "dim",
    "numel",
    "_nnz",
    "is_coalesced",
    "indices",
    "_indices",
    "crow_indices",
    "col_indices",
)
_PATTERN_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in _PATTERN_PROPERTIES),
    *(getattr(Tensor, name) for name in _PATTERN_METHODS),
}


def with_values(pattern: Tensor, values: Tensor) -> Tensor:
    """A CSR or coalesced COO tensor that takes over the indices of `pattern`."""
    if not is_transformed(values):
        return _plain(pattern, values)
    with outside_transforms():
        # Fill the stand-in with NaN, so that code which bypasses the subclass fails visibly.
        pattern.values().fill_(torch.nan)
        result = torch_private.as_class(_Transformed, pattern)
    result.parts = pattern, values
    return result


def _plain(pattern: Tensor, values: Tensor) -> Tensor:
    shape = tuple(pattern.shape)
    if pattern.layout == torch.sparse_coo:
        return coo_tensor(pattern.indices().clone(), values, shape, True)
    return csr_tensor(pattern.crow_indices().clone(), pattern.col_indices().clone(), values, shape)


class _Transformed(Tensor):
    """Keeps the values beside the pattern. What would lose their derivative is refused."""

    parts: tuple[Tensor, Tensor]  # the pattern and the values

    def values(self) -> Tensor:
        _, values = self.parts
        return values

    def coalesce(self) -> Tensor:
        return self

    def to_dense(self, dtype: torch.dtype | None = None, *, masked_grad: Any = None) -> Tensor:
        pattern, values = self.parts
        with outside_transforms():
            keys = Pattern.of(pattern).keys()
        cells = values.new_zeros(pattern.numel()).index_add(0, keys, values.flatten())
        return cells.view(pattern.shape).to(dtype or values.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        pattern, values = self.parts
        return f"tensor(values={values}, size={tuple(pattern.shape)}, layout={pattern.layout})"

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls):
            tensor, *rest = args
            pattern, values = tensor.parts
            if function in _PATTERN_QUERIES:
                with outside_transforms():
                    return function(pattern, *rest, **kwargs)
            if function in (Tensor.values, Tensor.to_dense):
                method = getattr(tensor, function.__name__)
                return method(*rest, **kwargs)
            if function in (Tensor.detach, torch.detach):
                return with_values(pattern.clone(), values.detach())
            if function is torch_private.unpack_dual:
                primal, tangent = function(values, *rest, **kwargs)
                sparse_primal = _plain(pattern, primal)
                sparse_tangent = None if tangent is None else _plain(pattern, tangent)
                return sparse_primal, sparse_tangent
            name = getattr(function, "__name__", "")
            if name.endswith("_") and not name.endswith("__"):  # it would write to a copy
                raise NotImplementedError(
                    f"{name} cannot change a result of sampled_matmul that was made under forward "
                    "mode or a torch.func transform: use an operation that is not in place"
                )
        args, kwargs = torch_private.map_instances(cls, _unwrap, (args, kwargs))
        return function(*args, **kwargs)


def _unwrap(result: _Transformed) -> Tensor:
    """As an ordinary sparse tensor, which is possible only once the transform has ended."""
    pattern, values = result.parts
    if is_transformed(values):
        raise NotImplementedError(
            "PyTorch's sparse tensors carry no forward-mode derivative or torch.func "
            "transform: call values() or to_dense() on the result of sampled_matmul first"
        )
    return _plain(pattern, values)
