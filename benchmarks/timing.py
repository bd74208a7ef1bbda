"""How time is measured, and the floor that it is compared with."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from benchmarks.cases import Case

# More than any cache holds.
ROTATED_BYTES = 400e6


def rotating_inputs(case: Case, device: str) -> list[Tensor]:
    first = case.random_input(device)
    count = min(64, int(ROTATED_BYTES // (first.numel() * first.element_size())) + 1)
    return [first] + [case.random_input(device) for _ in range(count - 1)]


@contextlib.contextmanager
def determinism(wanted: bool) -> Iterator[None]:
    torch.use_deterministic_algorithms(wanted)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def seconds(
    call: Callable[[Tensor], object], inputs: Sequence[Tensor], span: float = 0.01
) -> float:
    """The time of one call: the median of three batches of calls, each lasting about `span`."""
    rotation = itertools.cycle(inputs)

    def batch(calls: int) -> float:
        if not inputs[0].is_cuda:
            began = time.perf_counter()
            for _ in range(calls):
                call(next(rotation))
            return (time.perf_counter() - began) / calls
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if calls > 1:
            call(next(rotation))  # so that the clock does not start on an idle GPU
        start.record()
        for _ in range(calls):
            call(next(rotation))
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    batch(1)
    calls = max(1, min(2000, round(span / batch(1))))
    return statistics.median(batch(calls) for _ in range(3))


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written per second, in a copy of 1 GiB on the GPU."""
    source = torch.randn(2**28, device="cuda")
    return 2 * 2**30 / seconds(torch.empty_like(source).copy_, [source], span=0.05)


def floor_seconds(case: Case, inputs: Sequence[Tensor], span: float = 0.3) -> float:
    """On a GPU, input, output and tables at the speed of a copy. On the CPU, one `x.sum()`."""
    if inputs[0].is_cuda:
        return case.bytes / copy_bandwidth()
    return seconds(torch.sum, inputs, span)
