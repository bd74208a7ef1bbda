"""The gradient sketcher: a model, and the settings of its sketches."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, SupportsIndex
from unittest import mock

import torch
from torch import Tensor, nn

from sjlt import _checks
from sjlt._core import masks
from sjlt._core.matrix import Matrix
from sjlt.attribution._capture.checks import check_batch_norms, check_dropouts
from sjlt.attribution._capture.mode import Capture
from sjlt.attribution._capture.tapper import Tapper
from sjlt.attribution._description import mark, origin_now
from sjlt.attribution._engine.batches import BatchSketcher
from sjlt.attribution._engine.recording import Recording
from sjlt.attribution._methods.adam import Adam, unwrapped_adam
from sjlt.attribution._methods.plan import METHODS, Plan, Settings
from sjlt.attribution._model import trainable
from sjlt.attribution._old_pickles import Hook as _Hook  # noqa: F401 (pickled models name it)
from sjlt.attribution._ranks.sharding import Sharding, whole
from sjlt.attribution._ranks.torch_private import ddp_without_collectives
from sjlt.attribution._torch_private import never_compiled


class GradientSketcher:
    """Sketches each sample's gradient of a model's trainable parameters.

    Pass it to `sketch_dataset` or `sketch_to_store`, or call `record` in a training loop. Each
    takes a `loss` that returns a vector, and gives the sketch of each entry's gradient.

    Args:
        model: any module. Under FSDP2, all ranks make a sketcher.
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
            optimizer = unwrapped_adam(optimizer)
            if method != "exact":
                raise ValueError(f"with an optimizer, method must be 'exact', but is {method!r}")
        _, self.proj_dim, c = _checks.matrix_sizes(1, proj_dim, c)
        seed = _checks.signed_seed(seed)
        mask_size = min(4 * self.proj_dim, masks.MAX_SIZE) if mask_size is None else mask_size
        mask_size = _checks.in_range("mask_size", mask_size, 1, masks.MAX_SIZE)
        self._model, self._optimizer = model, optimizer
        self._settings = self.proj_dim, c, seed, method, bool(per_layer), mask_size, bool(rescale)
        internals(self)  # which checks the model

    @functools.cached_property
    def _state(self) -> "State":
        if not hasattr(self, "_settings"):
            raise RuntimeError("this sketcher was pickled by sjlt 0.2.0: make a new one")
        settings = Settings(Matrix(*self._settings[:3]), *self._settings[3:])
        return State(self._model, settings, self._optimizer)

    def record(self, loss: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """Returns `loss(batch)`. The next backward pass through these losses also sketches them.

        That pass may weight them in any way, and gives the `.grad` that it would without us.
        """
        return self._state.record(loss, batch)

    def collect(self) -> Any:
        """Returns a sketch for each loss that was recorded since the last call, in order.

        That is a (losses, proj_dim) tensor in at least float32, or with `per_layer` a dict of them.
        """
        results: list[Any] = [each.result for each in self._state.recordings]
        if not results:
            raise RuntimeError(
                "there is nothing to collect: compute the losses with "
                "`losses = sketcher.record(loss, batch)`, and then run a backward pass"
            )
        if any(each is None for each in results):
            raise RuntimeError(
                "some recorded losses have had no whole backward pass: run one before collect(), "
                "or call reset() to forget all that was recorded"
            )
        self.reset()
        for result in results:
            if isinstance(result, Exception):
                raise result
        return mark(self._state.plan.as_sketch(torch.cat(results, 1)), self._state.origin)

    def reset(self) -> None:
        """Forgets what has not been collected, as after a backward pass that failed."""
        self._state.recordings.clear()

    def close(self) -> None:
        """Forgets the losses that have had no backward pass. The others can still be collected."""
        if "_state" in vars(self):
            recordings = self._state.recordings
            recordings[:] = [each for each in recordings if each.result is not None]

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same settings, and has recorded nothing."""
        return {name: value for name, value in vars(self).items() if name != "_state"}

    def __enter__(self) -> "GradientSketcher":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def internals(sketcher: GradientSketcher) -> "State":
    return sketcher._state


class State:
    def __init__(
        self, model: nn.Module, settings: Settings, optimizer: torch.optim.Optimizer | None
    ) -> None:
        self.model, self.sharding = model, Sharding(model)
        with self.sharding.whole_parameters():
            parameters = _checked(trainable(model))
            adam = Adam(optimizer, self.sharding.as_held(parameters)) if optimizer else None
            self.plan = Plan(model, parameters, settings, adam)
        self.recordings: list[Recording] = []
        self._recorder = Capture(Tapper(self.plan, keeps_gradients=True))
        self._plain_graphs: set[Hashable] = set()

    @never_compiled
    def record(self, loss: Callable[[Any], Tensor], batch: Any) -> Tensor:
        if self.sharding.shards_gradients:  # our passes would leave the other ranks waiting
            raise RuntimeError("cannot record under FSDP2: use sketch_dataset")
        self.check_parameters()
        check_batch_norms(dict(self.model.named_modules()))
        recording = Recording(self._recorder, self.model)
        losses = recording.run(loss, batch)
        if not self.recordings:
            self.origin = origin_now(self.model, self.plan, in_training=True)
        self.recordings.append(recording)
        return losses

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
        self.check_parameters()
        modules = dict(self.model.named_modules())
        check_batch_norms(modules)
        check_dropouts(modules)
        with torch.inference_mode(False), contextlib.ExitStack() as stack:  # it ends no_grad too
            tapper = Tapper(self.plan, keeps_gradients=False)
            if self.plan.adam:
                stack.enter_context(self.plan.adam.fixed(whole))
            for module in modules.values():
                if isinstance(module, nn.RNNBase) and not module.training:
                    # cuDNN has no backward pass in eval mode. This computes the same.
                    stack.enter_context(mock.patch.multiple(module, training=True, dropout=0.0))
            stack.enter_context(ddp_without_collectives())
            stack.enter_context(tapper.watching(self.model))
            in_lockstep = stack.enter_context(self.sharding.in_lockstep(loss))
            yield BatchSketcher(Capture(tapper), in_lockstep, self._plain_graphs)


def _checked(parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    if not parameters:
        raise ValueError(
            "the model must have a trainable parameter, but all are frozen: call requires_grad_() "
            "on those to sketch, or load a PEFT adapter with is_trainable=True"
        )
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise TypeError(f"cannot sketch {name}, which is a {type(parameter).__name__}")
        if parameter.is_meta:
            raise ValueError(
                f"cannot sketch {name}, which is offloaded or on the meta device: give it a real "
                "device, as in device_map, or freeze it"
            )
        if _checks.is_distributed(parameter):
            raise TypeError(
                f"cannot sketch {name}, which is a DTensor: only FSDP2 may shard parameters, and "
                "the model must hold the modules that were given to fully_shard"
            )
        _checks.float_dtype(name, parameter.dtype)
    return parameters
