"""Checks of arguments, with messages that give the offending and the expected value."""

import operator
from typing import Any, SupportsIndex, TypeGuard

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_PROJ_DIM = 2**31 - 1
MAX_INT64 = 2**63 - 1
_SKLEARN_HINT = (
    ". For NumPy arrays, SciPy matrices, data frames and lists of numbers, use "
    "sjlt.sklearn.SJLTRandomProjection."
)


def integer(name: str, value: Any) -> int:
    """Takes Python, NumPy and symbolic integers, but neither a float nor a bool."""
    # Return these as they are, since operator.index makes torch.compile specialise on the value.
    if type(value) is int or isinstance(value, torch.SymInt):
        return value  # type: ignore[return-value]
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, but is {value!r} ({type(value).__name__})")


def in_range(name: str, value: SupportsIndex, low: int, high: int = MAX_INT64) -> int:
    number = value if type(value) is int else integer(name, value)
    if number < low:
        raise ValueError(f"{name} must be at least {low}, but is {number}")
    if number > high:
        raise ValueError(f"{name} must be at most {high}, but is {number}")
    return number


def matrix_sizes(d: SupportsIndex, k: SupportsIndex, c: SupportsIndex) -> tuple[int, int, int]:
    d = in_range("original_dim", d, 1)
    k = in_range("proj_dim", k, 1, MAX_PROJ_DIM)
    c = in_range("c", c, 1)
    if c > k:
        raise ValueError(f"c must be at most proj_dim ({k}), but is {c}")
    return d, k, c


def column_offset(offset: SupportsIndex, d: int) -> int:
    offset = in_range("offset", offset, 0)
    if offset > MAX_INT64 - (d - 1):
        raise ValueError(f"columns must stay below 2**63, but {d} start at offset {offset}")
    return offset


def signed_seed(seed: SupportsIndex) -> int:
    """The seed modulo 2**64, as the int64 with the same bits."""
    number = integer("seed", seed)
    if number > MAX_INT64 or number < -MAX_INT64:
        if number >= 2**64:
            raise ValueError(f"seed must be below 2**64, but is {number}")
        return (number + 2**63) % 2**64 - 2**63
    return number


def given_or_drawn_seed(seed: SupportsIndex | None) -> int:
    if seed is None:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_(-(2**63), None))
    return signed_seed(seed)


def is_dense(tensor: Tensor) -> bool:
    """Whether it is neither sparse nor nested."""
    if is_dynamo_compiling() and type(tensor) is Tensor:
        # torch.compile refuses to read the layout in a backward pass, so call a method instead.
        # On a sparse tensor that breaks the graph, and this function then runs uncompiled.
        tensor.dim()
        return True
    return tensor.layout is torch.strided and not tensor.is_nested


def is_sparse(tensor: Any) -> TypeGuard[Tensor]:
    return isinstance(tensor, Tensor) and not is_dense(tensor) and not tensor.is_nested


def is_plain_dense(tensor: Any) -> TypeGuard[Tensor]:
    """A quick test for a dense float tensor that is no subclass. It may be a scalar."""
    return (
        type(tensor) is Tensor
        and tensor.dtype in DTYPES
        # is_dense, inlined to save a call.
        and (is_dynamo_compiling() or (tensor.layout is torch.strided and not tensor.is_nested))
    )


def is_distributed(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def input_width(width: int, name: str, wanted: int) -> None:
    if width != wanted:
        raise ValueError(f"the input's width must be {name} ({wanted}), but is {width}")


def float_dtype(name: str, dtype: Any) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, but is {dtype}")


def dense_input(name: str, tensor: Any, dim: SupportsIndex) -> int:
    """Checks a tensor to be projected or transposed, and returns `dim` as an int."""
    if not isinstance(tensor, Tensor):
        is_data = name.startswith("x") and (hasattr(tensor, "shape") or isinstance(tensor, list))
        hint = _SKLEARN_HINT if is_data else ""
        raise TypeError(f"{name} must be a torch.Tensor, but is {type(tensor).__name__}{hint}")
    float_dtype(name, tensor.dtype)
    if not is_dense(tensor):
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, but is {kind}")
    return dimension(name, tensor, dim)


def dimension(name: str, tensor: Tensor, dim: SupportsIndex) -> int:
    if type(dim) is not int:
        dim = integer("dim", dim)
    rank = tensor.dim()
    if rank == 0:
        raise ValueError(f"{name} must have at least one dimension, but is a scalar")
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be from {-rank} to {rank - 1} for {name}, but is {dim}")
    return dim


def axis_of_width(name: str, tensor: Tensor, dim: Any, width_name: str, width: int) -> int:
    """`dimension` and `input_width` in one step, which saves a small call some time."""
    shape = tensor.shape
    if type(dim) is not int or not -len(shape) <= dim < len(shape) or shape[dim] != width:
        dim = dimension(name, tensor, dim)
        input_width(shape[dim], width_name, width)
    return dim  # type: ignore[no-any-return]


def indices_below(name: str, indices: Tensor, size: int) -> None:
    if indices.is_meta or not indices.numel():
        return
    lowest, highest = indices.aminmax()
    for index in (int(lowest), int(highest)):
        if not 0 <= index < size:
            raise IndexError(f"{name} must lie in [0, {size}), but holds {index}")


def table_rows(indices: Tensor, k: int) -> None:
    indices_below("rand_indices", indices, k)
