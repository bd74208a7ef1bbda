"""Takes the checksums of a model's weights, under names that no wrapper changes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sjlt._integers import ceil_div
from sjlt.attribution._ranks.sharding import whole
from sjlt.attribution._store.checksums import Checksums, checksum
from sjlt.attribution._store.differences import Weights

WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module"
MAX_IN_TRAINING = 2  # matrices, and as many other parameters
MAX_RENORMS = 16  # rounding leaves a few rows just too long, so it takes several


def all_weights(model: nn.Module) -> Weights:
    """Under FSDP2, all ranks must call it."""
    name_of = names_without_wrappers(model)
    tensors = {
        name_of(name): value
        for name, value in model.state_dict().items()
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    }
    rewritten = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
            name = name_of(f"{prefix}.weight".removeprefix("."))
            if name in tensors and not tensors[name].is_meta:
                table = _renormed(whole(tensors[name]), module.max_norm, module.norm_type)
                rewritten[name] = checksum(table)
    return _described(tensors, rewritten)


def some_weights(trainable: dict[str, Tensor]) -> Weights:
    """For a training step, which reading all the weights would slow down."""
    matrices = [name for name, parameter in trainable.items() if parameter.dim() > 1]
    others = [name for name, parameter in trainable.items() if parameter.dim() <= 1]
    chosen = _evenly_spaced(matrices) + _evenly_spaced(others)
    return _described({name: trainable[name].detach() for name in chosen}, {})


def names_without_wrappers(model: nn.Module) -> Callable[[str], str]:
    """So that a store can be resumed with or without DDP, compiling or checkpoint wrappers."""
    outer_modules = model, *model.children()
    is_ddp = any(isinstance(module, DistributedDataParallel) for module in outer_modules)
    prefix = "module." if is_ddp else ""

    def name_of(name: str) -> str:
        parts = [part for part in name.split(".") if part not in WRAPPERS]
        return ".".join(parts).removeprefix(prefix)

    return name_of


def _described(tensors: dict[str, Tensor], rewritten: dict[str, str]) -> Weights:
    checksums = Checksums(tensors, whole)
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
    return Weights(checksums, dtypes, rewritten)


def _renormed(table: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """The table once looking rows up no longer changes it. Earlier lookups make no difference."""
    rows = torch.arange(len(table), device=table.device)
    for _ in range(MAX_RENORMS):
        before = table
        table = torch.embedding_renorm_(before.clone(), rows, max_norm, norm_type)
        if torch.equal(table, before):
            break
    return table


def _evenly_spaced(names: list[str]) -> list[str]:
    """From the last one backwards."""
    step = max(1, ceil_div(len(names), MAX_IN_TRAINING))
    return names[::-step]
