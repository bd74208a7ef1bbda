"""Integer buffers that screen what is written to them, so that averaging cannot round them.

They must stay buffers, which is how DistributedDataParallel and torch.func find them. So they are
tensors of a subclass. A view of one is guarded too. Any other result, or a pickle, is plain.
"""

import copy
from collections.abc import Callable, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.multiprocessing.reductions import reduce_tensor

from sjlt._backend.torch_private import is_tracing, is_transforming, never_compiled
from sjlt._modules import old_saves, seal, torch_private

# Takes what a buffer holds and what is to be written over it. Gives what to write, or raises.
Screen = Callable[[Tensor, Tensor], Tensor]


class Guarded(Tensor):
    screen: Screen
    unguarded: Tensor  # the same memory, for sjlt's own calls, which have no time for the guard
    home = 0  # the id of the buffers that it was made for. torch.func can swap it into others.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").partition(".")[0]
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place or name in ("__set__", "__setitem__", "all_reduce") or "out" in kwargs:
            targets = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
            targets = targets if isinstance(targets, (list, tuple)) else [targets]
            if any(isinstance(each, cls) for each in targets):
                return _write(function, name, targets, args, kwargs)
        if is_compiling() or any(kind not in (cls, Tensor) for kind in types):
            # Compiled code refuses a subclass, and another subclass must have its turn.
            args, kwargs = torch_private.map_instances(cls, unguarded, (args, kwargs))
            if any(kind not in (cls, Tensor) for kind in types) and not is_tracing():
                return function(*args, **kwargs)
        with torch_private.as_plain_tensors():
            result = function(*args, **kwargs)
            if is_compiling() or not args or not isinstance(args[0], cls) or is_transforming():
                return result
            if type(result) is tuple:  # as from split
                return tuple(_guard_if_view(each, args[0]) for each in result)
            return _guard_if_view(result, args[0])

    def set_(self, *arguments: Any, **options: Any) -> Any:
        """PyTorch does not show this method to `__torch_function__`."""
        self.data = self.new_empty(0).set_(*arguments, **options)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return guard(copy.deepcopy(self.unguarded, memo), self.screen)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.unguarded.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.unguarded)


# A queue sends GPU memory to another process only for the classes that it knows.
ForkingPickler.register(Guarded, lambda tensor: reduce_tensor(tensor.unguarded))
torch_private.let_compiler_trace(Guarded)


def _guard_if_view(result: Any, source: Guarded) -> Any:
    is_view = type(result) is Tensor and torch_private.is_alias(result, source)
    return guard(result, source.screen) if is_view else result


@never_compiled
def _write(function: Any, name: str, targets: Any, args: Any, kwargs: Any) -> Any:
    if name == "_foreach_copy_":
        for target, source in zip(*args[:2], strict=True):
            target.copy_(source)
        return targets
    # AveragedModel's way on a GPU, which PyTorch refuses for integers.
    if name == "_foreach_addcdiv_" and len(args) == 3 and not kwargs:
        for target, difference, count in zip(*args, strict=True):
            target.copy_(target + difference / count)
        return targets

    guarded, earlier = [each for each in targets if isinstance(each, Guarded)], []
    if name == "__setitem__":
        args = *args[:2], screened(args[0], args[2], args[1])
    elif name in ("copy_", "__set__"):
        source = args[1] if len(args) > 1 else kwargs.pop("other")
        args = args[0], screened(args[0], source), *args[2:]
    else:
        # PyTorch keeps floats out of all other writes, so only a seal needs to see them.
        sealed = (each for each in guarded if each.screen is not seal.screen_integers)
        earlier = [(each, each.clone()) for each in sealed if has_values(each)]
    with torch_private.as_plain_tensors():
        result = function(*args, **kwargs)
        if earlier and hasattr(result, "wait"):  # an all-reduce that is still running
            result.wait()
        for target in guarded:  # its memory or its shape may be new
            target.unguarded = torch_private.as_class(Tensor, target)
    written = [target.clone() for target, _ in earlier]
    for target, held in earlier:
        target.unguarded.copy_(held)
    for (target, _), new in zip(earlier, written, strict=True):
        target.copy_(new)
    return result


def screened(held: Any, new: Any, index: Any = ...) -> Any:
    """What to write over `held[index]`, if `held` is guarded, in place of `new`."""
    if not isinstance(held, Guarded) or held.is_meta or new is None or isinstance(new, bool):
        return new
    tensor = unguarded(new) if isinstance(new, Tensor) else torch.tensor(new, device="cpu")
    if held.screen is seal.screen_integers and not tensor.is_floating_point():
        return new
    if held.is_cuda and torch.cuda.is_current_stream_capturing():
        if isinstance(new, Guarded):  # another module's, so it has been screened
            return new
        raise RuntimeError(f"sjlt cannot check this write while a graph is captured. {seal.ADVICE}")
    if not has_values(tensor):
        return new
    accepted = held.screen(held.unguarded[index], tensor)
    return new if accepted is tensor else accepted


def _is_real(tensor: Any) -> bool:
    return type(tensor) in (Tensor, Guarded) and not torch_private.is_wrapper(tensor)


def has_values(tensor: Any) -> bool:
    """Whether the host can read it now."""
    return (
        not is_compiling()
        and _is_real(tensor)
        and not tensor.is_meta
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def unguarded(tensor: Any) -> Any:
    if type(tensor) is not Guarded or torch_private.is_traced_input(tensor):
        return tensor
    return tensor.unguarded


def guard(tensor: Any, screen: Screen, home: int = 0) -> Any:
    """A guarded tensor with the same memory. The stand-ins of tracers are left as they are."""
    if is_compiling() or is_tracing() or not _is_real(tensor):
        return tensor
    if type(tensor) is not Guarded or not home or tensor.home != home:
        source, tensor = tensor, torch_private.as_class(Guarded, tensor)
        tensor.unguarded = torch_private.as_class(Tensor, source)
    tensor.screen, tensor.home = screen, home
    return tensor


class GuardedModule(torch.nn.Module):
    """Guards its buffers, however they reach the module."""

    def _screens(self) -> Mapping[str, Screen]:
        """For each of sjlt's buffers. The sealed vector comes first."""
        raise NotImplementedError

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Assignment to a buffer also comes here."""
        super().register_buffer(name, screened(self._buffers.get(name), tensor), persistent)
        self._hold({name: self._buffers[name]})

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        # The compiler does not call `__torch_function__` for an index, as in x[:, mask].
        return unguarded(value) if is_dynamo_compiling() else value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if has_values(vector := self._buffers[next(iter(self._screens()))]):
            old_saves.seal_unpickled(unguarded(vector))
        self._hold(self._buffers)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._hold(self._buffers)  # PyTorch may be set to swap tensors, and with them their classes

    def _hold(self, buffers: Mapping[str, Any]) -> None:
        """Other threads see all of them or none."""
        screens, home = self._screens(), id(self._buffers)
        self._buffers.update(
            {name: guard(buffers[name], screens[name], home) for name in buffers if name in screens}
        )
