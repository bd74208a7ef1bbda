"""One explanation, with the sketch of its query, beside sketching the query and the sample.

The models are Hugging Face's, with random weights. The sketches are two-sided, with k = 262,144.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from benchmarks.workloads import models
from benchmarks.workloads.comparisons import Comparison
from benchmarks.workloads.setups import classifier_losses
from sjlt.attribution import GradientSketcher, next_token_losses, sketch_dataset
from sjlt.attribution._explain import explain

K = 262_144
TOKENS = 256
REPEATS = 5
TARGET = 3

Job = tuple[Any, models.Loss, list[Tensor]]  # with a query and a sample


def causal(model: Any) -> Job:
    return model, models.text_losses(model), models.texts(model, 1, TOKENS, 2)


def gpt2(device: str) -> Job:
    return causal(models.build("AutoModelForCausalLM", "GPT2Config", device, n_layer=6))


def llama(device: str) -> Job:
    return causal(models.llama("1B", device))


def experts(device: str) -> Job:
    sizes = {"num_hidden_layers": 4, "intermediate_size": 1024}
    return causal(models.build("AutoModelForCausalLM", "OlmoeConfig", device, **sizes))


def t5(device: str) -> Job:
    model = models.build("AutoModelForSeq2SeqLM", "T5Config", device)

    def loss(ids: Tensor) -> Tensor:
        targets = ids[:, : TOKENS // 4]
        return next_token_losses(model(ids, decoder_input_ids=targets).logits, targets)

    return model, loss, models.texts(model, 1, TOKENS, 2)


def classifier(config: str, device: str) -> Job:
    model = models.build("AutoModelForImageClassification", config, device, num_labels=1000)
    images = torch.randn(2, 1, 3, 224, 224, device=device, dtype=model.dtype)
    return model, classifier_losses(lambda x: model(x.to(model.dtype)).logits), list(images)


JOBS: dict[str, Callable[[str], Job]] = {
    "GPT-2, 6 layers": gpt2,
    "Llama 1B": llama,
    "T5-small": t5,
    "OLMoE, 4 layers": experts,
    "ResNet-50": lambda device: classifier("ResNetConfig", device),
    "ViT-B/16": lambda device: classifier("ViTConfig", device),
}
TOO_LARGE_FOR_A_CPU = llama, experts


def seconds(call: Callable[[], object]) -> float:
    """By the host's clock, as each call ends with a copy to the host."""
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


@models.without_alarms()
def measured(name: str, job: Job) -> Comparison:
    model, loss, (query, sample) = job
    names = [name for name, _ in model.named_parameters()]
    # `Index` gives each parameter a factor too. An audit would flatter the ratio.
    factors = dict.fromkeys(names, 0.5)
    sketcher = GradientSketcher(model, K, seed=0, method="twosided", factors=factors, audit="never")

    def sketch(batch: Tensor) -> Tensor:
        return sketch_dataset(sketcher, [batch], loss, progress=False)[0]

    def sketch_both() -> tuple[Tensor, Tensor]:
        return sketch(query), sketch(sample)

    def explained() -> float:
        return explain(sketcher, sketch(query).double(), sample, loss).score

    of_query, of_sample = (each.double() for each in sketch_both())
    # bfloat16 moves a gradient by some per cent.
    if not abs(explained() - of_query @ of_sample) <= 0.05 * of_query.norm() * of_sample.norm():
        raise AssertionError(f"the explanation of {name} is wrong")
    times = {"sjlt": seconds(explained), "two sketches": seconds(sketch_both)}
    return {"name": name, "times": times}


def explanations(device: str) -> Iterator[Comparison]:
    for name, make in JOBS.items():
        yield measured(name, make(device))


def on_cpu(device: str) -> Iterator[Comparison]:
    """In float32."""
    for name, make in JOBS.items():
        if make not in TOO_LARGE_FOR_A_CPU:
            model, loss, batches = make(device)
            yield measured(name, (model.float(), loss, batches))


def table(comparisons: list[Comparison]) -> str:
    rows = [["model", "explanation, ms", "two sketches, ms", "ratio", "target"], ["---"] * 5]
    for each in comparisons:
        own, sketches = each["times"]["sjlt"], each["times"]["two sketches"]
        cells = f"{own * 1e3:,.1f}", f"{sketches * 1e3:,.1f}", f"{own / sketches:.2f}"
        rows.append([each["name"], *cells, f"≤ {TARGET}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
