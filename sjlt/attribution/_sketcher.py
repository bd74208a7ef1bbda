"""The gradient sketcher: a model, the settings of its sketches, and what has been proved of it."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sjlt import _checks
from sjlt._core import masks
from sjlt._core.matrix import Matrix
from sjlt.attribution._batches.passes import Passes
from sjlt.attribution._batches.sketching import BatchSketcher, Verdict
from sjlt.attribution._methods.adam import Adam
from sjlt.attribution._methods.plan import METHODS, Plan, Settings
from sjlt.attribution._model import trainable
from sjlt.attribution._proof.rule_check import RuleCheck
from sjlt.attribution._ranks.sharding import Sharding, whole
from sjlt.attribution._riding.rider import Rider
from sjlt.attribution._torch_private import register_first_hook


class GradientSketcher:
    """Sketches each sample's gradient of a model's trainable parameters.

    Pass it to `sketch_dataset`, or call `collect()` after a backward pass of your own. For the
    latter it hooks the model, from construction until `close()` or the end of a `with` block.

    Args:
        model: any module whose samples do not interact. Under FSDP2, all ranks make a sketcher.
        proj_dim: k, the size of a sketch.
        c: entries per column of the projection.
        seed: with the model's shapes and the other arguments, it fixes the sketch for good.
        method: "exact" projects the whole gradient. "twosided" first shrinks both sides of each
            large matrix. "grass" and "factgrass" keep only some entries.
        per_layer: give a dict with one sketch for each layer, by name.
        mask_size: the entries that "grass" and "factgrass" keep, 4k by default: in all for "grass"
            without `per_layer`, and otherwise in each layer.
        rescale: scale what those two keep, so that inner products are unbiased.
        optimizer: an Adam or AdamW. "exact" then sketches the step that it would take on each
            sample alone, in place of the gradient.
    """

    _optimizer: torch.optim.Optimizer | None = None  # for pickles that have none

    def __init__(
        self,
        model: nn.Module,
        proj_dim: SupportsIndex,
        c: SupportsIndex = 1,
        *,
        seed: SupportsIndex,
        method: str = "exact",
        per_layer: bool = False,
        mask_size: SupportsIndex | None = None,
        rescale: bool = False,
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
        if method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, but is {method!r}")
        if optimizer is not None:
            if not isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW)):
                kind = type(optimizer).__name__
                raise TypeError(f"optimizer must be a torch.optim.Adam or AdamW, but is {kind}")
            if method != "exact":
                raise ValueError(f"with an optimizer, method must be 'exact', but is {method!r}")
        _, self.proj_dim, c = _checks.matrix_sizes(1, proj_dim, c)
        seed = _checks.signed_seed(seed)
        mask_size = min(4 * self.proj_dim, masks.MAX_SIZE) if mask_size is None else mask_size
        mask_size = _checks.in_range("mask_size", mask_size, 1, masks.MAX_SIZE)
        self._model, self._optimizer = model, optimizer
        self._settings = self.proj_dim, c, seed, method, bool(per_layer), mask_size, bool(rescale)
        self._state.hook()

    @functools.cached_property
    def _state(self) -> "State":
        if not hasattr(self, "_settings"):
            raise RuntimeError("this sketcher was pickled by sjlt 0.2.0: make a new one")
        settings = Settings(Matrix(*self._settings[:3]), *self._settings[3:])
        return State(self._model, settings, self._optimizer)

    def collect(self) -> Any:
        """Returns the sketches of all backward passes since the last call, added up.

        That is a (batch, proj_dim) tensor in at least float32, or with `per_layer` a dict of them.
        """
        state = self._state
        if state.sharding.shards_gradients:
            raise RuntimeError("under FSDP2 there is nothing to collect: use sketch_dataset")
        try:
            state.check_parameters()
            return state.plan.as_sketch(state.rider.ledger.take())
        finally:
            self.reset()

    def reset(self) -> None:
        """Forgets what has not been collected, as after a backward pass that failed."""
        self._state.rider.reset()

    def close(self) -> None:
        """Removes every hook. What has been sketched can still be collected."""
        if "_state" in vars(self):
            self._state.unhook()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same settings and no hooks, like a sketcher that was closed."""
        return {name: value for name, value in vars(self).items() if name != "_state"}

    def __enter__(self) -> "GradientSketcher":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def internals(sketcher: GradientSketcher) -> "State":
    return sketcher._state


