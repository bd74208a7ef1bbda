"""The loop over a data set."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from sjlt.attribution._sketcher import GradientSketcher


def sketch_dataset(
    sketcher: GradientSketcher,
    batches: Iterable[Any],
    loss: Callable[[Any], Tensor],
    *,
    progress: bool = True,
) -> Any:
    """Sketches every sample, and leaves the parameters' `.grad` as it was.

    Args:
        sketcher: of the model that `loss` calls.
        batches: such as a DataLoader that does not shuffle.
        loss: takes a batch, and returns each sample's loss or their sum.
        progress: show a progress bar.

    Returns:
        On the CPU, a (samples, proj_dim) tensor, or a dict of them if the sketcher is per layer.
    """
    from tqdm.auto import tqdm  # in a notebook without widgets, importing it warns

    saved = {parameter: parameter.grad for parameter in sketcher._names}
    sketches = []
    try:
        for batch in tqdm(batches, "Sketching", disable=not progress, unit="batch"):
            sketcher._reset()
            for parameter in saved:
                parameter.grad = None
            with torch.enable_grad():
                loss(batch).sum().backward()
            sketches.append(tree_map(Tensor.cpu, sketcher.collect()))
    finally:
        sketcher._reset()
        for parameter, gradient in saved.items():
            parameter.grad = gradient
    if not sketches:
        raise ValueError("batches must hold at least one batch, but is empty")
    return tree_map(lambda *parts: torch.cat(parts), *sketches)
