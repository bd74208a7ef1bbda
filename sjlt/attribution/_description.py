"""Where sketches come from, so that sketches of two kinds are never mixed or compared."""

import hashlib
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sjlt._integers import ceil_div
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._ranks.sharding import whole
from sjlt.attribution._store.checksums import checksum, start_checksum
from sjlt.attribution._store.manifest import Manifest, differing_values, summarized
from sjlt.attribution._store.packed import MAX_DIRECTIONS

# Sketches in memory carry the checksums of only some tensors, which keeps small calls quick.
MAX_TENSORS = 16  # for each of trainable parameters, frozen ones and buffers
MAX_IN_TRAINING = 2
WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module"


class Origin(NamedTuple):
    settings: dict[str, Any]
    parameters: list[Any]  # the names and shapes of the trainable ones
    weights: Mapping[str, str | Callable[[], str]]  # their checksums, which may not be ready
    in_training: bool = False


# By storage, so that slices keep their origin and whatever a user computes has none.
_ORIGINS: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()


def mark(sketches: Any, origin: Origin) -> Any:
    layers = sketches.values() if isinstance(sketches, dict) else [sketches]
    for layer in layers:
        _ORIGINS[layer.untyped_storage()] = origin
    return sketches


def origin_of(sketches: Any) -> Origin | None:
    return _ORIGINS.get(sketches.untyped_storage()) if type(sketches) is Tensor else None


def origin_of_store(manifest: Manifest) -> Origin:
    return Origin(manifest.settings, manifest.parameters, manifest.weights)


def origin_now(model: nn.Module, plan: Plan, in_training: bool = False) -> Origin:
    """It does not wait for the GPU. Under FSDP2, all ranks must call it."""
    name_of = names_without_wrappers(model)
    if in_training:
        trainable = dict(zip(plan.names, plan.parameters, strict=True))
        chosen = _evenly_spaced(trainable, MAX_IN_TRAINING)
        tensors = {name_of(name): tensor for name, tensor in chosen.items()}
    else:
        tensors = _some_of_each_kind(model, name_of)
    weights = {name: start_checksum(whole(tensor)) for name, tensor in tensors.items()}
    return Origin(_settings(plan), _parameters(plan, name_of), weights, in_training)


def check_comparable(name: str, origin: Origin | None, train: Origin | None) -> None:
    if origin is None or train is None:
        return
    name_in_train = _renamer(origin, train)
    differences = list(differing_values(origin.settings, train.settings))
    parameters = [[name_in_train(key), shape] for key, shape in origin.parameters]
    if parameters != train.parameters:
        differences.append("the trainable parameters differ")
    if differences:
        raise ValueError(
            f"{name} and the training sketches were not made alike, so their scores would mean "
            f"nothing. For the {name}, {summarized(differences)}"
        )

    if train.in_training:  # sketches from a training run are meant to meet queries from its end
        return
    for key, ours in origin.weights.items():
        theirs = train.weights.get(name_in_train(key), ours)
        if _ready(ours) != _ready(theirs):
            differences.append(f"the weights differ in {key}")
    if differences:
        raise ValueError(
            f"{name} and the training sketches were made with other weights. For the {name}, "
            f"{summarized(differences)}. To compare them on purpose, pass a copy: {name}.clone(), "
            "a dict of clones, or store[:].clone(). A Curvature must be fitted on such copies"
        )


def _renamer(source: Origin, target: Origin) -> Callable[[str], str]:
    """From names in `source` to those in `target`. A module around either model adds a prefix."""
    source_name = source.parameters[0][0]
    target_name = target.parameters[0][0]
    source_prefix = _extra_prefix(source_name, target_name)
    target_prefix = _extra_prefix(target_name, source_name)
    return lambda name: target_prefix + name.removeprefix(source_prefix)


def _extra_prefix(name: str, inner_name: str) -> str:
    """Such as "model.", if `name` is `inner_name` with that in front."""
    if name.endswith(f".{inner_name}"):
        return name.removesuffix(inner_name)
    return ""


