"""Shares a model's trainable parameters out among blocks. See docs/matrix-format.md."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from sjlt import _checks
from sjlt._core import masks as _masks
from sjlt._core.matrix import Matrix
from sjlt._modules.grass import FactGraSSProjection, GraSSProjection
from sjlt.attribution import _blocks, _layers
from sjlt.attribution._blocks import Block

METHODS = ("exact", "grass", "factgrass")
FIRST_BLOCK_STREAM = 5
ADVICE = "Freeze it with requires_grad_(False), or project the result of vmap(grad(...)) instead."


class Layer(NamedTuple):
    name: str
    module: nn.Module
    rule: _layers.Rule


class Part(NamedTuple):
    layer: str  # where a sketch per layer files it
    parameters: list[Tensor]
    block: Block


@dataclass
class Settings:
    matrix: Matrix
    method: str
    per_layer: bool
    mask_size: int
    rescale: bool


def find_layers(model: nn.Module, names: dict[Tensor, str]) -> dict[Tensor, list[Layer]]:
    """For each trainable parameter, in order, the layers that use it. The first is its owner."""
    users: dict[Tensor, list[Layer]] = {parameter: [] for parameter in names}
    for name, module in model.named_modules():
        own = [parameter for parameter in module.parameters(recurse=False) if parameter in users]
        if own and (rule := _layers.rule_for(module)):
            for parameter in own:
                users[parameter].append(Layer(name, module, rule))
    for parameter, name in names.items():
        if nn.parameter.is_lazy(parameter) or _checks.is_distributed(parameter):
            raise TypeError(f"cannot sketch {name}, which is a {type(parameter).__name__}")
        _checks.float_dtype(name, parameter.dtype)
    if unknown := [names[parameter] for parameter, layers in users.items() if not layers]:
        kind = type(model.get_submodule(unknown[0].rpartition(".")[0])).__name__
        others = f", nor {len(unknown) - 1} more such as {unknown[-1]}" if unknown[1:] else ""
        raise ValueError(f"cannot sketch {unknown[0]}, a parameter of {kind}{others}. {ADVICE}")
    return users


def make_parts(users: dict[Tensor, list[Layer]], settings: Settings) -> list[Part]:
    users = {parameter: layers for parameter, layers in users.items() if parameter.numel()}
    owned: dict[str, list[Tensor]] = defaultdict(list)
    for parameter, layers in users.items():
        owned[layers[0].name].append(parameter)
    if settings.method == "exact":
        starts = dict(zip(users, _blocks.first_columns(list(users)), strict=False))
        return [
            Part(
                name,
                own,
                _blocks.Exact({each: settings.matrix.shifted(starts[each]) for each in own}),
            )
            for name, own in owned.items()
        ]
    if settings.method == "grass" and not settings.per_layer:
        return [_masked("", list(users), settings, settings.matrix.seed)]

    seeds = _block_seeds(settings.matrix.seed)
    parts = []
    for name, own in owned.items():
        if settings.method == "factgrass" and (factored := _factored_parameters(own, users)):
            parts.append(_factored(users[factored[0]][0], factored, settings, next(seeds)))
            own = [parameter for parameter in own if parameter not in set(factored)]
        if own:
            parts.append(_masked(name, own, settings, next(seeds)))
    return parts


def _block_seeds(seed: int) -> Iterator[int]:
    for stream in range(FIRST_BLOCK_STREAM, _checks.MAX_INT64):
        yield _masks.derived_seed(seed, stream)


def _shared_options(like: Tensor, settings: Settings, seed: int) -> dict[str, Any]:
    k, c = settings.matrix[:2]
    return {"proj_dim": k, "c": c, "rescale": settings.rescale, "device": like.device, "seed": seed}


def _masked(layer: str, parameters: list[Tensor], settings: Settings, seed: int) -> Part:
    d = _blocks.first_columns(parameters)[-1]
    options = _shared_options(parameters[0], settings, seed)
    grass = GraSSProjection(d, mask=min(d, settings.mask_size), **options)
    return Part(layer, parameters, _blocks.Masked(parameters, grass))


def _factored_parameters(own: list[Tensor], users: dict[Tensor, list[Layer]]) -> list[Tensor]:
    """The layer's weight if every use of it is factored, and then its bias if that is its alone."""
    weight = users[own[0]][0].module.weight
    if not any(each is weight for each in own):
        return []
    assert isinstance(weight, Tensor)
    layers = users[weight]
    rules = {layer.rule for layer in layers}
    # An embedding's one-hot factor must be the output side.
    is_mixed = layers[0].rule is _layers.transposed_linear and _layers.embedding in rules
    if is_mixed or not rules <= set(_layers.FACTORED):
        return []
    return [weight, *(each for each in own if each is not weight and len(users[each]) == 1)]


def _factored(layer: Layer, parameters: list[Tensor], settings: Settings, seed: int) -> Part:
    weight, *bias = parameters
    transposed = layer.rule is _layers.transposed_linear
    inputs, outputs = weight.shape if transposed else weight.shape[::-1]
    side = _masks.side_of(settings.mask_size)
    factgrass = FactGraSSProjection(
        inputs,
        outputs,
        bias=bool(bias),
        input_mask=min(side, inputs + len(bias)),
        output_mask=min(side, outputs),
        **_shared_options(weight, settings, seed),
    )
    return Part(layer.name, parameters, _blocks.Factored(weight, transposed, factgrass))
