"""Switches the capture on and off as a ride passes through the model's modules."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from sjlt.attribution._capture import sources
from sjlt.attribution._capture.mode import Capture
from sjlt.attribution._model import nested_tensors
from sjlt.attribution._riding.ride import Ride
from sjlt.attribution._torch_private import innermost_mode


class Switch(Capture):
    """The capture costs the host time for each operation, so it is off in the `quiet` modules.

    A parameter that is used there all the same gets a stray gradient, which is noticed.
    """

    def __init__(
        self, ride: Ride, quiet: frozenset[nn.Module], eagerly: Callable[..., Any]
    ) -> None:
        """`eagerly` is `handle`, hidden from the compiler."""
        super().__init__(ride)
        self.ride, self.quiet, self._eagerly = ride, quiet, eagerly
        self.visited: set[nn.Module] = set()
        self.needed: set[nn.Module] = set()  # whose own code gave the capture work
        # The modules that are running, and whether the capture was on before each.
        self.stack: list[tuple[nn.Module, bool]] = []
        self._is_on = False

    def enter(self, module: nn.Module) -> None:
        self.stack.append((module, self._is_on))
        self.visited.add(module)
        self._turn(module not in self.quiet)

    def leave(self) -> None:
        self._turn(self.stack.pop()[1])

    def leave_all(self) -> None:
        while self.stack:
            self.leave()

    def handle(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if is_compiling():  # the ledger needs each operation's own nodes
            return self._eagerly(self, func, args, kwargs, tensors)
        if self.stack:
            self.needed.add(self.stack[-1][0])
        return Capture.handle(self, func, args, kwargs, tensors)

    def _turn(self, on: bool) -> None:
        if on and not self._is_on:
            self.__enter__()
            self._is_on = True
        elif self._is_on and not on and innermost_mode() is self:
            self.__exit__(None, None, None)
            self._is_on = False


class Shared(Tensor):
    """A shared tensor that left a directly called module. It takes its capture along."""

    capture: Capture
    plain: Tensor

    @staticmethod
    def wrap(value: Any, capture: Capture) -> Any:
        source = capture.tapper.source_of(value) if type(value) is Tensor else None
        if not isinstance(source, sources.Recipe) or not source.has_tap:
            return value
        shared = value.as_subclass(Shared)
        shared.capture, shared.plain = capture, value
        return shared

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        old: list[Any] = [each for each in nested_tensors((args, kwargs)) if type(each) is cls]
        capture = old[0].capture
        with capture:
            result = sources.call_with(func, args, kwargs, old, [each.plain for each in old])
        return cls.wrap(result, capture)
