"""The layers that a sketcher covers, and the per-sample gradients of each."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sjlt._backend import operators as _operators
from sjlt._core.grass import as_tokens
from sjlt.attribution._gradients import Gradient, Lookup, Outer, Summed

# Takes a layer, its input and the gradient of its output. Gives gradients by parameter name.
Rule = Callable[[Any, Tensor, Tensor], dict[str, Gradient]]


def rule_for(layer: nn.Module) -> Rule | None:
    kind = type(layer)
    names = {name for name, _ in layer.named_parameters(recurse=False)}
    # Hooks such as pruning and weight_norm compute the weight from parameters with other names.
    is_plain = "weight" in names and names <= {"weight", "bias"}
    if not is_plain or next(layer.children(), None) is not None:
        return None
    if kind.forward is nn.Linear.forward:
        return linear
    if kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers."):
        return transposed_linear
    if isinstance(layer, nn.Embedding) and layer.scale_grad_by_freq:
        return None  # its gradient depends on the rest of the batch
    if kind.forward is nn.Embedding.forward:
        return embedding
    if kind.forward is nn.LayerNorm.forward:
        return layer_norm
    is_norm = any("Norm" in base.__name__ for base in kind.__mro__)
    if is_norm or isinstance(layer, (nn.modules.conv._ConvNd, nn.Linear, nn.Embedding)):
        return differentiate
    return None


def linear(layer: nn.Module, x: Tensor, delta: Tensor) -> dict[str, Gradient]:
    delta = as_tokens(delta)
    return {"weight": Outer(delta, as_tokens(x), delta.dtype), "bias": Summed(delta)}


def transposed_linear(layer: nn.Module, x: Tensor, delta: Tensor) -> dict[str, Gradient]:
    delta = as_tokens(delta)
    return {"weight": Outer(as_tokens(x), delta, delta.dtype), "bias": Summed(delta)}


def embedding(layer: nn.Embedding, ids: Tensor, delta: Tensor) -> dict[str, Gradient]:
    if layer.padding_idx is not None:
        delta = delta.masked_fill(ids[..., None] == layer.padding_idx, 0)
    ids = as_tokens(ids[..., None])[..., 0]
    return {"weight": Lookup(ids, as_tokens(delta), len(layer.weight))}


# Their weights' gradients are sums of outer products, which FactGraSS needs.
FACTORED = (linear, transposed_linear, embedding)


def layer_norm(layer: nn.LayerNorm, x: Tensor, delta: Tensor) -> dict[str, Gradient]:
    features = len(layer.normalized_shape)
    x, delta = (as_tokens(each.flatten(-features)) for each in (x, delta))
    x = x.to(_operators.result_dtype(delta, True))
    normalised = nn.functional.layer_norm(x, x.shape[-1:], eps=layer.eps)
    return {"weight": Summed(normalised.mul_(delta)), "bias": Summed(delta)}


def differentiate(layer: nn.Module, x: Tensor, delta: Tensor) -> dict[str, Gradient]:
    """Runs the layer again under vmap, in at least float32, and forms its gradients."""
    dtype = _operators.result_dtype(delta, True)

    def widened(tensor: Tensor) -> Tensor:
        return tensor.detach().to(dtype) if tensor.is_floating_point() else tensor

    # A stand-in, so that the layer's hooks and running statistics are left alone.
    stand_in = copy.copy(layer)
    vars(stand_in)["_buffers"] = dict(layer._buffers) | {
        name: None if layer.training and name.startswith("running_") else widened(buffer).clone()
        for name, buffer in layer.named_buffers()
    }

    def weighted_output(weights: dict[str, Tensor], sample: Tensor, weighting: Tensor) -> Tensor:
        vars(stand_in)["_parameters"] = dict(layer._parameters) | weights
        output: Tensor = type(layer).forward(stand_in, sample[None])
        return (output[0] * weighting).sum()

    weights = {name: widened(weight) for name, weight in layer.named_parameters()}
    per_sample = torch.func.vmap(torch.func.grad(weighted_output), in_dims=(None, 0, 0))
    gradients = per_sample(weights, widened(x), widened(delta))
    return {name: Summed(each.reshape(len(x), 1, -1)) for name, each in gradients.items()}
