"""Where sketches come from, so that sketches of two kinds are never mixed or compared."""

import contextlib
import functools
import hashlib
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._model import trainable
from sjlt.attribution._ranks.sharding import whole
from sjlt.attribution._store import differences
from sjlt.attribution._store.checksums import checksum
from sjlt.attribution._store.differences import Weights
from sjlt.attribution._store.manifest import Manifest
from sjlt.attribution._store.packed import MAX_DIRECTIONS
from sjlt.attribution._weights import all_weights, names_without_wrappers, some_weights


class Origin(NamedTuple):
    settings: dict[str, Any]
    parameters: list[Any]  # the names and shapes of the trainable ones
    # These three are the fields of `Weights`. Reading a checksum may wait for the GPU.
    weights: Mapping[str, str]
    dtypes: Mapping[str, str]
    rewritten: Mapping[str, str]
    in_training: bool = False

    @property
    def model_weights(self) -> Weights:
        return Weights(self.weights, self.dtypes, self.rewritten)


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
    return Origin(manifest.settings, manifest.parameters, *manifest.model_weights)


def origin_now(model: nn.Module, plan: Plan, in_training: bool = False) -> Origin:
    """It does not wait for the GPU. Under FSDP2, all ranks must call it."""
    name_of = names_without_wrappers(model)
    if in_training:
        named = dict(zip(map(name_of, plan.names), plan.parameters, strict=True))
        weights = some_weights(named)
    else:
        weights = all_weights(model)
    return Origin(settings_of(plan), _parameters(plan, name_of), *weights, in_training)


@contextlib.contextmanager
def origin_meanwhile(model: nn.Module, plan: Plan) -> Iterator[Origin]:
    """The origin as the block starts. A GPU reads the weights beside the block's work."""
    device = plan.devices[0]
    if device.type != "cuda":
        yield origin_now(model, plan)
        return
    working = torch.cuda.current_stream(device)
    reading = _stream_for_reading(device)
    reading.wait_stream(working)
    try:
        with torch.cuda.stream(reading):
            origin = origin_now(model, plan)
        yield origin
    finally:
        working.wait_stream(reading)  # as later work may write to the weights


@functools.cache
def _stream_for_reading(device: torch.device) -> torch.cuda.Stream:
    """Always the same, as PyTorch caches memory for each stream."""
    return torch.cuda.Stream(device)


def check_comparable(name: str, origin: Origin | None, train: Origin | None) -> None:
    if origin is None or train is None:
        return
    train = _renamed(train, _renamer(train, origin))
    shared_names = [key for key in origin.weights if key in train.weights]
    found = list(differences.of_settings(origin.settings, train.settings))
    if origin.parameters != train.parameters:
        details = differences.of_parameters(origin.parameters, train.parameters, set(shared_names))
        found.append(f"the trainable parameters differ: {', and '.join(details)}")
    if found:
        raise ValueError(
            f"{name} and the training sketches were not made alike, so their scores would mean "
            f"nothing. For the {name}, {differences.summarized(found)}"
        )

    if train.in_training:  # sketches from a training run are meant to meet queries from its end
        return
    found = list(differences.of_weights(origin.model_weights, train.model_weights, shared_names))
    if found:
        raise ValueError(
            f"{name} and the training sketches were made with other weights. For the {name}, "
            f"{differences.summarized(found)}. To compare them on purpose, pass a copy: "
            f"{name}.clone(), a dict of clones, or store[:].clone(). A Curvature must be fitted on "
            "such copies"
        )


def _renamed(origin: Origin, new_name: Callable[[str], str]) -> Origin:
    def with_new_keys(values: Mapping[str, str]) -> dict[str, str]:
        return {new_name(name): value for name, value in values.items()}

    return origin._replace(
        parameters=[[new_name(name), shape] for name, shape in origin.parameters],
        weights=with_new_keys(origin.weights),
        dtypes=with_new_keys(origin.dtypes),
        rewritten=with_new_keys(origin.rewritten),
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


def describe(
    model: nn.Module, plan: Plan, samples: int, dtype: torch.dtype, bits: int | None
) -> Manifest:
    weights = all_weights(model)
    return Manifest(
        id=uuid.uuid4().hex,
        samples=samples,
        dtype=str(dtype).removeprefix("torch."),
        settings=settings_of(plan),
        layers=plan.layer_names if plan.settings.per_layer else None,
        parameters=_parameters(plan, names_without_wrappers(model)),
        weights=dict(weights.checksums),
        optimizer=_optimizer_checksum(plan),
        bits=bits,
        directions=min(MAX_DIRECTIONS, plan.settings.matrix.k // 4, samples) if bits else 0,
        noise_seed=int(torch.randint(2**32, (), device="cpu")),
        device=device_name(plan.devices[0]),
        dtypes=dict(weights.dtypes),
        rewritten=dict(weights.rewritten),
    )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def settings_of(plan: Plan) -> dict[str, Any]:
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


def named_shapes(model: nn.Module) -> list[Any]:
    """Of the trainable parameters, as a store lists them."""
    name_of = names_without_wrappers(model)
    return [[name_of(name), list(parameter.shape)] for name, parameter in trainable(model).items()]


def _optimizer_checksum(plan: Plan) -> str | None:
    if plan.adam is None:
        return None
    digest = hashlib.sha256()
    for first, second, betas, eps in plan.adam.moments():
        checksums = [checksum(whole(moment)) for moment in (first, second) if moment is not None]
        constants = [repr(constant) for constant in (*betas, eps)]
        digest.update(" ".join(checksums + constants).encode())
    return digest.hexdigest()[:16]