_hooked: "weakref.WeakSet[State]" = weakref.WeakSet()


class State:
    def __init__(
        self, model: nn.Module, settings: Settings, optimizer: torch.optim.Optimizer | None
    ) -> None:
        self.model, self.sharding = model, Sharding(model)
        with self.sharding.whole_parameters():
            parameters = _checked(trainable(model))
            adam = Adam(optimizer, self.sharding.as_held(parameters)) if optimizer else None
            self.plan = Plan(model, parameters, settings, adam)
            self._check = RuleCheck(self.plan)
            self.rider = Rider(model, self.plan, self._check)
        self._verdicts: dict[Hashable, Verdict] = {}
        self._handles: list[RemovableHandle] = []

    def hook(self) -> None:
        if self.sharding.shards_gradients:  # a probe on one rank would leave the others waiting
            return
        _hooked.add(self)
        self.rider.ledger.is_open = True
        before, after = _Hook(self.rider.before, self), _Hook(self.rider.after, self)
        for module in self.rider.modules:
            self._handles += [
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True),
                module.register_forward_hook(after, always_call=True),
            ]
        for index, parameter in enumerate(self.plan.parameters):
            if parameter.requires_grad:
                hook = functools.partial(self.rider.ledger.note_arrived, index)
                self._handles.append(register_first_hook(parameter, hook))

    def unhook(self) -> None:
        _hooked.discard(self)
        self.rider.stop()
        self.rider.ledger.is_open = False
        while self._handles:
            self._handles.pop().remove()

    def check_parameters(self) -> None:
        before = dict(zip(self.plan.parameters, self.plan.names, strict=True))
        with self.sharding.whole_parameters():
            now = {parameter: name for name, parameter in trainable(self.model).items()}
        if changed := [(now | before)[each] for each in now.keys() ^ before.keys()]:
            raise RuntimeError(
                f"{changed[0]} was replaced, frozen or unfrozen: make a new sketcher"
            )

    @contextlib.contextmanager
    def sketching_batches(self, loss: Callable[[Any], Tensor]) -> Iterator[BatchSketcher]:
        """Takes the model over. Its sketchers' hooks would see passes that are not the user's."""
        self.check_parameters()
        self.rider.reset()
        own = set(self.model.modules())
        paused = [state for state in _hooked if not own.isdisjoint(state.model.modules())]
        for state in paused:
            state.unhook()
        try:
            with contextlib.ExitStack() as stack:
                if self.plan.adam:
                    stack.enter_context(self.plan.adam.fixed(whole))
                in_lockstep = stack.enter_context(self.sharding.in_lockstep(loss))
                passes = Passes(self.model, self.plan, in_lockstep)
                stack.enter_context(passes.installed())
                yield BatchSketcher(passes, self._verdicts, self._check, _identity(loss))
        finally:
            # Training may wake a site that was idle, and then it has not been proved.
            kept = {
                key: each for key, each in self._verdicts.items() if not each.proof.has_idle_sites
            }
            self._verdicts = kept
            for state in paused:
                state.hook()


def _checked(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    if not parameters:
        raise ValueError("the model must have a trainable parameter, but all are frozen")
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise TypeError(f"cannot sketch {name}, which is a {type(parameter).__name__}")
        if _checks.is_distributed(parameter):
            raise TypeError(
                f"cannot sketch {name}, which is a DTensor: only FSDP2 may shard parameters, and "
                "the model must hold the modules that were given to fully_shard"
            )
        _checks.float_dtype(name, parameter.dtype)
    return parameters


def _identity(loss: Any) -> Any:
    """The same for each lambda that one line of code makes."""
    inner = getattr(loss, "func", loss)  # of a functools.partial
    return getattr(inner, "__code__", type(inner))


class _Hook:
    """In a copy or pickle of the model, it does nothing. Pickles store this class's full name."""

    def __init__(self, call: Callable[..., Any] | None = None, owner: object = None) -> None:
        self._call = call
        self._eagerly = call and torch.compiler.disable(call)
        self._owner = owner  # a hooked model keeps its sketcher alive

    def __call__(self, *arguments: Any) -> Any:
        call = self._eagerly if torch.compiler.is_compiling() else self._call
        return call(*arguments) if call else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()
