"""The parameters whose per-sample gradients are wanted. Each is known by its index."""

import contextlib
import uuid
import weakref
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sjlt._backend.extension import native
from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._capture.sources import Parameter, Recipe, Source

# Compiled code can pass only tensors and constants to an operator. So it names a parameter by a
# key, which is a CPU tensor that holds the id of its Trainable, and its index.
_BY_ID: "weakref.WeakValueDictionary[int, Trainable]" = weakref.WeakValueDictionary()


class Shrinker(Protocol):
    """A consumer that needs less than a linear layer's whole input, so that less is saved."""

    def shrunk_shape(self, index: int) -> tuple[int, ...]:
        """The sizes that a matrix's two dimensions shrink to, or () if they stay."""

    def shrink(self, index: int, factor: Tensor, dim: int) -> Tensor:
        """Shrinks the last dimension of a tensor, which meets the matrix's dimension `dim`."""


class Trainable:
    def __init__(
        self,
        model: nn.Module,
        parameters: dict[str, Tensor],
        shrinker: Shrinker,
        shares_compiled_code: bool,
    ) -> None:
        self.model = model
        self.names = list(parameters)
        self.parameters = list(parameters.values())
        self.devices = list(dict.fromkeys(each.device for each in self.parameters))
        self.shrinker = shrinker
        # As an input of each tap, it makes the output need a gradient without the weights.
        self.anchor = torch.empty((), device=self.devices[0], requires_grad=True)
        # A tensor holds its source under this name, which compiled code has built in.
        self.attribute = "_sjlt_source"
        if not shares_compiled_code:
            self.attribute += f"_{uuid.uuid4().hex}"
        _BY_ID[id(self)] = self
        self._sources: dict[int, Parameter] = {}  # by the parameter's id
        for index, parameter in enumerate(self.parameters):
            key = torch.tensor([id(self), index], device="cpu")
            self._sources[id(parameter)] = Parameter(index, shrinker.shrunk_shape(index), key)

    @staticmethod
    def from_key(key: Tensor) -> tuple["Trainable", int]:
        identity, index = key.tolist()
        return _BY_ID[identity], index

    def index_of(self, tensor: Tensor) -> int | None:
        source = self._sources.get(id(tensor))
        return None if source is None else source.index

    def source_of(self, tensor: Tensor) -> Source | None:
        if is_compiling():
            return getattr(tensor, self.attribute, None)
        source: Source | None = self._sources.get(id(tensor))
        return source or getattr(tensor, self.attribute, None)

    def any_has_source(self, args: Args, kwargs: Kwargs) -> bool:
        """For uncompiled code, in which this is asked of every call's arguments."""
        return native._has_marked_tensor(args, kwargs, self._sources, self.attribute)

    def set_source(self, tensor: Tensor, source: Parameter | Recipe) -> None:
        setattr(tensor, self.attribute, source)

    @contextlib.contextmanager
    def marked(self) -> Iterator[None]:
        """For compiled code, which would be compiled anew for each layer if it looked up ids."""
        for parameter in self.parameters:
            self.set_source(parameter, self._sources[id(parameter)])
        try:
            yield
        finally:
            for parameter in self.parameters:
                vars(parameter).pop(self.attribute, None)
                # A model may keep a tensor with a recipe, which the next job would find.
                self._sources[id(parameter)].spoil()
