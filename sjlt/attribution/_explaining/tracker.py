"""Follows the positions through a forward pass, by giving each call's result a label.

An operation that only moves entries is run on their positions' numbers too. That is how an expert's
rows find their tokens.
"""

from collections.abc import Iterable

from torch import Tensor

from sjlt.attribution._capture.arguments import call_with, name_of
from sjlt.attribution._capture.calls import read_subscripts
from sjlt.attribution._explaining.labels import (
    CONSTANT,
    Label,
    Labels,
    Pick,
    Stream,
    compact,
    varies_along,
    widened,
)
from sjlt.attribution._explaining.merges import (
    AnyCall,
    Labelled,
    entry_by_entry,
    joined,
    scattered,
    with_new_positions,
)
from sjlt.attribution._explaining.operations import MATMULS, Kind
from sjlt.attribution._explaining.products import (
    by_subscripts,
    subscripts_of_matmul,
    takes_rows,
)
from sjlt.attribution._torch_private import base_of


class Tracker:
    def __init__(self, buffers: Iterable[Tensor]) -> None:
        self.labels = Labels()
        self._buffers = {id(buffer): buffer for buffer in buffers}  # the model's

    def follow(
        self,
        kind: Kind,
        call: AnyCall,
        operands: list[Tensor],
        results: list[Tensor],
    ) -> None:
        labels = [self.labels.get(each) for each in operands]
        if labels.count(CONSTANT) == len(labels):
            for result in results:
                self.labels.set(result, CONSTANT)
            return
        pairs = zip(operands, labels, strict=True)
        labelled = [(each, label) for each, label in pairs if label and label is not CONSTANT]
        result = results[0]
        if kind in (Kind.MOVE, Kind.EXPAND) and _repeats_pooled(operands[0], labels[0], result):
            return  # it may serve the positions of any stream
        if kind is Kind.MOVE:
            self._move(call, operands, labels[0], results)
            return
        if kind is Kind.LOOKUP:
            self._look_up(result)
            return
        label = None
        if kind is Kind.PRODUCT:
            label = self._product(operands, result)
            if label is None or label.ids is None:
                label = self._other_product(call, operands, labelled, result) or label
        elif kind is Kind.PRODUCT_WITH_TERM:
            label = self._product(operands[1:], result)
        elif kind is Kind.MIX:
            label = self._other_product(call, operands, labelled, result)
            label = label or self._mix(operands, labelled)
        elif not labelled:
            return
        elif kind is Kind.OTHER:
            label = entry_by_entry(labelled, result)
        elif kind is Kind.JOIN:
            label = joined(call, operands, labelled, result)
        elif kind is Kind.SCATTER:
            label = scattered(call, operands[0], labelled)
        elif labelled[0][0] is operands[0]:
            label = _reshaped(kind, labelled[0][1], result)
        if label is None and labelled:
            label = with_new_positions(labelled, result)
        if label is not None:
            self.labels.set(result, label)
            for other in results[1:]:
                self.labels.set(other, Label(label.stream))

    def rows_of(self, tensor: Tensor, leading_dims: int) -> Label:
        """For a layer that treats each row by itself: a label with one position for each row."""
        label = self.labels.get_or_start(tensor)
        if label is CONSTANT or label.is_lost:
            return label
        ids = label.ids
        if ids is not None:
            if not any([varies_along(ids, dim) for dim in range(leading_dims, ids.dim())]):
                return label
            if not any([varies_along(ids, dim) for dim in range(leading_dims)]):
                # The layer works across the positions, as if they were features.
                return Label(label.stream, (), ids.new_zeros(()).expand(ids.shape))
        return self.labels.number_rows(tensor, leading_dims, label.stream)

    def _look_up(self, result: Tensor) -> None:
        if result.dim() == 1:  # such as one expert's bias
            self.labels.set(result, CONSTANT)
            return
        label = self.labels.number_rows(result, result.dim() - 1, Stream())
        label.is_table = True
        if label.shape == () and result.dim() > 2:  # a text of one token
            label.shape = (1,)

    def _product(self, operands: list[Tensor], result: Tensor) -> Label | None:
        x, other = operands[:2]
        label = self.labels.get(x)
        if self.labels.get(other) is CONSTANT:
            label = self.rows_of(x, x.dim() - 1)
        if label is None:
            return None
        if label is CONSTANT:  # as with learnt queries, whose rows are no input's positions
            return Label(Stream())
        ids = label.ids
        if ids is not None:
            if other.dim() == 1 or varies_along(ids, -1) or x.dim() > result.dim():
                return None
            if x.dim() == 1 and result.dim() > 1:
                return None
            ids = widened(ids, result)
        elif not label.is_lost:
            return Label(label.stream)
        label = label.with_ids(ids)
        label.is_table = False
        return label

    def _other_product(
        self, call: AnyCall, operands: list[Tensor], labelled: Labelled, result: Tensor
    ) -> Label | None:
        """An einsum, or a matrix product whose first operand does not give the rows."""
        func, args, _ = call
        name = name_of(func)
        if len(operands) != 2 or result.dim() < 2:
            return None
        subscripts = None
        if name == "einsum":
            subscripts = read_subscripts(args[0], args[1:])
        elif name in MATMULS:
            subscripts = subscripts_of_matmul(operands[0], operands[1], result)
        if subscripts is None:
            return None
        for place, x in enumerate(operands):
            may_hold_tokens = self._may_hold_tokens(operands, place, result)
            if may_hold_tokens and takes_rows(call, subscripts, operands, place, result):
                others = [(each, label) for each, label in labelled if each is not x]
                labelled = [*others, (x, self.rows_of(x, x.dim() - 1))]
        return by_subscripts(call, subscripts, operands, labelled, result)

    def _may_hold_tokens(self, operands: list[Tensor], place: int, result: Tensor) -> bool:
        """For rows that no layer has numbered, as in the model's input or after a convolution."""
        x = operands[place]
        if x.dim() < 2 or self.labels.get(operands[1 - place]) is CONSTANT:
            return False
        label = self.labels.get(x)
        if label is not None:
            return label is not CONSTANT and label.ids is None and not label.is_lost
        if id(x) in self._buffers or id(base_of(x)) in self._buffers:
            return False
        # It may yet be a table. So the slots stay new positions, unless they could pass for rows.
        rows = x.shape[:-1].numel()
        return rows == result.shape[:-1].numel() or rows in result.shape[:-1]

    def _mix(self, operands: list[Tensor], labelled: Labelled) -> Label | None:
        if len(labelled) > 1 or not operands[0].is_floating_point():
            return None
        label = labelled[0][1] if labelled else self.labels.get_or_start(operands[0])
        if label is CONSTANT:
            return None
        label.stream.is_of_pairs = False  # it was an image, then
        return Label(label.stream)

    def _move(
        self,
        call: AnyCall,
        operands: list[Tensor],
        label: Label | None,
        results: list[Tensor],
    ) -> None:
        x = operands[0]
        has_indices = len(operands) > 1
        lacks_ids = label is None or label.ids is None
        if has_indices and lacks_ids and x.dim() in (2, 3) and self.labels.is_data(x):
            label = self.rows_of(x, x.dim() - 1)
        if label is CONSTANT and x.dim() == 3:  # matrices from a stack
            for result in results:
                self.labels.set(result, CONSTANT)
        if label is None or label is CONSTANT:
            return
        ids = label.ids
        if ids is None or ids.device != x.device or "out" in call[2]:
            for result in results:
                self.labels.set(result, label.with_ids(None))
            return
        moved = call_with(*call, [x], [ids])
        all_moved = [moved] if isinstance(moved, Tensor) else moved
        for result, its_ids in zip(results, all_moved, strict=True):
            new_ids = compact(its_ids, ids)
            new = label.with_ids(new_ids)
            new.is_gathered |= has_indices
            if _has_one_row(result) and not _has_one_row(x):
                new.picks = frozenset([Pick()])
            if new.is_table and result.dim() > 2:
                new.stream.is_of_pairs |= all([varies_along(new_ids, dim) for dim in (-1, -2)])
            self.labels.set(result, new)


def _has_one_row(tensor: Tensor) -> bool:
    return tensor.dim() == 0 or tensor.numel() == tensor.shape[-1]


def _repeats_pooled(x: Tensor, label: Label | None, result: Tensor) -> bool:
    if label is None or label is CONSTANT or label.shape == (1,):
        return False
    return _has_one_row(x) and result.numel() > x.numel()


def _reshaped(kind: Kind, label: Label, result: Tensor) -> Label | None:
    ids = label.ids
    if ids is None or ids.shape == result.shape:
        return label
    if kind is Kind.EXPAND:
        return label.with_ids(ids.expand(result.shape))
    if ids.numel() != result.numel():  # a view with another dtype
        return None
    return label.with_ids(compact(ids.reshape(result.shape), ids))
