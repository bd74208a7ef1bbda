"""The label of a product that adds up positions, or whose rows are not its first operand's."""

import torch
from torch import Tensor

from sjlt.attribution._capture.arguments import call_with
from sjlt.attribution._explaining.labels import NOWHERE, Label, Stream, varies_along
from sjlt.attribution._explaining.merges import AnyCall, Labelled

# The letters of einsum, for the dimensions of two operands and of the result.
Subscripts = tuple[str, str, str]


def subscripts_of_matmul(first: Tensor, second: Tensor, result: Tensor) -> Subscripts | None:
    if min(first.dim(), second.dim()) < 2:
        return None
    letters = "abcdefghijklmnopqrstuvw"[: result.dim() - 2]
    of_first = letters[result.dim() - first.dim() :] + "xy"
    of_second = letters[result.dim() - second.dim() :] + "yz"
    return of_first, of_second, letters + "xz"


def by_subscripts(
    call: AnyCall,
    subscripts: Subscripts,
    operands: list[Tensor],
    labelled: Labelled,
    result: Tensor,
) -> Label | None:
    """None if nothing shows what becomes of the positions."""
    *of_operands, of_result = subscripts
    kept, summed = [], []
    for place, tensor in enumerate(operands):
        label = next((label for each, label in labelled if each is tensor), None)
        if label is None or label.ids is None or label.is_lost:
            continue
        letters = of_operands[place]
        varying = {each for dim, each in enumerate(letters) if varies_along(label.ids, dim)}
        if varying <= set(of_result):
            kept.append(label.with_ids(_rearranged(label.ids, letters, of_result, result)))
        else:
            summed.append((place, label, label.ids))
    if len(kept) == 1 and len(kept) + len(summed) == len(labelled):
        kept[0].is_table = False
        return kept[0]
    if kept or operands[0] is operands[1]:
        return None

    has_sample_chosen = False
    for place, label, ids in summed:
        is_the_mixer = not _keeps_features(subscripts, place) or varies_along(ids, -1)
        if is_the_mixer:
            has_sample_chosen = True
            continue
        chosen = _chosen_ids(call, operands[1 - place], operands[place], ids, result)
        if chosen is not None:
            return Label(label.stream, label.shape, chosen, is_gathered=True)
    # Mixtures of tokens that the sample chose are not tokens, even if they are equally many.
    return Label(Stream()) if has_sample_chosen or len(summed) == 2 else None


def takes_rows(
    call: AnyCall, subscripts: Subscripts, operands: list[Tensor], place: int, result: Tensor
) -> bool:
    """Whether the other operand is a one-hot mask, which takes rows of the one at this place."""
    x = operands[place]
    mask = operands[1 - place]
    loses_rows = not set(subscripts[place]) <= set(subscripts[2])
    if x is mask or not loses_rows or not _keeps_features(subscripts, place):
        return False
    any_ids = torch.zeros((), dtype=torch.int32, device=x.device).expand(x.shape)
    return _chosen_ids(call, mask, x, any_ids, result) is not None


def _keeps_features(subscripts: Subscripts, place: int) -> bool:
    features = subscripts[place][-1]
    return features == subscripts[2][-1] and features not in subscripts[1 - place]


def _rearranged(ids: Tensor, letters: str, of_result: str, result: Tensor) -> Tensor:
    """For ids that vary only along dimensions which the result has."""
    strides = [
        ids.stride(letters.index(each))
        if each in letters and varies_along(ids, letters.index(each))
        else 0
        for each in of_result
    ]
    return ids.as_strided(result.shape, strides)


def _chosen_ids(
    call: AnyCall, mask: Tensor, x: Tensor, ids: Tensor, result: Tensor
) -> Tensor | None:
    """If the mask gives each of the result's rows at most one of x's: that row's position."""
    if not result.numel() or int(mask.count_nonzero()) > result.shape[:-1].numel():
        return None
    # float64 holds these whole numbers exactly, and autocast leaves it alone.
    is_chosen = (mask != 0).double()
    ids = ids[..., :1].double()
    both = torch.cat([torch.ones_like(ids), ids], -1)
    counts, sums = call_with(*call, [mask, x], [is_chosen, both]).split(1, -1)
    if counts.max() > 1:
        return None
    chosen: Tensor = sums.int().where(counts == 1, NOWHERE)
    return chosen.expand(result.shape)
