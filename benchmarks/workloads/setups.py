"""Models with random weights, each with random data and a loss. It needs timm and transformers."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.workloads import models
from benchmarks.workloads.models import Loss
from sjlt.attribution import next_token_losses


class Job(NamedTuple):
    model: nn.Module
    loss: Loss
    draw: Callable[[int], Tensor]  # gives so many samples, on the CPU
    own_loss: Loss | None = None  # the mean that the model computes itself, given labels


def to_model(model: nn.Module, batch: Tensor) -> Tensor:
    return batch.to(next(model.parameters()).device, non_blocking=True)


def first_class(logits: Tensor) -> Tensor:
    return -logits.float().log_softmax(1)[:, 0]


def classifier_losses(model: Callable[[Tensor], Tensor]) -> Loss:
    return lambda x: first_class(model(x))


def random_ids(vocabulary: int, tokens: int) -> Callable[[int], Tensor]:
    return lambda samples: torch.randint(3, vocabulary, (samples, tokens))


def language(model: Any, tokens: int) -> Job:
    def loss(batch: Tensor) -> Tensor:
        ids = to_model(model, batch)
        return next_token_losses(model(ids).logits, ids)

    def own_loss(batch: Tensor) -> Tensor:
        ids = to_model(model, batch)
        return model(ids, labels=ids).loss

    return Job(model, loss, random_ids(model.config.vocab_size, tokens), own_loss)


def packed(model: Any, lengths: list[int]) -> Job:
    """Each sample is a row of texts with these lengths, so there are more losses than samples."""
    row = torch.cat([torch.arange(length, device=model.device) for length in lengths])

    def loss(batch: Tensor) -> Tensor:
        ids, positions = to_model(model, batch), row.repeat(len(batch), 1)
        logits = model(ids, position_ids=positions).logits
        return next_token_losses(logits, ids, position_ids=positions)

    def own_loss(batch: Tensor) -> Tensor:
        ids = to_model(model, batch)
        return model(ids, position_ids=row.repeat(len(batch), 1), labels=ids).loss

    return Job(model, loss, random_ids(model.config.vocab_size, len(row)), own_loss)


def packed_llama(device: str) -> Job:
    return packed(models.llama("1B", device), [64 * each for each in (5, 11, 3, 13)])


def translation(model: Any, tokens: int) -> Job:
    def loss(batch: Tensor) -> Tensor:
        ids = to_model(model, batch)
        answer = ids[:, : tokens // 2]
        return next_token_losses(model(ids, decoder_input_ids=answer).logits, answer)

    return Job(model, loss, random_ids(model.config.vocab_size, tokens))


def text_classifier(model: Any, tokens: int) -> Job:
    def loss(batch: Tensor) -> Tensor:
        return first_class(model(to_model(model, batch)).logits)

    return Job(model, loss, random_ids(model.config.vocab_size, tokens))


def images(model: nn.Module, side: int, channels_last: bool) -> Job:
    """The samples are bytes, which the loss converts on the model's device."""
    dtype = next(model.parameters()).dtype
    if channels_last:
        model.to(memory_format=torch.channels_last)

    def loss(batch: Tensor) -> Tensor:
        x = to_model(model, batch).to(dtype) / 128 - 1
        return first_class(model(x.movedim(-1, 1) if channels_last else x))

    shape = (side, side, 3) if channels_last else (3, side, side)
    return Job(model, loss, lambda samples: torch.randint(256, (samples, *shape)).byte())


def numbers(model: nn.Module, *shape: int) -> Job:
    dtype = next(model.parameters()).dtype

    def loss(batch: Tensor) -> Tensor:
        return first_class(model(to_model(model, batch).to(dtype)))

    return Job(model, loss, lambda samples: torch.randn(samples, *shape))


def from_timm(name: str, device: str, dtype: torch.dtype) -> nn.Module:
    import timm

    with torch.device(device):
        model = timm.create_model(name)
    for each in model.parameters():
        if each.abs().max() < 1e-4:  # a gate that starts closed
            nn.init.normal_(each, std=0.1)
    return model.to(dtype).eval()


def from_transformers(task: str, family: str, device: str, dtype: torch.dtype, **sizes: Any) -> Any:
    return models.build(f"AutoModelFor{task}", f"{family}Config", device, **sizes).to(dtype)


def perceptron(*widths: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Mean(nn.Module):
    def __init__(self, *dims: int) -> None:
        super().__init__()
        self.dims = dims

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.dims)


def convolutions(dims: int, *channels: int) -> nn.Module:
    kind = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}[dims]
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(channels):
        layers += [kind(inputs, outputs, 3, 2, 1), nn.GroupNorm(8, outputs), nn.SiLU()]
        layers += [kind(outputs, outputs, 3, 1, 1), nn.SiLU()]
    return nn.Sequential(*layers, Mean(*range(2, 2 + dims)), nn.Linear(channels[-1], 10))


def encoder(width: int, depth: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    layers = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
    return nn.Sequential(layers, Mean(1), nn.Linear(width, 10))
