"""Small questions about a model and its calls."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from sjlt.attribution._torch_private import BatchNorm

DROPOUTS = (
    nn.Dropout,
    nn.Dropout1d,
    nn.Dropout2d,
    nn.Dropout3d,
    nn.AlphaDropout,
    nn.FeatureAlphaDropout,
)
# Attention, recurrent and stochastic depth layers hold a rate, and no dropout module.
RATES = ("dropout", "attention_dropout", "drop_prob")


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def takes_hooks(module: nn.Module) -> bool:
    return not isinstance(module, ScriptModule)


def nested_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in nested_tensors(each)]
    return []


def input_shapes(args: Any, kwargs: Any) -> list[tuple[int, ...]]:
    tensors = nested_tensors((args, kwargs))
    return [tuple(each.shape) for each in tensors if each.dim() and not each.is_nested]


def batch_norms(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if isinstance(each, BatchNorm)}


def check_batch_norms(norms: dict[str, Any]) -> None:
    for name, norm in norms.items():
        if norm.training or norm.running_mean is None:
            raise RuntimeError(
                f"the {type(norm).__name__} layer {name} normalises over the batch, so samples "
                "have no gradients of their own: call model.eval(), with running statistics"
            )


def has_tokens_first(model: nn.Module) -> bool:
    """Whether some layer says that it takes (tokens, batch, ...)."""
    return any(getattr(module, "batch_first", None) is False for module in model.modules())


def active_dropout(model: nn.Module) -> str | None:
    """The name of the first module that drops values at random."""
    for name, module in model.named_modules():
        rates = [module.p] if isinstance(module, DROPOUTS) else map(vars(module).get, RATES)
        if module.training and any(isinstance(rate, float) and rate > 0 for rate in rates):
            return name or "the model"
    return None


@contextlib.contextmanager
def preserved_gradients(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Sets each `.grad` aside, and puts it back."""
    saved = [(leaf, leaf.grad) for leaf in leaves]
    for leaf, _ in saved:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in saved:
            leaf.grad = gradient
