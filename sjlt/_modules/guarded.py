"""Integer buffers that screen what is copied into them, so that averaging cannot round them.

They must stay buffers, which is how DistributedDataParallel and torch.func find them. So they are
tensors of a subclass. Anything computed or pickled from one is a plain tensor.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from sjlt._modules import torch_private

# Takes what a buffer holds and what is to be copied into it. Gives what to copy, or raises.
Screen = Callable[[Tensor, Tensor], Tensor]


class Guarded(Tensor, metaclass=torch_private.CountsAsPlain):
    """A module's buffer. Only the members below differ from a plain tensor's."""

    __torch_function__ = torch_private.no_torch_function
    screen: Screen

    def copy_(self, other: Any, non_blocking: bool = False) -> Any:
        return Tensor.copy_(self, screened(self, other), non_blocking)

    def __setitem__(self, index: Any, value: Any) -> None:
        is_whole = index is ... or (isinstance(index, slice) and index == slice(None))
        Tensor.__setitem__(self, index, screened(self, value) if is_whole else value)

    def detach(self) -> Any:
        return self._alias(Tensor.detach(self))

    @property
    def data(self) -> Any:
        return self._alias(super().data)

    @data.setter
    def data(self, value: Tensor) -> None:
        vars(Tensor.__base__)["data"].__set__(self, screened(self, value))

    def _alias(self, tensor: Tensor) -> Any:
        return guard(tensor, self.screen, _Alias)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return guard(copy.deepcopy(plain(self), memo), self.screen, type(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(plain(self))


class _Alias(Guarded):
    """What `state_dict` and AveragedModel hold. It also sees functions, which takes more time."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch_private.foreach_copy:
            for target, source in zip(*args[:2], strict=True):
                target.copy_(source)
            return args[0]
        # AveragedModel's default on a GPU adds differences this way, which PyTorch refuses to do
        # for integers.
        if function is torch_private.foreach_add_quotients:
            rest = []
            for row in zip(*args[:3], strict=True):
                if not isinstance(row[0], cls):
                    rest.append(row)
                    continue
                average, difference, count = row
                average.copy_(average + difference / count)
            if not rest:
                return args[0]
            args = (*map(list, zip(*rest, strict=True)), *args[3:])
        return Tensor.__torch_function__(function, (), args, kwargs)


def has_values(tensor: Any) -> bool:
    """Whether the host can read it now."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, Guarded, _Alias)
        and not tensor.is_meta
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def screened(held: Any, new: Any) -> Any:
    """What to write over the buffer `held`, if it is guarded, in place of `new`."""
    if isinstance(held, Guarded) and are_comparable(held, new):
        return held.screen(plain(held), new)
    return new


def are_comparable(one: Any, other: Any) -> bool:
    return has_values(one) and has_values(other) and one.shape == other.shape


def plain(tensor: Tensor) -> Tensor:
    return torch_private.as_class(Tensor, tensor)


def guard(tensor: Any, screen: Screen, kind: type[Guarded] = Guarded) -> Any:
    """A guarded tensor with the same memory. The stand-ins of tracers are left as they are."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, Guarded, _Alias):
        return tensor
    if type(tensor) is kind and tensor.screen is screen:
        return tensor
    guarded = torch_private.as_class(kind, tensor)
    guarded.screen = screen
    return guarded


class GuardedModule(torch.nn.Module):
    """Guards the buffers that `_screens` names, however they reach the module."""

    _screens: ClassVar[Mapping[str, Screen]]

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Assignment to a buffer also comes here."""
        super().register_buffer(name, screened(self._buffers.get(name), tensor), persistent)
        if name in self._screens:
            self._hold({name: self._buffers[name]})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold({name: each for name, each in self._buffers.items() if name in self._screens})

    def _hold(self, buffers: Mapping[str, Any]) -> None:
        """Other threads see all of them or none."""
        self._buffers.update(
            {name: guard(tensor, self._screen(name)) for name, tensor in buffers.items()}
        )

    def _screen(self, name: str) -> Screen:
        return self._screens[name]

    def _renew_screen(self, name: str) -> None:
        """What torch.func has swapped in is the caller's, and stays unguarded."""
        if isinstance(buffer := self._buffers[name], Guarded):
            self._hold({name: buffer})
