"""The loop over a data set."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from sjlt.attribution._batches.sketching import BatchSketcher, Result
from sjlt.attribution._batches.transfer import on_host
from sjlt.attribution._model import active_dropout
from sjlt.attribution._sketcher import GradientSketcher, State, internals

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

    state = checked_state(sketcher)
    with state.sketching_batches(loss) as sketching:
        shown = tqdm(batches, "Sketching", disable=not progress, unit="batch")
        rows = _Rows(int(shown.total or 1))
        for piece in on_host(sketched(state, sketching, shown), state.plan):
            rows.append(piece)
            del piece
    return state.plan.as_sketch(rows.result())


def checked_state(sketcher: GradientSketcher) -> State:
    if not isinstance(sketcher, GradientSketcher):
        raise TypeError(f"sketcher must be a GradientSketcher, but is {type(sketcher).__name__}")
    state = internals(sketcher)
    if name := active_dropout(state.model):
        message = f"{name} applies dropout, which makes the sketches random: call model.eval()"
        warnings.warn(message, stacklevel=3)
    if state.plan.adam and not state.plan.adam.steps_taken():
        warnings.warn(
            "the optimizer has taken no step, so only the signs of the gradients count: load its "
            "state, or leave out optimizer=",
            stacklevel=3,
        )
    return state


def sketched(
    state: State, sketching: BatchSketcher, batches: Iterable[Any], sizes: Iterable[int] = ()
) -> Iterator[Result]:
    """`sizes` has the number of samples in each batch, if that is known."""
    has_named_slow = has_named_mean = False
    sizes = iter(sizes)
    for batch in batches:
        state.sharding.start_batch()
        yield sketching.sketch(batch, next(sizes, None))
        if sketching.has_seen_mean and not has_named_mean:
            has_named_mean = True
            warnings.warn(
                "the loss is a mean, so the scale of a sketch depends on the rest of its batch: "
                "return each sample's loss, as next_token_losses does, or their sum",
                stacklevel=4,
            )
        if sketching.slow and not has_named_slow:
            has_named_slow = True
            slow = [state.plan.names[index] for index in sorted(sketching.slow)]
            rest = f" and {len(slow) - MAX_NAMED} more" if slow[MAX_NAMED:] else ""
            warnings.warn(
                "taking the slow path, one sample at a time, as no fast path serves "
                f"{', '.join(slow[:MAX_NAMED])}{rest}. The sketches are right all the same",
                stacklevel=4,
            )


class _Rows:
    """Gathers (layers, samples, k) pieces as they come. At the end, the GPU would be idle."""

    def __init__(self, batches: int) -> None:
        self._batches, self._count = batches, 0
        self._layers: list[Tensor] = []

    def append(self, piece: Tensor) -> None:
        first, self._count = self._count, self._count + piece.shape[1]
        if not self._layers:
            self._layers = [own.new_empty(len(own) * self._batches, own.shape[1]) for own in piece]
        for rows, own in zip(self._layers, piece, strict=True):
            if len(rows) < self._count:
                rows.resize_(2 * self._count, rows.shape[1])
            rows[first : self._count] = own

    def result(self) -> list[Tensor]:
        if not self._layers:
            raise ValueError("batches must hold at least one batch, but is empty")
        count = self._count
        return [rows if len(rows) == count else rows[:count].clone() for rows in self._layers]
