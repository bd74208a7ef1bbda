"""The two-sided method on models that are not dense language models, beside the peers.

The weights are random and in bfloat16, and images are channels-last. It needs timm and peft.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import sjlt
from benchmarks.workloads import models, setups
from benchmarks.workloads.attribution_peers import bergson
from benchmarks.workloads.comparisons import Comparison, check, compare
from benchmarks.workloads.models import BATCHES, Cost, K, Loss
from benchmarks.workloads.setups import classifier_losses
from sjlt.attribution import GradientSketcher, sketch_dataset

VMAP_BYTES = 2**34  # of per-sample gradients at once

Job = tuple[nn.Module, Loss, list[Tensor]]


def images(name: str, samples: int, side: int, device: str) -> Job:
    model = setups.from_timm(name, device, torch.bfloat16)
    x = torch.randn(samples, side, side, 3, device=device, dtype=torch.bfloat16).movedim(-1, 1)
    return model.to(memory_format=torch.channels_last), classifier_losses(model), [x] * BATCHES


def encoder(batch_first: bool, device: str) -> Job:
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    model.to(device, torch.bfloat16).eval()
    x = torch.randn(64, 256, 1024, device=device, dtype=torch.bfloat16)

    def pooled(x: Tensor) -> Tensor:
        return model(x).mean(1) if batch_first else model(x.transpose(0, 1)).mean(0)

    return model, classifier_losses(pooled), [x] * BATCHES


def experts(device: str) -> Job:
    sizes = {"num_hidden_layers": 4, "intermediate_size": 1024}
    model = models.build("AutoModelForCausalLM", "OlmoeConfig", device, **sizes)
    return model, models.text_losses(model), models.texts(model, 16, 512, BATCHES)


def llama(device: str, rank: int) -> Job:
    import peft

    model = models.llama("1B", device)
    config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False).eval()
    return model, models.text_losses(model), models.texts(model, 8, 1024, BATCHES)


def packed(device: str) -> Job:
    model, loss, *_ = setups.packed_llama(device)
    return model, loss, models.texts(model, 4, 2048, BATCHES)


KINDS: dict[str, Callable[[str], Job]] = {
    "ResNet-50, 128 × 224²": functools.partial(images, "resnet50", 128, 224),
    "ResNet-18, 512 × 32²": functools.partial(images, "resnet18", 512, 32),
    "ConvNeXt-T, 128 × 224²": functools.partial(images, "convnext_tiny", 128, 224),
    "ViT-B/16, 128 × 224²": functools.partial(images, "vit_base_patch16_224", 128, 224),
    "TransformerEncoder, 64 × 256": functools.partial(encoder, True),
    "TransformerEncoder, tokens first": functools.partial(encoder, False),
    "OLMoE, 16 × 512": experts,
    "Llama 1B, 16 texts in 4 × 2048": packed,
    "Llama 1B with LoRA, 8 × 1024": functools.partial(llama, rank=64),
}


@models.without_alarms()
def sketch_costs(model: nn.Module, loss: Loss, batches: list[Tensor]) -> dict[str, Cost]:
    run = models.sketching(model, loss, "never")
    costs = {"twosided": models.cost(run, batches)}
    costs["twosided, audited"] = models.audited_cost(model, loss, batches)
    alone = run([batches[0][-1:]])
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    first = models.sketching(model, loss, "sometimes")(batches[:1])
    costs["a new sketcher's first batch"] = (
        time.perf_counter() - began,
        torch.cuda.max_memory_allocated(),
    )
    # bfloat16 moves a sample's gradient by some per cent when its batch changes.
    check("the last sample", first[-len(alone) :], alone, 0.25)
    return costs


def vmap_cost(model: nn.Module, batches: list[Tensor]) -> Cost:
    """As TRAK takes gradients, with sjlt's projection."""
    weights = {name: each.detach() for name, each in model.named_parameters()}
    size = max(1, VMAP_BYTES // sum(each.nbytes for each in weights.values()))

    def loss(weights: Any, x: Tensor) -> Tensor:
        def pooled(x: Tensor) -> Tensor:
            y = functional_call(model, weights, x)
            return y if y.dim() == 2 else y.flatten(0, 1).mean(0, keepdim=True)

        is_second = (
            isinstance(model, nn.TransformerEncoder) and not model.layers[0].self_attn.batch_first
        )
        return classifier_losses(pooled)(x.unsqueeze(int(is_second)))[0]

    def step(x: Tensor) -> None:
        for own in x.split(size):
            sjlt.project(vmap(grad(loss), (None, 0))(weights, own), K, seed=0)

    return models.step_cost(step, batches[:2])


def model_kinds(device: str) -> Iterator[Comparison]:
    for name, make in KINDS.items():
        model, loss, batches = job = make(device)
        costs = {"plain": models.plain_cost(*job)}
        costs |= sketch_costs(*job)
        if batches[0].is_floating_point():
            with contextlib.suppress(torch.OutOfMemoryError):
                costs["vmap(grad)"] = vmap_cost(model, batches)
        elif "LoRA" in name and "bergson" in models.installed_peers():
            with bergson(model.base_model.model, loss, only_adapters=True) as step:
                costs["bergson"] = models.step_cost(step, batches)
        yield models.comparison(name, costs)
        del model, loss, batches, job


def cpu_convolutions(device: str) -> Iterator[Comparison]:
    """In float32, beside a loop that only takes each sample's gradient."""
    model, loss, (batch, *_) = images("resnet18", 32, 32, device)
    weights, x = list(model.float().parameters()), batch.float()

    def gradients(image: Tensor) -> list[Tensor]:
        return [each[None] for each in torch.autograd.grad(loss(image[None]), weights)]

    def loop() -> None:
        for image in x:
            gradients(image)

    with GradientSketcher(model, K, seed=0, method="exact", audit="never") as sketcher:
        run = functools.partial(sketch_dataset, sketcher, [x], loss, progress=False)
        check("ResNet-18", run()[-1:], sjlt.project(gradients(x[-1]), K, seed=0), 1e-3)
        yield compare("ResNet-18, 32 × 32²", "", device, {"sjlt": run, "a loop": loop})
