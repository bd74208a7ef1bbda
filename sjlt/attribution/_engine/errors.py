"""What we tell users whose loss breaks the contract."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

MAX_NAMED = 20

UNREACHED = (
    "the loss reaches none of the sketcher's trainable parameters: it must call the model that the "
    "sketcher was made on, with gradients enabled"
)
SELECTED = (
    "loss returned {} losses for {} samples, as losses[mask] does, so the sketches would not line "
    "up with the samples: return losses.where(mask, 0), or select the samples in the batch"
)
OF_TOKENS = (
    "loss returned {} losses that share the {} rows of the model's input, as those of tokens do: "
    "return one for each sample, as with losses.view(samples, -1).sum(1) or next_token_losses"
)


def checked_losses(losses: Any) -> Tensor:
    if not isinstance(losses, Tensor):
        raise TypeError(f"loss must return a tensor, but returned {type(losses).__name__}")
    if losses.dim() != 1:
        fix = (
            "add up each sample's terms, as with losses.flatten(1).sum(1)"
            if losses.dim()
            else 'use reduction="none" and leave out .sum() or .mean(). For a language model, use '
            "next_token_losses(logits, labels). For a batch of one sample, return loss[None]"
        )
        raise ValueError(
            "loss must return a vector with one loss for each sample, but returned "
            f"{f'the shape {list(losses.shape)}' if losses.dim() else 'a scalar'}: {fix}"
        )
    if not losses.requires_grad:
        raise RuntimeError(UNREACHED)
    return losses


def listed(names: list[str], indices: Iterable[int]) -> str:
    own = [names[index] for index in sorted(indices)]
    rest = f" and {len(own) - MAX_NAMED} more" if own[MAX_NAMED:] else ""
    return ", ".join(own[:MAX_NAMED]) + rest
