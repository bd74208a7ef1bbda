"""Groups parameters into layers, which name the parts of a sketch and the blocks of GraSS.

This is part of a stored format: see docs/matrix-format.md. Finding gradients does not use it.
"""

import enum
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from sjlt.attribution._torch_private import Convolution


class Kind(enum.Enum):
    LINEAR = enum.auto()
    TRANSPOSED_LINEAR = enum.auto()
    EMBEDDING = enum.auto()
    OTHER_STANDARD = enum.auto()
    CUSTOM = enum.auto()


FACTORED_KINDS = {Kind.LINEAR, Kind.TRANSPOSED_LINEAR, Kind.EMBEDDING}


class Layer(NamedTuple):
    name: str
    parameters: list[Tensor]
    factored: list[Tensor]  # those in its FactGraSS block: a weight, and perhaps a bias
    transposed: bool  # the weight is stored as (inputs, outputs)


class _Holder(NamedTuple):
    name: str
    module: nn.Module
    kind: Kind


def find_layers(model: nn.Module, parameters: list[Tensor]) -> list[Layer]:
    """A shared parameter belongs to the first standard layer that holds it, if there is one."""
    holders: dict[Tensor, list[_Holder]] = {each: [] for each in parameters if each.numel()}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            if parameter in holders:
                holders[parameter].append(_Holder(name, module, _kind(module)))
    owned: dict[_Holder, list[Tensor]] = defaultdict(list)
    for parameter, candidates in holders.items():
        standard = [holder for holder in candidates if holder.kind is not Kind.CUSTOM]
        if standard:
            holders[parameter] = standard
        owner = holders[parameter][0]
        owned[owner].append(parameter)
    layers = []
    for owner, its_parameters in owned.items():
        factored = _factored(owner, its_parameters, holders)
        is_transposed = owner.kind is Kind.TRANSPOSED_LINEAR
        layers.append(Layer(owner.name, its_parameters, factored, is_transposed))
    return layers


def _kind(module: nn.Module) -> Kind:
    cls = type(module)
    names = {name for name, _ in module.named_parameters(recurse=False)}
    is_leaf = next(module.children(), None) is None and not isinstance(module, ScriptModule)
    if names - {"bias"} != {"weight"} or not is_leaf:
        return Kind.CUSTOM
    if cls.forward is nn.Linear.forward:
        return Kind.LINEAR
    if cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers."):
        return Kind.TRANSPOSED_LINEAR
    if isinstance(module, nn.Embedding) and module.scale_grad_by_freq:
        return Kind.CUSTOM
    if cls.forward is nn.Embedding.forward:
        return Kind.EMBEDDING
    is_norm = any("Norm" in base.__name__ for base in cls.__mro__)
    if is_norm or isinstance(module, (Convolution, nn.Linear, nn.Embedding)):
        return Kind.OTHER_STANDARD
    return Kind.CUSTOM


def _factored(
    owner: _Holder, parameters: list[Tensor], holders: dict[Tensor, list[_Holder]]
) -> list[Tensor]:
    """The weight if all layers that hold it are factored, and then the bias unless shared."""
    if owner.kind not in FACTORED_KINDS:
        return []
    weight = owner.module.weight
    if not any(each is weight for each in parameters):
        return []
    assert isinstance(weight, Tensor)
    kinds = {holder.kind for holder in holders[weight]}
    is_mixed = owner.kind is Kind.TRANSPOSED_LINEAR and Kind.EMBEDDING in kinds
    if weight.dim() != 2 or is_mixed or not kinds <= FACTORED_KINDS:
        return []
    biases = [each for each in parameters if each is not weight and len(holders[each]) == 1]
    return [weight, *biases]
