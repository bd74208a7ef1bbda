"""What a store records of a sketcher, so that sketches of two kinds are never mixed."""

import hashlib
import uuid
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from sjlt.attribution._ranks.sharding import whole
from sjlt.attribution._sketcher import State
from sjlt.attribution._store.checksums import checksum
from sjlt.attribution._store.manifest import Manifest


def describe(state: State, samples: int, dtype: torch.dtype) -> Manifest:
    plan = state.plan
    matrix, method, per_layer, mask_size, rescale = plan.settings
    is_masked = method in ("grass", "factgrass")
    name_of = _names_without_wrappers(state.model)
    return Manifest(
        id=uuid.uuid4().hex,
        samples=samples,
        dtype=str(dtype).removeprefix("torch."),
        settings={
            "proj_dim": matrix.k,
            "c": matrix.c,
            "seed": matrix.seed % 2**64,
            "method": method,
            "per_layer": per_layer,
            "mask_size": mask_size if is_masked else None,
            "rescale": rescale if is_masked else None,
        },
        layers=plan.layer_names if per_layer else None,
        parameters=[
            [name_of(name), list(each.shape)]
            for name, each in zip(plan.names, plan.parameters, strict=True)
        ],
        weights={
            name_of(name): checksum(whole(each))
            for name, each in state.model.state_dict().items()
            if isinstance(each, Tensor) and not torch.nn.parameter.is_lazy(each)
        },
        optimizer=_optimizer_checksum(state),
    )


def _names_without_wrappers(model: torch.nn.Module) -> Callable[[str], str]:
    """So that a store can be resumed with or without DDP, compiling or checkpoint wrappers."""
    is_ddp = any(isinstance(each, DistributedDataParallel) for each in model.modules())
    prefix = "module." if is_ddp else ""
    wrappers = ("_orig_mod", "_checkpoint_wrapped_module")
    return lambda name: ".".join(
        part for part in name.split(".") if part not in wrappers
    ).removeprefix(prefix)


def _optimizer_checksum(state: State) -> str | None:
    if state.plan.adam is None:
        return None
    digest = hashlib.sha256()
    for first, second, betas, eps in state.plan.adam.moments():
        moments = [checksum(whole(each)) for each in (first, second) if each is not None]
        digest.update(" ".join([*moments, *map(repr, (*betas, eps))]).encode())
    return digest.hexdigest()[:16]
