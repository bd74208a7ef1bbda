"""What a sketcher holds beside its settings. None of it is pickled."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sjlt import _checks
from sjlt.attribution._capture.checks import check_batch_norms, check_dropouts
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._description import origin_now
from sjlt.attribution._engine.forward import Loss
from sjlt.attribution._methods.adam import Adam
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._methods.settings import Settings
from sjlt.attribution._model import replaced, trainable
from sjlt.attribution._ranks.sharding import Sharding, whole
from sjlt.attribution._sketching.batches import BatchSketcher
from sjlt.attribution._sketching.compiled import PlainGraphs
from sjlt.attribution._sketching.history import Histories, key_of
from sjlt.attribution._sketching.recorded import Recorded
from sjlt.attribution._sketching.recording import Recording
from sjlt.attribution._torch_private import never_compiled, no_torch_function


class State:
    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        optimizer: torch.optim.Optimizer | None,
        audit: str,
    ) -> None:
        self.model = model
        self.sharding = Sharding(model)
        with self.sharding.whole_parameters():
            self._parameters = _checked(trainable(model))
            adam = Adam(optimizer, self.sharding.as_held(self._parameters)) if optimizer else None
        self._shapes = [parameter.shape for parameter in self._parameters.values()]
        self._make_plan(settings, adam)
        self.recordings: list[Recording] = []
        self._histories = Histories(audit)
        self._histories_in_training = Histories(audit)
        self._plain_graphs: PlainGraphs = {}

    def _make_plan(self, settings: Settings, adam: Adam | None) -> None:
        with self.sharding.whole_parameters():
            self.plan = Plan(self.model, self._parameters, settings, adam)
        self._devices = [parameter.device for parameter in self._parameters.values()]
        self._in_training = Trainable(
            self.model, self._parameters, self.plan, shares_compiled_code=False
        )

    @never_compiled
    def record(self, loss: Loss, batch: Any) -> Tensor:
        if not torch.is_grad_enabled():  # as in an evaluation, which has no backward pass
            return loss(batch)
        if self.sharding.shards_gradients:  # our passes would leave the other ranks waiting
            raise RuntimeError("cannot record under FSDP2: use sketch_dataset")
        self.check_parameters()
        check_batch_norms(dict(self.model.named_modules()))
        history = self._histories_in_training.of(key_of(loss), batch)
        recording = Recording(self.plan, self._in_training, history)
        losses = recording.run(loss, batch)
        if not self.recordings:
            self.origin = origin_now(self.model, self.plan, in_training=True)
        self.recordings.append(recording)
        with no_torch_function():
            recorded: Tensor = Recorded.of(losses, [recording])
        return recorded

    def forget_recordings(self, keeps_finished: bool = False) -> None:
        kept = []
        for recording in self.recordings:
            if keeps_finished and not recording.is_pending:
                kept.append(recording)
            else:
                recording.release()
        self.recordings = kept

    def check_parameters(self) -> None:
        before = {parameter: name for name, parameter in self._parameters.items()}
        with self.sharding.whole_parameters():
            now = {parameter: name for name, parameter in trainable(self.model).items()}
        for parameter, name in (now | before).items():
            if (parameter in now) != (parameter in before):
                raise RuntimeError(f"{name} was replaced, frozen or unfrozen: make a new sketcher")
        for (name, parameter), shape in zip(self._parameters.items(), self._shapes, strict=True):
            if parameter.shape != shape:
                raise RuntimeError(
                    f"{name} had the shape {list(shape)}, but now has {list(parameter.shape)}: "
                    "make a new sketcher"
                )
        if [parameter.device for parameter in self._parameters.values()] != self._devices:
            _checked(self._parameters)
            self._make_plan(self.plan.settings, self.plan.adam)  # whose masks must move too

    @contextlib.contextmanager
    def sketching_batches(self, loss: Loss) -> Iterator[BatchSketcher]:
        with self.watching(loss) as (watched, loss_in_lockstep):
            yield BatchSketcher(
                self.plan,
                watched,
                loss_in_lockstep,
                key_of(loss),
                self._histories,
                self._plain_graphs,
            )

    @contextlib.contextmanager
    def watching(self, loss: Loss) -> Iterator[tuple[Trainable, Loss]]:
        """Readies the model for passes of our own. Gives its parameters, and the loss to call.

        `check_parameters` must come first.
        """
        modules = dict(self.model.named_modules())
        check_batch_norms(modules)
        check_dropouts(modules)
        with torch.inference_mode(False), contextlib.ExitStack() as stack:  # it ends no_grad too
            watched = Trainable(self.model, self._parameters, self.plan, shares_compiled_code=True)
            if self.plan.adam:
                stack.enter_context(self.plan.adam.fixed(whole))
            for module in modules.values():
                if isinstance(module, nn.RNNBase) and not module.training:
                    # cuDNN has no backward pass in eval mode. This computes the same.
                    stack.enter_context(replaced(module, "training", True))
                    stack.enter_context(replaced(module, "dropout", 0.0))
            stack.enter_context(watched.marked())
            yield watched, stack.enter_context(self.sharding.in_lockstep(loss))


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
