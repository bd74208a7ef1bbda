"""Where a tensor came from, if all samples may share it: a parameter, or a short recipe.

A tensor that all samples share gets the sum of their gradients. Its recipe lets us compute it again
for each sample, at the point where the model broadcasts it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sjlt.attribution._capture.arguments import Args, Kwargs, call_with, name_of, operands_of
from sjlt.attribution._capture.calls import Call
from sjlt.attribution._capture.rules import Place
from sjlt.attribution._torch_private import version_of

# Recipes keep their inputs alive, so they must not follow a model through all its layers.
MAX_DEPTH = 16
CASTS = ("to", "type_as", "float", "double", "half", "bfloat16", "contiguous")


class Parameter:
    has_tap = False

    def __init__(self, index: int, shrunk_shape: tuple[int, ...], key: Tensor) -> None:
        self.index = index
        self.shrunk_shape = shrunk_shape
        # Compiled code passes this on. Reading `index` would compile each layer separately.
        self.key = key
        self.changes = 0  # through `.data`, which the tensor's version does not count

    def describes(self, tensor: Tensor) -> bool:
        return True

    def spoil(self) -> None:
        if not is_compiling():
            self.changes += 1


class Recipe:
    """A call whose inputs all have sources, or need no gradient."""

    key = None

    def __init__(
        self,
        func: Any,
        args: Args,
        kwargs: Kwargs,
        inputs: list["Tracked"],
        output: int | None = None,  # which one, if there are several
        call: Call | None = None,  # if the operation has a rule, and so a tap
    ) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.inputs = inputs
        self.output = output
        self.call = call
        self.depth: int = 1
        self.has_tap: bool = call is not None
        # Each recipe that leads to this one, once, although many paths may lead there.
        self.ancestors: dict[Recipe, None] = {}
        for _, source in inputs:
            if isinstance(source, Recipe):
                self.depth = max(self.depth, source.depth + 1)
                self.has_tap = self.has_tap or source.has_tap
                self.ancestors.update(source.ancestors)
                self.ancestors[source] = None
        self.is_spoilt = False
        # The compiler has no versions, and relies on `spoil`.
        self._input_versions = None if is_compiling() else self._current_input_versions()
        self._output_version: int | None = None
        self._autocast = None if is_compiling() else self._current_autocast()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model may keep a tensor that holds a recipe, which is no part of its pickle."""
        return type(None), ()

    def note_output(self, output: Tensor) -> None:
        if not is_compiling():
            self._output_version = version_of(output)

    def run(self, *values: Tensor) -> Tensor:
        """The operation, with these values in place of the tracked inputs."""
        old = [tracked.tensor for tracked in self.inputs]
        if self._autocast is None or self._autocast == self._current_autocast():
            result: Any = call_with(self.func, self.args, self.kwargs, old, list(values))
        else:  # it must give the same value
            with torch.autocast(*self._autocast):
                result = call_with(self.func, self.args, self.kwargs, old, list(values))
        output: Tensor = result if self.output is None else result[self.output]
        return output

    def describes(self, tensor: Tensor) -> bool:
        """Not after a change in place, to the tensor or to anything that it came from."""
        has_version = not is_compiling() and self._output_version is not None
        if has_version and self._output_version != version_of(tensor):
            return False
        return all([recipe.is_fresh() for recipe in [self, *self.ancestors]])

    def is_fresh(self) -> bool:
        if self.is_spoilt:
            return False
        if is_compiling() or self._input_versions is None:
            return True
        # A call with a tap is made again under the autocast of that time.
        if self.call is not None and self._autocast != self._current_autocast():
            return False
        return self._input_versions == self._current_input_versions()

    def spoil(self) -> None:
        """After a change in place, which also reaches whatever the tensor is a view of."""
        for recipe in [self, *self.ancestors]:
            recipe.is_spoilt = True

    def _current_input_versions(self) -> list[int]:
        versions = [version_of(each) for each in operands_of(self.func, self.args, self.kwargs)]
        for _, source in self.inputs:
            if isinstance(source, Parameter):
                versions.append(source.changes)
        return versions

    def _current_autocast(self) -> tuple[str, torch.dtype, bool]:
        kind = self.inputs[0].tensor.device.type
        return kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)


Source = Parameter | Recipe


class Tracked(NamedTuple):
    tensor: Tensor
    source: Source


def find(candidates: list[Tracked], tensor: Tensor | None) -> Tracked | None:
    for tracked in candidates:
        if tracked.tensor is tensor:
            return tracked
    return None


class View(NamedTuple):
    """A tensor that was only cast, transposed, or taken from a stack of matrices."""

    root: Tracked
    is_transposed: bool
    place: Place


def as_view(tracked: Tracked) -> View:
    """If the tensor is no such view of another, it is its own root."""
    tensor, source = tracked
    itself = View(tracked, False, None)
    if isinstance(source, Parameter):
        return itself
    before = source.inputs[0].tensor
    if len(source.inputs) > 1 or len(source.args) == 0 or source.args[0] is not before:
        return itself
    name = name_of(source.func)
    if name in CASTS and tensor.device == before.device:
        return as_view(source.inputs[0])
    if _is_matrix_transpose(name, before.dim(), source.args[1:]):
        earlier = as_view(source.inputs[0])
        return View(earlier.root, not earlier.is_transposed, earlier.place)
    if before.dim() == 3 and not is_compiling():
        place = _place_in_stack(name, len(before), source.args[1:])
        earlier = itself if place is None else as_view(source.inputs[0])
        if place is not None and earlier.place is None:
            return View(earlier.root, earlier.is_transposed, place)
    return itself


def _place_in_stack(name: str, matrices: int, arguments: Args) -> Place:
    if name == "__getitem__":
        index = arguments[0]
    elif name == "index_select" and len(arguments) == 2 and arguments[0] == 0:
        index = arguments[1]
    else:
        return None
    if type(index) is int:
        return index % matrices
    if not isinstance(index, Tensor) or index.dtype not in (torch.int64, torch.int32):
        return None
    if index.dim() == 0 and name == "__getitem__":
        return int(index) % matrices
    return index if index.dim() == 1 else None


def _is_matrix_transpose(name: str, dims: int, arguments: Args) -> bool:
    if name == "transpose" and dims >= 2:
        return sorted([dim % dims for dim in arguments]) == [dims - 2, dims - 1]
    return name == "mT" or (name in ("T", "t", "numpy_T") and dims == 2)
