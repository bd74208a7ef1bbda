"""Where sketches come from, so that sketches of two kinds are never mixed or compared."""

import hashlib
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._ranks.sharding import whole
from sjlt.attribution._store.checksums import checksum, start_checksum
from sjlt.attribution._store.manifest import Manifest, listed
from sjlt.attribution._store.packed import MAX_DIRECTIONS

# Sketches in memory carry the checksums of only some tensors, which keeps small calls quick.
MAX_TENSORS, MAX_IN_TRAINING = 16, 2  # the first for each of trainable, frozen and buffers
WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module"


class Origin(NamedTuple):
    settings: dict[str, Any]
    parameters: list[Any]  # the names and shapes of the trainable ones
    weights: Mapping[str, str | Callable[[], str]]  # their checksums, which may not be ready
    in_training: bool = False


# By storage, so that slices keep their origin and whatever a user computes has none.
_ORIGINS: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()


def mark(sketches: Any, origin: Origin) -> Any:
    for each in sketches.values() if isinstance(sketches, dict) else [sketches]:
        _ORIGINS[each.untyped_storage()] = origin
    return sketches


def origin_of(sketches: Any) -> Origin | None:
    return _ORIGINS.get(sketches.untyped_storage()) if type(sketches) is Tensor else None


def origin_of_store(manifest: Manifest) -> Origin:
    return Origin(manifest.settings, manifest.parameters, manifest.weights)


def origin_now(model: nn.Module, plan: Plan, in_training: bool = False) -> Origin:
    """It does not wait for the GPU. Under FSDP2, all ranks must call it."""
    name_of = _names_without_wrappers(model)
    if in_training:
        some = _spread(dict(zip(plan.names, plan.parameters, strict=True)), MAX_IN_TRAINING)
        tensors = {name_of(name): each for name, each in some.items()}
    else:
        state, tensors = {name_of(name): x for name, x in _tensors_of(model).items()}, {}
        for trains in (True, False):
            names = (name_of(a) for a, b in model.named_parameters() if b.requires_grad == trains)
            tensors |= _spread({name: state[name] for name in names if name in state}, MAX_TENSORS)
        buffers = (name_of(name) for name, _ in model.named_buffers())
        tensors |= _spread({name: state[name] for name in buffers if name in state}, MAX_TENSORS)
    weights = {name: start_checksum(whole(each)) for name, each in tensors.items()}
    return Origin(_settings(plan), _parameters(plan, name_of), weights, in_training)


def check_comparable(name: str, own: Origin | None, train: Origin | None) -> None:
    if own is None or train is None:
        return
    pairs = ((key, value, train.settings.get(key)) for key, value in own.settings.items())
    found = [f"{key} is {a!r}, not {b!r}" for key, a, b in pairs if a != b]
    # A module around the model adds a prefix to each name.
    firsts = [each.parameters[0][0] for each in (own, train)]
    prefixes = [
        a.removesuffix(b) if f".{a}".endswith(f".{b}") else "" for a, b in (firsts, firsts[::-1])
    ]

    def in_train(key: str) -> str:
        return str(prefixes[1] + key.removeprefix(prefixes[0]))

    if [[in_train(key), shape] for key, shape in own.parameters] != train.parameters:
        found.append("the trainable parameters differ")
    if found:
        raise ValueError(
            f"{name} and the training sketches were not made alike, so their scores would mean "
            f"nothing. For the {name}, {listed(found)}"
        )
    # Sketches from a training run are meant to meet queries from its end.
    for key in () if train.in_training else own.weights:
        both = (own.weights[key], train.weights.get(in_train(key), own.weights[key]))
        if len({each if isinstance(each, str) else each() for each in both}) > 1:
            found.append(f"the weights differ in {key}")
    if found:
        raise ValueError(
            f"{name} and the training sketches were made with other weights. For the {name}, "
            f"{listed(found)}. To compare them on purpose, pass a copy: {name}.clone(), a dict of "
            "clones, or store[:].clone()"
        )


def describe(
    model: nn.Module, plan: Plan, samples: int, dtype: torch.dtype, bits: int | None
) -> Manifest:
    name_of, device = _names_without_wrappers(model), plan.devices[0]
    return Manifest(
        id=uuid.uuid4().hex,
        samples=samples,
        dtype=str(dtype).removeprefix("torch."),
        settings=_settings(plan),
        layers=plan.layer_names if plan.settings.per_layer else None,
        parameters=_parameters(plan, name_of),
        weights={name_of(name): checksum(whole(x)) for name, x in _tensors_of(model).items()},
        optimizer=_optimizer_checksum(plan),
        bits=bits,
        directions=min(MAX_DIRECTIONS, plan.settings.matrix.k // 4, samples) if bits else 0,
        noise_seed=int(torch.randint(2**32, (), device="cpu")),
        device=device_name(device),
    )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _settings(plan: Plan) -> dict[str, Any]:
    matrix, method, per_layer, mask_size, rescale = plan.settings
    is_masked = method in ("grass", "factgrass")
    return {
        "proj_dim": matrix.k,
        "c": matrix.c,
        "seed": matrix.seed % 2**64,
        "method": method,
        "per_layer": per_layer,
        "mask_size": mask_size if is_masked else None,
        "rescale": rescale if is_masked else None,
    }


def _parameters(plan: Plan, name_of: Callable[[str], str]) -> list[Any]:
    return [[name_of(a), [*b.shape]] for a, b in zip(plan.names, plan.parameters, strict=True)]


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    items = model.state_dict().items()
    return {a: b for a, b in items if isinstance(b, Tensor) and not nn.parameter.is_lazy(b)}


def _spread(tensors: dict[str, Tensor], most: int) -> dict[str, Tensor]:
    step = max(1, -(len(tensors) // -most))
    return dict(list(tensors.items())[::-step])


def _names_without_wrappers(model: nn.Module) -> Callable[[str], str]:
    """So that a store can be resumed with or without DDP, compiling or checkpoint wrappers."""
    is_ddp = any(isinstance(each, DistributedDataParallel) for each in (model, *model.children()))
    prefix = "module." if is_ddp else ""
    return lambda name: ".".join(
        part for part in name.split(".") if part not in WRAPPERS
    ).removeprefix(prefix)


def _optimizer_checksum(plan: Plan) -> str | None:
    if plan.adam is None:
        return None
    digest = hashlib.sha256()
    for first, second, betas, eps in plan.adam.moments():
        moments = [checksum(whole(each)) for each in (first, second) if each is not None]
        digest.update(" ".join([*moments, *map(repr, (*betas, eps))]).encode())
    return digest.hexdigest()[:16]
