"""Per-sample losses."""

import torch
from torch import Tensor
from torch.nn import functional

from sjlt import _checks
from sjlt._backend.operators import result_dtype

IGNORED = -100


def next_token_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each text's cross-entropy under a causal language model, summed over its tokens.

    Args:
        logits: (batch, tokens, vocabulary). Those at one position predict the next label.
        labels: (batch, tokens), not shifted, as Hugging Face takes them. -100 is ignored.

    Returns:
        (batch,), in at least float32.
    """
    _checks.dense_input("logits", logits, -1)
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.dtype == torch.bool:
        kind = labels.dtype if isinstance(labels, Tensor) else type(labels).__name__
        raise TypeError(f"labels must be a tensor of integers, but is {kind}")
    if logits.dim() != 3 or labels.shape != logits.shape[:2]:
        raise ValueError(
            "logits and labels must be (batch, tokens, vocabulary) and (batch, tokens), "
            f"but are {list(logits.shape)} and {list(labels.shape)}"
        )
    # Shifting the labels saves a copy of the logits.
    padded = functional.pad(labels.to(logits.device, torch.int64), (0, 1), value=IGNORED)
    losses = functional.cross_entropy(
        logits.flatten(0, 1).to(result_dtype(logits, True)),
        padded[:, 1:].flatten(),
        ignore_index=IGNORED,
        reduction="none",
    )
    return losses.view(labels.shape).sum(1)
