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
    # The same memory as a plain tensor, so that sjlt's calls skip `__torch_function__`.
    unguarded: Tensor
    # The id of the dict of buffers that it was made for. torch.func can swap it into another.
    owner_id = 0

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").partition(".")[0]
        targets = _written_arguments(name, args, kwargs)
        if any(isinstance(target, cls) for target in targets):
            return _write(function, name, targets, args, kwargs)
        has_other_subclass = any(kind not in (cls, Tensor) for kind in types)
        if is_compiling() or has_other_subclass:
            # Compiled code refuses a subclass, and another subclass must get to handle the call.
            args, kwargs = torch_private.map_instances(cls, unguarded, (args, kwargs))
            if has_other_subclass and not is_tracing():
                return function(*args, **kwargs)
        with torch_private.as_plain_tensors():
            result = function(*args, **kwargs)
            if is_compiling() or not args or not isinstance(args[0], cls) or is_transforming():
                return result
            if type(result) is tuple:  # as from split
                return tuple(_guard_if_view(part, args[0]) for part in result)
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


def _written_arguments(name: str, args: Any, kwargs: Any) -> Any:
    """The arguments that a PyTorch function of this name writes to, as a list or a tuple."""
    is_in_place = name.endswith("_") and not name.endswith("__")
    if "out" in kwargs:
        written = kwargs["out"]
    elif is_in_place or name in ("__set__", "__setitem__", "all_reduce"):
        written = args[0] if args else kwargs.get("tensor")
    else:
        return []
    return written if isinstance(written, (list, tuple)) else [written]


@never_compiled
def _write(function: Any, name: str, targets: Any, args: Any, kwargs: Any) -> Any:
    """Calls a function that writes to `targets`, and screens what it writes to guarded ones."""
    if name == "_foreach_copy_":
        for target, source in zip(*args[:2], strict=True):
            target.copy_(source)
        return targets
    # AveragedModel calls this on a GPU, but PyTorch refuses it for integers.
    if name == "_foreach_addcdiv_" and len(args) == 3 and not kwargs:
        for target, difference, count in zip(*args, strict=True):
            target.copy_(target + difference / count)
        return targets

    guarded = [target for target in targets if isinstance(target, Guarded)]
    snapshots = []
    if name == "__setitem__":
        target, index, source = args
        args = (target, index, screened(target, source, index))
    elif name in ("copy_", "__set__"):
        source = args[1] if len(args) > 1 else kwargs.pop("other")
        args = (args[0], screened(args[0], source), *args[2:])
    else:
        # What any other function writes is known only afterwards. PyTorch keeps floats out of
        # such writes, so only sealed vectors need screening.
        for target in guarded:
            is_sealed = target.screen is not seal.screen_integers
            if is_sealed and has_values(target):
                snapshots.append((target, target.clone()))
    with torch_private.as_plain_tensors():
        result = function(*args, **kwargs)
        if snapshots and hasattr(result, "wait"):  # an all-reduce that is still running
            result.wait()
        for target in guarded:  # its memory or its shape may be new
            target.unguarded = torch_private.as_class(Tensor, target)
    _redo_through_screens(snapshots)
    return result


def _redo_through_screens(snapshots: list[tuple[Guarded, Tensor]]) -> None:
    """Undoes the writes since the snapshots, and repeats them as copies, which are screened."""
    written = [target.clone() for target, _ in snapshots]
    # Restore them all first, since a screen may raise.
    for target, snapshot in snapshots:
        target.unguarded.copy_(snapshot)
    for (target, _), new in zip(snapshots, written, strict=True):
        target.copy_(new)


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


def guard(tensor: Any, screen: Screen, owner_id: int = 0) -> Any:
    """A guarded tensor with the same memory. The stand-ins of tracers are left as they are."""
    if is_compiling() or is_tracing() or not _is_real(tensor):
        return tensor
    is_already_owned = type(tensor) is Guarded and owner_id != 0 and tensor.owner_id == owner_id
    if is_already_owned:
        guarded = tensor
    else:
        guarded = torch_private.as_class(Guarded, tensor)
        guarded.unguarded = torch_private.as_class(Tensor, tensor)
    guarded.screen = screen
    guarded.owner_id = owner_id
    return guarded


class GuardedModule(torch.nn.Module):
    """Guards its buffers, however they reach the module."""

    def _screens(self) -> Mapping[str, Screen]:
        """The screen for each of sjlt's buffers, by name. The sealed vector comes first."""
        raise NotImplementedError

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Assignment to a buffer also comes here."""
        accepted = screened(self._buffers.get(name), tensor)
        super().register_buffer(name, accepted, persistent)
        self._hold({name: self._buffers[name]})

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        # The compiler does not call `__torch_function__` for an index, as in x[:, mask].
        return unguarded(value) if is_dynamo_compiling() else value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        sealed_name = next(iter(self._screens()))
        vector = self._buffers[sealed_name]
        if has_values(vector):
            old_saves.seal_unpickled(unguarded(vector))
        self._hold(self._buffers)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        # PyTorch may be set to load by swapping tensors, which swaps their classes too.
        self._hold(self._buffers)

    def _hold(self, buffers: Mapping[str, Any]) -> None:
        """Guards and stores buffers, in one update so that other threads see all or none."""
        screens = self._screens()
        owner_id = id(self._buffers)
        guarded = {
            name: guard(tensor, screens[name], owner_id)
            for name, tensor in buffers.items()
            if name in screens
        }
        self._buffers.update(guarded)
