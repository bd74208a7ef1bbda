"""The loop over a data set."""

import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from sjlt.attribution._description import mark, origin_meanwhile
from sjlt.attribution._host_rows import HostRows
from sjlt.attribution._job import alone
from sjlt.attribution._loaders import check_order
from sjlt.attribution._model import copy_to_host
from sjlt.attribution._sketcher import GradientSketcher, internals
from sjlt.attribution._sketching.batches import BatchSketcher
from sjlt.attribution._sketching.history import key_of
from sjlt.attribution._state import State

LOST_CHECKPOINTS = """\
Hugging Face's gradient checkpointing is off in eval mode, so sketching takes far more memory. To \
keep it on, run this after model.eval():
    for module in model.modules():
        module.training = getattr(module, "gradient_checkpointing", False)
If such a layer applies dropout itself, also load the model with its dropout rates set to 0"""

BATCHES_SEARCHED_FOR_PADDING = 4  # as looking at a mask may wait for the GPU
# The losses of each sketcher whose padding has been tried, which later calls need not repeat.
_TRIED: weakref.WeakKeyDictionary[State, set[Hashable]] = weakref.WeakKeyDictionary()


def sketch_dataset(
    sketcher: GradientSketcher,
    batches: Iterable[Any],
    loss: Callable[[Any], Tensor],
    *,
    progress: bool = True,
) -> Any:
    """Sketches the gradient of each entry of `loss(batch)`, and leaves `.grad` as it was.

    If the fast path cannot serve a batch, it warns and takes one loss at a time. It then calls
    `loss` several times for that batch.

    Args:
        sketcher: of the model that `loss` calls.
        batches: such as a DataLoader that does not shuffle.
        loss: takes a batch, and returns a vector with each sample's loss.
        progress: show a progress bar.

    Returns:
        On the CPU, a (samples, proj_dim) tensor, or a dict of them if the sketcher is per layer.
    """
    from tqdm.auto import tqdm  # in a notebook without widgets, importing it warns

    state = checked_state(sketcher)
    check_order(batches)
    with (
        origin_meanwhile(state.model, state.plan) as origin,
        state.sketching_batches(loss) as sketching,
    ):
        shown = tqdm(batches, "Sketching", disable=not progress, unit="batch")
        tried = _trying_padding(state, sketching, loss, shown)
        # A GPU leaves the host's cores free to copy.
        with HostRows(int(shown.total or 1), state.plan.parameters[0].is_cuda) as rows:
            for piece in sketched(state, sketching.sketch, tried):
                rows.append(piece)
                del piece
    return mark(state.plan.as_sketch(rows.result()), origin)


def _trying_padding(
    state: State, sketching: BatchSketcher, loss: Callable[[Any], Tensor], batches: Iterable[Any]
) -> Iterator[Any]:
    """The batches. The first that is padded on the left shows whether that changes the sketches."""
    tried = _TRIED.setdefault(state, set())
    key = key_of(loss)
    for number, batch in enumerate(batches):
        is_due = number < BATCHES_SEARCHED_FOR_PADDING and key not in tried
        if is_due and alone.is_padded_on_the_left(batch):
            tried.add(key)
            if problem := alone.check_batch(batch, sketching.sketch_first, state.plan.devices):
                warnings.warn(problem, stacklevel=4)
        yield batch


def checked_state(sketcher: GradientSketcher) -> State:
    if not isinstance(sketcher, GradientSketcher):
        raise TypeError(f"sketcher must be a GradientSketcher, but is {type(sketcher).__name__}")
    state = internals(sketcher)
    state.check_parameters()
    if state.plan.adam and not state.plan.adam.steps_taken():
        warnings.warn(
            "the optimizer has taken no step, so only the signs of the gradients count: load its "
            "state, or leave out optimizer=",
            stacklevel=3,
        )
    if _has_lost_checkpoints(state.model):
        warnings.warn(LOST_CHECKPOINTS, stacklevel=3)
    return state


def _has_lost_checkpoints(model: nn.Module) -> bool:
    modules = [each for each in model.modules() if vars(each).get("gradient_checkpointing") is True]
    return len(modules) > 0 and not any(module.training for module in modules)


def sketched(state: State, sketch: Any, batches: Iterable[Any]) -> Iterator[Tensor]:
    """Each `sketch(batch)` on the host. It comes once the GPU has the next batch to work on."""
    copies = []
    for batch in batches:
        state.sharding.start_batch()
        copies.append(copy_to_host(sketch(batch)))
        if len(copies) > 1 or not state.plan.parameters[0].is_cuda:
            yield copies.pop(0)()
    if copies:
        yield copies.pop()()
