"""Why the fast path gives up, and what we tell users whose loss breaks the contract."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from sjlt.attribution._capture.tap import NeedsSlowPath

MAX_NAMED = 20
OF_PACKED_TEXTS = "sjlt_packed_texts"  # in the metadata of the node that adds up each one's loss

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
PACKED_TEXTS_MIX = (
    "the {} packed texts share rows, most likely as they attend to each other, so that a text's "
    "sketch would depend on its neighbours. Pass the model position_ids, use_cache=False and no "
    "attention_mask. If it cannot keep packed texts apart, pad them instead"
)
USES_RECORDED = (
    "the loss must not call record, or use losses that were recorded. For two sketchers, give "
    "each a forward pass of its own"
)


class NotPlain(NeedsSlowPath):
    """A part of the graph that was hidden from the walk may move rows."""


class StrayGradients(NeedsSlowPath):
    """A parameter gets a gradient that no tap has seen."""


class GraphIsSpent(Exception):
    """A second backward pass has failed where the first did not."""


class NotRepeatable(RuntimeError):
    def __init__(self) -> None:
        super().__init__(
            "loss must run again, as its graph allows only one backward pass, but it then gives "
            "other values: keep no state in it, and draw from PyTorch's default generator"
        )


class NotFinite(NeedsSlowPath):
    """Owners cannot be read from such gradients."""


def checked_losses(losses: Any) -> Tensor:
    if not isinstance(losses, Tensor):
        raise TypeError(f"loss must return a tensor, but returned {type(losses).__name__}")
    if losses.dim() == 0:
        raise ValueError(
            "loss must return a vector with one loss for each sample, but returned a scalar: use "
            'reduction="none" and leave out .sum() or .mean(). For a language model, use '
            "next_token_losses(logits, labels). For a batch of one sample, return loss[None]"
        )
    if losses.dim() > 1:
        raise ValueError(
            "loss must return a vector with one loss for each sample, but returned the shape "
            f"{list(losses.shape)}: add up each sample's terms, as with losses.flatten(1).sum(1)"
        )
    if not losses.requires_grad:
        raise RuntimeError(UNREACHED)
    return losses


def listed(names: list[str], indices: Iterable[int]) -> str:
    chosen = [names[index] for index in sorted(indices)]
    text = ", ".join(chosen[:MAX_NAMED])
    if len(chosen) > MAX_NAMED:
        text += f" and {len(chosen) - MAX_NAMED} more"
    return text
