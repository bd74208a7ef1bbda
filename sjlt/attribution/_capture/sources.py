"""Where a tensor came from, if all samples may share it: a parameter, or a short recipe.

A tensor that all samples share gets the sum of their gradients. Its recipe lets us compute it again
for each sample, at the point where the model broadcasts it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sjlt.attribution._capture.calls import Call
from sjlt.attribution._torch_private import version_of

# Recipes keep their inputs alive, so they must not follow a model through all its layers.
MAX_DEPTH = 16
CASTS = ("to", "type_as", "float", "double", "half", "bfloat16", "contiguous")
# Calls that are random or update an observer cannot run again.
ONCE = ("rand", "dropout", "bernoulli", "multinomial", "gumbel", "rrelu", "normal_", "quant")


class Parameter:
    has_tap = False

    def __init__(self, index: int, shrunk_shape: tuple[int, ...], key: Tensor | None) -> None:
        self.index, self.shrunk_shape = index, shrunk_shape
        # Compiled code passes this on. Reading `index` would compile each layer separately.
        self.key = key
        self.changes = 0  # through `.data`, which the tensor's version does not count

    def describes(self, tensor: Tensor) -> bool:
        return True

    def spoil(self) -> None:
        if not is_compiling():
            self.changes += 1


class Recipe:
    key = None

    def __init__(
        self,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list["Tracked"],
        output: int | None = None,  # which one, if there are several
        call: Call | None = None,  # if the operation has a rule, and so a tap
    ) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.inputs, self.output, self.call = inputs, output, call
        self.earlier = [source for _, source in inputs if isinstance(source, Recipe)]
        self.depth: int = 1 + max([0] + [each.depth for each in self.earlier])
        self.has_tap: bool = call is not None or any([each.has_tap for each in self.earlier])
        self.is_stale = False
        self.version: int | None = None
        self._versions = None if is_compiling() else self._input_versions()

    def run(self, *values: Tensor) -> Tensor:
        """The operation, with these values in place of the tracked inputs."""
        old = [tensor for tensor, _ in self.inputs]
        result: Any = call_with(self.func, self.args, self.kwargs, old, list(values))
        output: Tensor = result if self.output is None else result[self.output]
        return output

    def describes(self, tensor: Tensor) -> bool:
        """Not after a change in place. The compiler has no versions, and relies on `spoil`."""
        has_version = self.version is not None and not is_compiling()
        return self.is_fresh() and not (has_version and self.version != version_of(tensor))

    def __reduce__(self) -> tuple[Any, ...]:
        """A model may keep a tensor that holds a recipe, which is no part of its pickle."""
        return type(None), ()

    def is_fresh(self) -> bool:
        if self._versions and not is_compiling() and self._versions != self._input_versions():
            return False
        return not self.is_stale and all([each.is_fresh() for each in self.earlier])

    def _input_versions(self) -> list[int]:
        """With the state of autocast, as running it again must give the same value."""
        changes = [source.changes for _, source in self.inputs if isinstance(source, Parameter)]
        changes.append(torch.is_autocast_enabled(self.inputs[0][0].device.type))
        return changes + [version_of(each) for each in tensors_in(self.args, self.kwargs)]

    def spoil(self) -> None:
        """After a change in place, which also reaches whatever the tensor is a view of."""
        self.is_stale = True
        for each in self.earlier:
            each.spoil()


Source = Parameter | Recipe
Tracked = tuple[Tensor, Source]


def find(tracked: list[Tracked], tensor: Tensor | None) -> Tracked | None:
    for each in tracked:
        if each[0] is tensor:
            return each
    return None


def mapped(function: Callable[..., Tensor], sizes: tuple[int, ...]) -> Callable[..., Tensor]:
    for _ in sizes:
        function = torch.vmap(function)
    return function


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(arg, Tensor):
            found.append(arg)
        elif type(arg) in (list, tuple):
            found += [each for each in arg if isinstance(each, Tensor)]
    return found


def call_with(func: Any, args: Any, kwargs: dict[str, Any], old: list[Any], new: list[Any]) -> Any:
    """Calls `func` with the new tensors in place of the old ones."""
    named = {name: _replaced(arg, old, new) for name, arg in kwargs.items()}
    return func(*_replaced(args, old, new), **named)


def _replaced(arg: Any, old: list[Tensor], new: list[Tensor]) -> Any:
    if type(arg) in (list, tuple):
        return type(arg)([_replaced(each, old, new) for each in arg])
    if isinstance(arg, Tensor):
        for before, after in zip(old, new, strict=True):
            if arg is before:
                return after
    return arg


def name_of(func: Any) -> str:
    """That of a property, for its getter or setter."""
    name: str = getattr(func, "__name__", "")
    return name_of(func.__self__) if name in ("__get__", "__set__") else name


def as_parameter(tracked: Tracked) -> tuple[Tracked, bool, int | None] | None:
    """The parameter, if it was only cast, transposed, or taken from a stack of matrices.

    It comes with whether it was transposed, and the place in the stack.
    """
    source = tracked[1]
    if isinstance(source, Parameter):
        return tracked, False, None
    name, (before, _), rest = name_of(source.func), source.inputs[0], source.args[1:]
    if len(source.inputs) > 1 or source.args[0] is not before:
        return None
    if (earlier := as_parameter(source.inputs[0])) is None or name in CASTS:
        return earlier
    parameter, is_transposed, place = earlier
    dims = before.dim()
    swapped = sorted([each % dims for each in rest]) if name == "transpose" and dims else None
    is_matrix_transpose = name == "mT" or (name in ("T", "t") and dims == 2)
    if is_matrix_transpose or swapped == [dims - 2, dims - 1]:
        return parameter, not is_transposed, place
    if name == "__getitem__" and (dims, tracked[0].dim()) == (3, 2) and not is_compiling():
        is_number = type(rest[0]) is int or (isinstance(rest[0], Tensor) and not rest[0].dim())
        return (parameter, is_transposed, int(rest[0]) % len(before)) if is_number else None
    return None


def without_casts(tracked: Tracked, rule: tuple[Any, ...]) -> tuple[Tracked, tuple[Any, ...]]:
    """The parameter behind a weight, if it is as good as that, and the rule that then applies."""
    parameter, is_transposed, place = as_parameter(tracked) or (tracked, False, None)
    if not is_transposed and place is None:
        return parameter, rule
    if rule[0] not in ("Linear", "Experts"):
        return tracked, rule
    dim = 1 - rule[1] if is_transposed else rule[1]
    return parameter, (rule[0], dim) if place is None else ("OneExpert", dim, place)


def changes_in_place(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> bool:
    """Whether the call changed its first argument, or lets the user do so unseen."""
    if name in ("__setitem__", "data") or kwargs.get("out") is not None:
        return True
    says_so = name.endswith("_") or kwargs.get("inplace") or any([arg is True for arg in args])
    return bool(says_so) and isinstance(result, Tensor) and result is args[0]
