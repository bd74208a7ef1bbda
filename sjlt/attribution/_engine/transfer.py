"""Finishes each batch's sketches and moves them to the host, while the GPU does the next batch."""

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from sjlt.attribution._engine.batches import Result
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._torch_private import no_autocast


def on_host(results: Iterable[Result], plan: Plan) -> Iterator[Tensor]:
    """Gives (layers, samples, k) tensors.

    Many models wait for their stream as they start a batch, and the GPU then idles until the
    host has caught up. So the last of our work goes on another stream, where it fills that gap.
    """
    device, *others = plan.devices
    if device.type != "cuda":
        for result in results:
            yield _finished(result).cpu()
        return
    side = torch.cuda.current_stream(device) if others else _side_stream(device)
    pinned, copied = None, torch.cuda.Event()
    for result in results:
        if pinned is not None:  # a whole batch has been queued since its copy
            copied.synchronize()
            yield pinned
            pinned = None
        side.wait_stream(torch.cuda.current_stream(device))
        for tensor in [result] if isinstance(result, Tensor) else result.waiting_tensors():
            if tensor.device == device:
                tensor.record_stream(side)
        with torch.cuda.stream(side):
            pinned = _finished(result).to("cpu", non_blocking=True)
        copied.record(side)
    if pinned is not None:
        copied.synchronize()
        yield pinned


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, as each stream keeps memory of its own."""
    return torch.cuda.Stream(device)


def _finished(result: Result) -> Tensor:
    with no_autocast():
        return result if isinstance(result, Tensor) else result.stacked()
