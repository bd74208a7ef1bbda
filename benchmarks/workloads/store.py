"""Writing a store beside `sketch_dataset`, and resuming one."""

import functools
import resource
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.workloads import models
from benchmarks.workloads.comparisons import Comparison, check
from benchmarks.workloads.models import K
from sjlt.attribution import GradientSketcher, next_token_losses, sketch_dataset, sketch_to_store


def seconds(call: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    began = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - began


def quickest(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """In turns, so that a slow spell of the machine hits them all."""
    times = [{name: seconds(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in times) for name in calls}


def to_new_store(parent: str, sketcher: GradientSketcher, *job: Any, **options: Any) -> Any:
    path = Path(parent, uuid.uuid4().hex)
    return sketch_to_store(sketcher, *job, path, progress=False, **options)


def plain_writing(model: Any, parent: str) -> Comparison:
    """The whole call counts: the checksums of the weights, and every sync of a file."""
    dataset, results = torch.randint(3, model.config.vocab_size, (60 * 128, 64)), {}
    sketcher, losses = (
        GradientSketcher(model, K, seed=0, method="twosided"),
        models.text_losses(model),
    )

    def loss(ids: Tensor) -> Tensor:
        return losses(ids.to(model.device))

    def in_memory() -> None:
        results["memory"] = sketch_dataset(sketcher, DataLoader(dataset, 128), loss, progress=False)

    def to_store() -> None:
        results["store"] = to_new_store(parent, sketcher, dataset, loss, batch_size=128)

    times = quickest({"sketch_dataset": in_memory, "sketch_to_store": to_store}, 2)
    check("the store", results["store"][:], results["memory"], 0.05)
    return {"name": "GPT-2, 60 batches of 128 × 64", "times": times}


def by_length(model: Any, parent: str) -> Comparison:
    """Lengths are uniform on a logarithmic scale."""
    lengths = (100 * 10 ** torch.rand(2048)).long()
    texts = [torch.randint(3, model.config.vocab_size, (length,)) for length in lengths.tolist()]
    sketcher, results, tokens = GradientSketcher(model, K, seed=0, method="twosided"), {}, {}

    def write(name: str, **options: Any) -> None:
        def loss(batch: list[Tensor]) -> Tensor:
            ids = pad_sequence(batch, batch_first=True).to(model.device)
            tokens[name] += ids.numel()
            return next_token_losses(model(ids).logits, ids, attention_mask=ids > 0)

        tokens[name] = 0
        results[name] = to_new_store(parent, sketcher, texts, loss, collate_fn=list, **options)

    options = {"batch_size": 256, "lengths": lengths, "max_tokens": 16_384}
    calls = {"batches of 16": {"batch_size": 16}, "max_tokens=16384": options}
    times = quickest({a: functools.partial(write, a, **b) for a, b in calls.items()}, 2)
    check("the rows", *(each[:] for each in results.values()), 0.25)
    shares = {f"padding, {name}": 1 - int(lengths.sum()) / each for name, each in tokens.items()}
    return {"name": "GPT-2, 2,048 texts of 100 to 1,000 tokens", "times": times, "ratios": shares}


def writing(device: str) -> Iterator[Comparison]:
    gpt2 = models.build("AutoModelForCausalLM", "GPT2Config", device)
    with tempfile.TemporaryDirectory() as parent:
        yield plain_writing(gpt2, parent)
        yield by_length(gpt2, parent)


def resuming(device: str) -> Iterator[Comparison]:
    """With a tiny model, so that the store's own work shows."""
    model = nn.Linear(8, 8)

    def case(samples: int, folder: str) -> Comparison:
        dataset = TensorDataset(torch.randn(samples, 8), torch.randint(8, (samples,)))

        def loss(batch: list[Tensor]) -> Tensor:
            return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

        job = GradientSketcher(model, 64, seed=0), dataset, loss, folder
        run = functools.partial(sketch_to_store, *job, batch_size=1024, progress=False)
        times = {"writing": seconds(run), "running again": seconds(run)}
        times["a DataLoader's pass"] = seconds(lambda: all(DataLoader(dataset, 1024)))
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        sizes = {"the process's peak, less the data": peak - 40 * samples}
        return {"name": f"{samples:,} rows of 64", "times": times, "bytes": sizes}

    for samples in (10**5, 10**6, 10**7):
        with tempfile.TemporaryDirectory() as folder:
            yield case(samples, folder)


def table(comparisons: list[Comparison]) -> str:
    formats = {"times": ("{:,.1f} ms", 1e3), "bytes": ("{:,.0f} MB", 1e-6), "ratios": ("{:.3f}", 1)}
    rows = [["work", "part", "figure"], ["---"] * 3]
    for case in comparisons:
        for part, (form, scale) in formats.items():
            rows += [
                [case["name"], a, form.format(b * scale)] for a, b in case.get(part, {}).items()
            ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