def _ready(checksum: str | Callable[[], str]) -> str:
    return checksum if isinstance(checksum, str) else checksum()


def describe(
    model: nn.Module, plan: Plan, samples: int, dtype: torch.dtype, bits: int | None
) -> Manifest:
    name_of = names_without_wrappers(model)
    tensors = _tensors_of(model)
    return Manifest(
        id=uuid.uuid4().hex,
        samples=samples,
        dtype=str(dtype).removeprefix("torch."),
        settings=_settings(plan),
        layers=plan.layer_names if plan.settings.per_layer else None,
        parameters=_parameters(plan, name_of),
        weights={name_of(name): checksum(whole(tensor)) for name, tensor in tensors.items()},
        optimizer=_optimizer_checksum(plan),
        bits=bits,
        directions=min(MAX_DIRECTIONS, plan.settings.matrix.k // 4, samples) if bits else 0,
        noise_seed=int(torch.randint(2**32, (), device="cpu")),
        device=device_name(plan.devices[0]),
    )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _settings(plan: Plan) -> dict[str, Any]:
    matrix, method, per_layer, mask_size, rescale, factors = plan.settings
    is_masked = method in ("grass", "factgrass")
    return {
        "proj_dim": matrix.k,
        "c": matrix.c,
        "seed": matrix.seed % 2**64,
        "method": method,
        "per_layer": per_layer,
        "mask_size": mask_size if is_masked else None,
        "rescale": rescale if is_masked else None,
        "factors": list(factors.numbers) if factors else None,
        "side_factors": factors.checksum_of_sides if factors else None,
    }


def _parameters(plan: Plan, name_of: Callable[[str], str]) -> list[Any]:
    named = zip(plan.names, plan.parameters, strict=True)
    return [[name_of(name), list(parameter.shape)] for name, parameter in named]


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in model.state_dict().items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    }


def _some_of_each_kind(model: nn.Module, name_of: Callable[[str], str]) -> dict[str, Tensor]:
    """Some trainable parameters, some frozen ones and some buffers."""
    state = {name_of(name): tensor for name, tensor in _tensors_of(model).items()}
    parameters = list(model.named_parameters())
    trainable = [name for name, parameter in parameters if parameter.requires_grad]
    frozen = [name for name, parameter in parameters if not parameter.requires_grad]
    buffers = [name for name, _ in model.named_buffers()]
    chosen = {}
    for names in (trainable, frozen, buffers):
        tensors = {name: state[name] for name in map(name_of, names) if name in state}
        chosen.update(_evenly_spaced(tensors, MAX_TENSORS))
    return chosen


def _evenly_spaced(tensors: dict[str, Tensor], limit: int) -> dict[str, Tensor]:
    """At most `limit` of them, from the last one backwards."""
    step = max(1, ceil_div(len(tensors), limit))
    return dict(list(tensors.items())[::-step])


def names_without_wrappers(model: nn.Module) -> Callable[[str], str]:
    """So that a store can be resumed with or without DDP, compiling or checkpoint wrappers."""
    outer_modules = model, *model.children()
    is_ddp = any(isinstance(module, DistributedDataParallel) for module in outer_modules)
    prefix = "module." if is_ddp else ""

    def name_of(name: str) -> str:
        parts = [part for part in name.split(".") if part not in WRAPPERS]
        return ".".join(parts).removeprefix(prefix)

    return name_of


def _optimizer_checksum(plan: Plan) -> str | None:
    if plan.adam is None:
        return None
    digest = hashlib.sha256()
    for first, second, betas, eps in plan.adam.moments():
        checksums = [checksum(whole(moment)) for moment in (first, second) if moment is not None]
        constants = [repr(constant) for constant in (*betas, eps)]
        digest.update(" ".join(checksums + constants).encode())
    return digest.hexdigest()[:16]
