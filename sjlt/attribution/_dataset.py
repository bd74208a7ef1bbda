"""The loop over a data set."""

import collections
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._batch import BatchSketcher
from sjlt.attribution._model import active_dropout
from sjlt.attribution._sketcher import GradientSketcher, internals

# The host may run this many batches ahead of the copies from the GPU.
COPIES_IN_FLIGHT = 2
MAX_NAMED = 20


def sketch_dataset(
    sketcher: GradientSketcher,
    batches: Iterable[Any],
    loss: Callable[[Any], Tensor],
    *,
    progress: bool = True,
) -> Any:
    """Sketches every sample's gradient, and leaves the parameters' `.grad` as it was.

    It is right for every model whose samples do not interact. If the fast path cannot serve some
    parameter, it warns and takes one sample at a time, and then calls `loss` again for each.

    Args:
        sketcher: of the model that `loss` calls.
        batches: such as a DataLoader that does not shuffle.
        loss: takes a batch, and returns each sample's loss as a vector, or their sum.
        progress: show a progress bar.

    Returns:
        On the CPU, a (samples, proj_dim) tensor, or a dict of them if the sketcher is per layer.
    """
    from tqdm.auto import tqdm  # in a notebook without widgets, importing it warns

    if not isinstance(sketcher, GradientSketcher):
        raise TypeError(f"sketcher must be a GradientSketcher, but is {type(sketcher).__name__}")
    state = internals(sketcher)
    if name := active_dropout(state.model):
        message = f"{name} applies dropout, which makes the sketches random: call model.eval()"
        warnings.warn(message, stacklevel=2)
    with state.sketching_batches(loss) as sketching:
        shown = tqdm(batches, "Sketching", disable=not progress, unit="batch")
        sketches = list(_on_host(_sketched(sketching, shown, state.plan.names)))
    if not sketches:
        raise ValueError("batches must hold at least one batch, but is empty")
    return state.plan.as_sketch(torch.cat(sketches, 1))


def _sketched(
    sketching: BatchSketcher, batches: Iterable[Any], names: list[str]
) -> Iterator[Tensor]:
    has_named_slow = has_named_mean = False
    for batch in batches:
        yield sketching.sketch(batch)
        if sketching.has_seen_mean and not has_named_mean:
            has_named_mean = True
            warnings.warn(
                "the loss is a mean, so the scale of a sketch depends on the rest of its batch: "
                "return each sample's loss, as next_token_losses does, or their sum",
                stacklevel=4,
            )
        if sketching.slow and not has_named_slow:
            has_named_slow = True
            slow = [names[index] for index in sorted(sketching.slow)]
            rest = f" and {len(slow) - MAX_NAMED} more" if slow[MAX_NAMED:] else ""
            warnings.warn(
                "taking the slow path, one sample at a time, as no fast path serves "
                f"{', '.join(slow[:MAX_NAMED])}{rest}. The sketches are right all the same",
                stacklevel=4,
            )


def _on_host(sketches: Iterable[Tensor]) -> Iterator[Tensor]:
    """Waits for a copy only when later batches are queued, so that the GPU has work meanwhile."""
    copies: collections.deque[tuple[Tensor, torch.cuda.Event]] = collections.deque()

    def arrived(keep: int) -> Iterator[Tensor]:
        while len(copies) > keep:
            pinned, copied = copies.popleft()
            copied.synchronize()
            yield pinned.clone()  # pinned memory is scarce

    for sketch in sketches:
        if sketch.is_cuda:
            pinned = sketch.to("cpu", non_blocking=True)
            copies.append((pinned, torch.cuda.current_stream(sketch.device).record_event()))
            yield from arrived(COPIES_IN_FLIGHT)
        else:
            yield sketch.cpu()
    yield from arrived(0)
