"""The checks of compiled code, whose graph shows nothing. Each runs the loss again."""

from collections.abc import Hashable

import torch
from torch import Tensor

from sjlt._integers import ceil_div
from sjlt.attribution._capture.purpose import PLAIN, Purpose
from sjlt.attribution._engine.errors import NotPlain
from sjlt.attribution._engine.forward import Forward
from sjlt.attribution._engine.passes import GradientReceiver
from sjlt.attribution._engine.rounding import tolerance
from sjlt.attribution._engine.step import Step
from sjlt.attribution._sketching.audit import Reference
from sjlt.attribution._sketching.replay import Replay
from sjlt.attribution._sketching.wide_sums import WideSums

# Uncompiled code needs far more memory, so it takes a batch in this many parts.
PARTS = 4

# The compiled graphs that are known to have the samples first, with the dtypes inside each.
PlainGraphs = dict[Hashable, set[torch.dtype]]


def check_samples_first(replay: Replay, samples: int) -> set[torch.dtype]:
    """An uncompiled forward pass that saves nothing shows whether rows may move, and the dtypes."""
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda none: none):
        forward = replay.forward(Purpose(is_uncompiled=True, mimics_compiler=True))
    hides_more = forward.hides_steps or forward.graph.is_compiled
    if hides_more or forward.samples != samples or not forward.graph.has_samples_first:
        raise NotPlain("compiled code may move rows")
    return forward.dtypes


def references(replay: Replay, whole: Forward) -> tuple[Reference, Reference]:
    """The first is uncompiled. The second must be compiled, but then it rounds and draws alike."""
    samples = whole.samples
    is_random = replay.random_state.has_torch_drawn()  # then a part would get other numbers

    def uncompiled(receiver: GradientReceiver, weights: Tensor) -> None:
        size = ceil_div(samples, PARTS)
        for first in range(0, samples, size):
            span = slice(first, first + size)
            part = None if is_random else replay.forward_of_part(PLAIN, samples, 0, span)
            if part is None or not _has_losses_of(part, whole, span):
                del part  # the rest comes from the whole batch
                is_left = torch.arange(samples, device="cpu") >= first
                Step(replay.forward(PLAIN)).plain_gradients(receiver, weights * is_left, False)
                return
            Step(part).plain_gradients(receiver, weights[span], keeps_graph=False)

    def compiled(receiver: GradientReceiver, weights: Tensor) -> None:
        forward = replay.forward(Purpose(uses_taps=False))
        with WideSums():
            Step(forward).plain_gradients(receiver, weights, keeps_graph=False)

    return Reference(uncompiled), Reference(compiled)


def _has_losses_of(part: Forward, whole: Forward, span: slice) -> bool:
    """Not if the loss divides by the batch's size, say."""
    allowed = tolerance(whole.dtypes)
    expected = whole.losses.detach()[span].double()
    return bool((part.losses.detach() - expected).norm() <= allowed * expected.norm())
