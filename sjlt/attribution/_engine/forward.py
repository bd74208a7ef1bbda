"""One call of the loss, and what its graph shows."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from sjlt.attribution._batch import tensors_of
from sjlt.attribution._capture.indexing import Notes
from sjlt.attribution._capture.mode import Capture
from sjlt.attribution._capture.purpose import Purpose
from sjlt.attribution._capture.tap import NeedsSlowPath
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._engine import errors
from sjlt.attribution._engine.graph import Graph
from sjlt.attribution._torch_private import has_hooks

Loss = Callable[[Any], Tensor]

SELECTIONS = {"IndexBackward0", "MaskedSelectBackward0", "IndexSelectBackward0"}


class Forward:
    def __init__(self, trainable: Trainable, purpose: Purpose, loss: Loss, batch: Any) -> None:
        if purpose.uses_taps:
            _check_unhooked(trainable)
        self.trainable = trainable
        batch_tensors = tensors_of(batch)
        self.batch_shapes = [tensor.shape for tensor in batch_tensors]
        self.capture = Capture(trainable, purpose, batch_tensors)
        with self.capture.running():
            self.losses = errors.checked_losses(loss(batch))
        self.retaining_tensors = self.capture.take_retaining_tensors()
        self.samples = len(self.losses)
        self.model_rows = self.capture.tapper.batch_size  # of the model's first input
        # Then the losses may be those of tokens, or of some of the samples.
        self.loss_count_differs_from_batch = len(self.batch_shapes) > 0 and all(
            shape[0] != self.samples for shape in self.batch_shapes
        )
        if self.loss_count_differs_from_batch and self.samples == 0:
            raise ValueError(errors.SELECTED.format(0, self.batch_shapes[0][0]))
        self.root = get_gradient_edge(self.losses)
        self.graph = Graph([self.root], max(1, self.samples), trainable)
        self.dtypes = self.graph.dtypes | {self.losses.dtype}
        notes = self.capture.take_notes()
        self.notes = Notes() if self.graph.is_plain else notes  # which only tracing needs
        # Hooks and custom Functions run code that the graph does not show.
        self.hides_steps = self.capture.has_hooks or len(self.graph.functions) > 0

    @property
    def may_select_samples(self) -> bool:
        return self.loss_count_differs_from_batch and not SELECTIONS.isdisjoint(self.graph.names)


def _check_unhooked(trainable: Trainable) -> None:
    hooked = [index for index, each in enumerate(trainable.parameters) if has_hooks(each)]
    if hooked:
        names = errors.listed(trainable.names, hooked)
        raise NeedsSlowPath(f"there is a gradient hook on {names}")
