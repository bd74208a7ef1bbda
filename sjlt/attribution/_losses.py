"""Per-sample losses."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sjlt import _checks
from sjlt._backend.operators import result_dtype
from sjlt._core.cross_entropy import IGNORED, cross_entropies
from sjlt.attribution._engine.errors import OF_PACKED_TEXTS

NO_POSITION = 2**52

UNMASKED_PADDING = (
    "a packed row seems to hold padding, which would count as more texts: it has a stretch with "
    "positions that start again, and no labels. Pass attention_mask, with 0 for padding. For "
    "rows that are padded on the right, as by TRL, make it in collate_fn from their true lengths: "
    "torch.arange(labels.shape[1]) < lengths[:, None]. If there is no padding, pass a mask of ones"
)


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
    is_real = None
    if attention_mask is not None:
        is_real = _for_each_token("attention_mask", attention_mask, logits) != 0
    packing = None
    if position_ids is not None:
        positions = _for_each_token("position_ids", position_ids, logits)
        # Counting waits for the GPU, so it comes before the work on the logits is queued.
        packing = _Packing(positions, is_real, labels)
        labels = labels.where(~packing.starts, IGNORED)

    # Shifting the labels saves a copy of the logits.
    targets = _of_next_token(labels, is_real)
    if sample:
        targets = _drawn(logits.detach()).where(targets != IGNORED, IGNORED)
    losses = cross_entropies(logits, targets)

    def text_sums(values: Tensor) -> Tensor:
        if packing is None:
            return values.sum(1)
        return packing.text_sums(values.flatten())

    if reduction == "sum":
        return text_sums(losses)
    counts = text_sums((targets != IGNORED).long())
    return text_sums(losses) / counts.clamp_min(1)


def _drawn(logits: Tensor) -> Tensor:
    """Stored jobs resume with these labels. A softmax that rounds otherwise would change a few."""
    probabilities = logits.flatten(0, 1).to(result_dtype(logits, True)).softmax(1)
    return torch.multinomial(probabilities.nan_to_num_(1), 1).view(logits.shape[:2])


class _Packing:
    """Where the texts lie in packed rows."""

    def __init__(self, positions: Tensor, is_real: Tensor | None, labels: Tensor) -> None:
        earlier_positions = _of_previous_token(positions, is_real)
        self.starts = positions <= earlier_positions
        if is_real is not None:
            self.starts &= is_real
            self.starts[:, :1] |= ~is_real.any(1, keepdim=True)  # a row of padding keeps its place
        self._text_of_token = (self.starts.flatten().cumsum(0) - 1).clamp_min(0)
        self._count = int(self.starts.sum())
        if is_real is None and _may_hold_padding(self.starts, labels):
            raise ValueError(UNMASKED_PADDING)

    def text_sums(self, values: Tensor) -> Tensor:
        zeros = values.new_zeros(self._count)
        sums = zeros.index_put((self._text_of_token,), values, accumulate=True)
        if not torch.compiler.is_compiling() and sums.grad_fn is not None:
            node: Any = sums.grad_fn
            node.metadata[OF_PACKED_TEXTS] = True  # for the sketcher's messages
        return sums


def _may_hold_padding(starts: Tensor, labels: Tensor) -> bool:
    """Padding has no labels. Its positions are constant, or else it ends its row."""
    is_ignored = labels == IGNORED
    ends = functional.pad(starts[:, 1:], (0, 1), value=True)
    is_lone = starts & ends & is_ignored
    has_run = (is_lone[:, 1:] & is_lone[:, :-1]).any(1) | is_lone[:, :1].any(1)
    texts_so_far = starts.cumsum(1)
    is_in_last_text = texts_so_far == texts_so_far[:, -1:]
    ends_without_labels = (is_ignored | ~is_in_last_text).all(1)
    has_several_texts = starts.sum(1) > 1
    return bool((has_several_texts & (has_run | ends_without_labels)).any())


def _of_next_token(labels: Tensor, is_real: Tensor | None) -> Tensor:
    """For each real token, the label of the next real one, if any."""
    extended = functional.pad(labels, (0, 1), value=IGNORED)
    if is_real is None:
        return extended[:, 1:]
    tokens = labels.shape[1]
    places = torch.arange(tokens, device=labels.device).where(is_real, tokens)
    later_places = functional.pad(places, (0, 1), value=tokens)[:, 1:]
    next_places = later_places.flip(1).cummin(1).values.flip(1)
    return extended.gather(1, next_places).where(is_real, IGNORED)


def _of_previous_token(positions: Tensor, is_real: Tensor | None) -> Tensor:
    """For each token, the position of the last real one before it, or one that none can exceed."""
    extended = functional.pad(positions.long(), (1, 0), value=NO_POSITION)
    if is_real is None:
        return extended[:, :-1]
    places = torch.arange(1, positions.shape[1] + 1, device=positions.device).where(is_real, 0)
    earlier_places = functional.pad(places, (1, 0))[:, :-1]
    return extended.gather(1, earlier_places.cummax(1).values)


def _for_each_token(name: str, values: Tensor, logits: Tensor) -> Tensor:
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor of integers, but is {type(values).__name__}")
    holds_integers = not values.is_floating_point() and values.dtype != torch.bool
    if not holds_integers and name != "attention_mask":
        raise TypeError(f"{name} must be a tensor of integers, but is {values.dtype}")
    if name == "position_ids" and values.shape[:-1] == (1,):  # the same for all rows
        values = values.expand(len(logits), -1)
    if logits.dim() == 3 and values.shape == logits.shape[:2]:
        return values.to(logits.device)
    message = (
        f"logits and {name} must be (batch, tokens, vocabulary) and (batch, tokens), "
        f"but are {list(logits.shape)} and {list(values.shape)}"
    )
    is_same_batch = logits.dim() == 3 and values.dim() == 2 and len(values) == len(logits)
    if is_same_batch and logits.shape[1] > values.shape[1]:
        extra = logits.shape[1] - values.shape[1]
        message += (
            f". If prompt tuning has put {extra} virtual tokens first, leave their logits out: "
            f"pass logits[:, {extra}:]"
        )
    raise ValueError(message)
