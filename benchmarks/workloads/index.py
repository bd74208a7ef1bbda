"""An index with its defaults, beside the plain passes or the sketches that each call needs."""

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import explanations, models
from benchmarks.workloads.comparisons import Comparison
from sjlt.attribution import Index, next_token_losses, sketch_dataset

SAMPLES = 4096
TOKENS = 128
BATCH_SIZE = 128
CURVATURE_ROWS = 16_384
QUERIES = 1, 256


def once(call: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    result = call()
    return result, time.perf_counter() - began


def timed(name: str, seconds: float, others: dict[str, float]) -> Comparison:
    return {"name": name, "target": "", "floor": None, "times": {"sjlt": seconds, **others}}


def index_of_texts(device: str) -> Iterator[Comparison]:
    model = models.build("AutoModelForCausalLM", "GPT2Config", device)
    texts = torch.randint(model.config.vocab_size, (SAMPLES, TOKENS))

    def loss(batch: Tensor, sample: bool = False) -> Tensor:
        ids = batch.to(device)
        return next_token_losses(model(ids).logits, ids, sample=sample)

    step_seconds, _ = models.plain_cost(model, loss, list(texts.split(BATCH_SIZE)))
    passes = step_seconds * (2 * SAMPLES + CURVATURE_ROWS) / BATCH_SIZE
    options: Any = {"curvature_loss": functools.partial(loss, sample=True), "progress": False}
    with tempfile.TemporaryDirectory() as folder, models.without_alarms():
        build = functools.partial(Index.build, folder, model, texts, loss, batch_size=BATCH_SIZE)
        _, seconds = once(functools.partial(build, curvature_rows=CURVATURE_ROWS, **options))
        yield timed(f"GPT-2, building on {SAMPLES:,} × {TOKENS}", seconds, {"plain passes": passes})

        index, seconds = once(lambda: Index(folder, model, loss))
        yield timed("Opening", seconds, {})
        (_, rows), seconds = once(lambda: index.search(texts[:1]))
        yield timed("The first search", seconds, {})
        if rows[0, 0] != 0:
            raise AssertionError("a training text does not find itself")

        def sketching(count: int) -> float:
            batches = texts[:count].split(BATCH_SIZE)
            call = functools.partial(sketch_dataset, index.sketcher, batches, loss, progress=False)
            return explanations.seconds(call)

        for count in QUERIES:
            seconds = explanations.seconds(functools.partial(index.search, texts[:count]))
            yield timed(f"A search for {count}", seconds, {"their sketches": sketching(count)})
        seconds = explanations.seconds(lambda: index.explain(texts[0], texts[1]))
        yield timed("An explanation", seconds, {"two sketches": 2 * sketching(1)})
        yield timed("self_scores", once(index.self_scores)[1], {})
