"""Looks into a call of a PyTorch function, and makes it again with other tensors."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def name_of(func: Any) -> str:
    """That of a property, for its getter or setter."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return name_of(func.__self__)
    return name


def operands_of(func: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors whose values a call reads or writes."""
    if func is Tensor.to or func is Tensor.type_as:  # any other only gives a dtype
        return [args[0]]
    if kwargs:
        args = (*args, *kwargs.values())
    return tensors_in(args)


def tensors_in(args: Args) -> list[Tensor]:
    found = []
    for arg in args:
        if isinstance(arg, Tensor):
            found.append(arg)
        elif type(arg) in (list, tuple):
            found += [item for item in arg if isinstance(item, Tensor)]
    return found


def call_with(func: Any, args: Args, kwargs: Kwargs, old: list[Any], new: list[Any]) -> Any:
    """Calls `func` with the new tensors in place of the old ones."""
    new_args = _replaced(args, old, new)
    if not kwargs:
        return func(*new_args)
    new_values = _replaced(kwargs.values(), old, new)
    return func(*new_args, **dict(zip(kwargs, new_values, strict=True)))


def _replaced(args: Iterable[Any], old: list[Tensor], new: list[Tensor]) -> list[Any]:
    result = []
    for arg in args:
        if type(arg) in (list, tuple):
            arg = type(arg)(_replaced(arg, old, new))
        elif isinstance(arg, Tensor):
            for place, tensor in enumerate(old):
                if arg is tensor:
                    arg = new[place]
                    break
        result.append(arg)
    return result


def changes_in_place(name: str, args: Args, kwargs: Kwargs, result: Any) -> bool:
    """Whether the call changed its first argument or `out`, or lets the user do so unseen."""
    if name in ("__setitem__", "data") or kwargs.get("out") is not None:
        return True
    # A positional True may be `inplace`.
    may_be_in_place = (
        name.endswith("_") or kwargs.get("inplace") or any([arg is True for arg in args])
    )
    return bool(may_be_in_place) and isinstance(result, Tensor) and result is args[0]
