"""The time of each further batch through each call, beside a plain forward and backward pass."""

import contextlib
import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.workloads import models, setups
from benchmarks.workloads.comparisons import Comparison, check
from benchmarks.workloads.models import Cost, Loss
from benchmarks.workloads.setups import Job
from sjlt.attribution import GradientSketcher, sketch_dataset, sketch_to_store

BATCHES = 9
TIMED_BATCHES = 5  # the last ones
STORE, DATASET, RECORD = "sketch_to_store", "sketch_dataset", "record"


class Case(NamedTuple):
    name: str
    make: Callable[[str], Job]
    batch_size: int
    k: int
    calls: tuple[str, ...]


@contextlib.contextmanager
def clock(device: str) -> Iterator[tuple[Callable[[], None], list[float]]]:
    """Gives a function that marks a time, and a list that gets the seconds between the marks.

    On a GPU a mark passes once both the host and the GPU have come to it.
    """
    seconds: list[float] = []
    if device == "cpu":
        times: list[float] = []
        yield lambda: times.append(time.perf_counter()), seconds
        seconds += [end - start for start, end in itertools.pairwise(times)]
        return
    events: list[torch.cuda.Event] = []

    def mark() -> None:
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()

    yield mark, seconds
    torch.cuda.synchronize()
    seconds += [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]


def further_batch(run: Callable[[Loss], object], loss: Loss, device: str) -> Cost:
    """The median time from one call of the loss to the next, at the end of a job."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with clock(device) as (mark, seconds):

        def marked_loss(batch: Tensor) -> Tensor:
            mark()
            return loss(batch)

        run(marked_loss)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    return statistics.median(seconds[-TIMED_BATCHES:]), peak


@models.without_alarms()
def measure(case: Case, device: str) -> Comparison:
    """Each call's result is checked against an audited one. The timed batches are not audited."""
    job = case.make(device)
    samples = job.draw(BATCHES * case.batch_size)
    batches = samples.split(case.batch_size)
    expected = models.sketching(job.model, job.loss, "always", k=case.k)(batches[-1:])
    sketcher = GradientSketcher(job.model, case.k, seed=0, method="twosided", audit="never")

    def plain(loss: Loss) -> None:
        for batch in batches:
            loss(batch).mean().backward()
            job.model.zero_grad()

    def in_memory(loss: Loss) -> None:
        sketches = sketch_dataset(sketcher, batches, loss, progress=False)
        check(case.name, sketches[-len(expected) :], expected, 0.1)

    def to_store(loss: Loss) -> None:
        with tempfile.TemporaryDirectory() as folder:
            options = {"batch_size": case.batch_size, "bits": 1, "progress": False}
            store = sketch_to_store(sketcher, samples, loss, folder, **options)
            check(case.name, store[-1], expected[-1], 0.9)  # 1 bit errs by up to 0.76

    def in_training(loss: Loss) -> None:
        for batch in batches:
            sketcher.record(loss, batch).mean().backward()
            sketches = sketcher.collect()
            job.model.zero_grad()
        check(case.name, sketches.cpu(), expected, 0.25)

    costs = {"plain": further_batch(plain, job.own_loss or job.loss, device)}
    if job.own_loss:
        costs["plain, with next_token_losses"] = further_batch(plain, job.loss, device)
    runs = {DATASET: in_memory, STORE: to_store, RECORD: in_training}
    costs |= {call: further_batch(runs[call], job.loss, device) for call in case.calls}
    return models.comparison(case.name, costs)


def measure_all(cases: list[Case], device: str) -> Iterator[Comparison]:
    for case in cases:
        yield measure(case, device)
        gc.collect()


def _llama(tokens: int) -> Callable[[str], Job]:
    return lambda device: setups.language(models.llama("1B", device), tokens)


def _language(family: str, tokens: int, **sizes: int) -> Callable[[str], Job]:
    def make(device: str) -> Job:
        model = setups.from_transformers("CausalLM", family, device, torch.bfloat16, **sizes)
        return setups.language(model, tokens)

    return make


def _resnet(depth: int, side: int, dtype: torch.dtype, last: bool) -> Callable[[str], Job]:
    return lambda device: setups.images(
        setups.from_timm(f"resnet{depth}", device, dtype), side, channels_last=last
    )


LARGE_K = 262_144
BOTH = STORE, DATASET
CASES = [
    Case("Llama 1B, 8 × 1024, k = 262,144", _llama(1024), 8, LARGE_K, BOTH),
    Case("Llama 1B, 128 × 64, k = 262,144", _llama(64), 128, LARGE_K, (STORE,)),
    Case("GPT-2, 32 × 512, k = 262,144", _language("GPT2", 512), 32, LARGE_K, BOTH),
    Case("GPT-2, 256 × 32, k = 262,144", _language("GPT2", 32), 256, LARGE_K, (STORE,)),
    Case("GPT-2, 1 × 64, k = 262,144", _language("GPT2", 64), 1, LARGE_K, (DATASET,)),
    Case(
        "ResNet-34, 192 × 160², k = 65,536",
        _resnet(34, 160, torch.bfloat16, True),
        192,
        65_536,
        BOTH,
    ),
    Case(
        "ResNet-50 in float32, channels first, 64 × 224², k = 65,536",
        _resnet(50, 224, torch.float32, False),
        64,
        65_536,
        BOTH,
    ),
    Case(
        "ResNet-18, 512 × 32², k = 4096",
        _resnet(18, 32, torch.bfloat16, True),
        512,
        4096,
        (DATASET,),
    ),
    Case(
        "OLMoE with 4 layers, 16 × 512, k = 4096",
        _language("Olmoe", 512, num_hidden_layers=4, intermediate_size=1024),
        16,
        4096,
        (DATASET,),
    ),
    Case(
        "Llama 1B, 16 texts packed in 4 × 2048, k = 4096", setups.packed_llama, 4, 4096, (DATASET,)
    ),
]


def steps(device: str) -> Iterator[Comparison]:
    return measure_all(CASES, device)
