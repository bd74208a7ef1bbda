"""Per-sample losses."""

import torch
from torch import Tensor
from torch.nn import functional

from sjlt import _checks
from sjlt._backend.operators import result_dtype

IGNORED = -100


def next_token_losses(
    logits: Tensor,
    labels: Tensor,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    reduction: str = "sum",
    sample: bool = False,
) -> Tensor:
    """Each text's cross-entropy under a causal language model.

    Args:
        logits: (batch, tokens, vocabulary). Those at one position predict the next label.
        labels: (batch, tokens), not shifted, as Hugging Face takes them. -100 is ignored.
        attention_mask: (batch, tokens), 0 for padding, which neither predicts nor is predicted.
        position_ids: (batch, tokens), for rows in which several texts are packed. A text starts
            wherever the positions do not rise, and gets a loss of its own.
        reduction: "sum" or "mean", over the tokens of a text that count. With none, the loss is 0.
        sample: draw the labels that count from the model's own prediction.

    Returns:
        A loss for each text, row by row, in at least float32.
    """
    _checks.dense_input("logits", logits, -1)
    labels = _for_each_token("labels", labels, logits).long()
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', but is {reduction!r}")
    is_real = continues = texts = None
    count = len(labels)
    if attention_mask is not None:
        is_real = _for_each_token("attention_mask", attention_mask, logits) != 0
        continues = is_real & _earlier(is_real)
    if position_ids is not None:
        positions = _for_each_token("position_ids", position_ids, logits)
        is_real = torch.ones_like(labels, dtype=torch.bool) if is_real is None else is_real
        continues = is_real & _earlier(is_real) & (positions > _earlier(positions))
        starts = is_real & ~continues
        starts[:, :1] |= ~is_real.any(1, keepdim=True)  # a row of padding keeps its place
        # Counting waits for the GPU, so it comes before the work on the logits is queued.
        count, texts = int(starts.sum()), (starts.flatten().cumsum(0) - 1).clamp_min(0)
    labels = labels if continues is None else labels.where(continues, IGNORED)

    # Shifting the labels saves a copy of the logits.
    targets = functional.pad(labels, (0, 1), value=IGNORED)[:, 1:].flatten()
    rows = logits.flatten(0, 1).to(result_dtype(logits, True))
    if sample:
        drawn = torch.multinomial(rows.detach().softmax(1).nan_to_num_(1), 1)[:, 0]
        targets = drawn.where(targets != IGNORED, IGNORED)
    losses = functional.cross_entropy(rows, targets, ignore_index=IGNORED, reduction="none")

    def text_sums(values: Tensor) -> Tensor:
        if texts is None:
            return values.view(labels.shape).sum(1)
        return values.new_zeros(count).index_put((texts,), values, accumulate=True)

    if reduction == "sum":
        return text_sums(losses)
    return text_sums(losses) / text_sums((targets != IGNORED).long()).clamp_min(1)


def _earlier(values: Tensor) -> Tensor:
    """Each token's predecessor, and 0 for the first."""
    return functional.pad(values, (1, 0))[:, :-1]


def _for_each_token(name: str, values: Tensor, logits: Tensor) -> Tensor:
    is_mask = name == "attention_mask" and isinstance(values, Tensor)
    if not is_mask and (
        not isinstance(values, Tensor) or values.is_floating_point() or values.dtype == torch.bool
    ):
        kind = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise TypeError(f"{name} must be a tensor of integers, but is {kind}")
    if name == "position_ids" and values.shape[:-1] == (1,):  # the same for all rows
        values = values.expand(len(logits), -1)
    if logits.dim() != 3 or values.shape != logits.shape[:2]:
        raise ValueError(
            f"logits and {name} must be (batch, tokens, vocabulary) and (batch, tokens), "
            f"but are {list(logits.shape)} and {list(values.shape)}"
        )
    return values.to(logits.device)
