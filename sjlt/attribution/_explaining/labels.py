"""Labels: what is known about the positions that a tensor's entries belong to."""

import dataclasses
import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sjlt.attribution._torch_private import base_of

Shape = tuple[int, ...]

IN_ORDER = "sjlt_in_order"  # marks the tensors that number new positions, of which ids are views
NOWHERE = -1  # the id of a slot that no position has filled


class Stream:
    """The tensors that come from one input, such as an encoder's text or a decoder's.

    Two streams are one from when the model adds them position by position.
    """

    def __init__(self) -> None:
        self.part_of: Stream | None = None
        # It is a table's rows for each pair of positions, as a relative position bias is.
        self.is_of_pairs = False

    def root(self) -> "Stream":
        stream = self
        while stream.part_of is not None:
            stream = stream.part_of
        return stream

    def join(self, other: "Stream") -> None:
        root, other_root = self.root(), other.root()
        if root is not other_root:
            other_root.part_of = root


class Pick:
    """One row that was taken from many. It is a pooled one, unless its result is put back."""

    is_put_back = False


@dataclasses.dataclass(eq=False, slots=True)
class Label:
    stream: Stream
    shape: Shape = ()  # of the positions
    # With the tensor's shape: each entry's position, counted in `shape`. Its stride is 0 along
    # features, so it takes little memory. If it is None, the next layer's rows are new positions.
    ids: Tensor | None = None
    is_table: bool = False  # it was looked up, and has met no weight since
    is_gathered: bool = False  # its rows were chosen by a tensor of indices
    is_lost: bool = False  # its rows stand for the positions, but we cannot tell for which
    picks: frozenset[Pick] = frozenset()  # that it comes from, if it has one row
    is_buffer: bool = False  # it holds only rows that were written into it

    def with_ids(self, ids: Tensor | None) -> "Label":
        return Label(
            self.stream, self.shape, ids, self.is_table, self.is_gathered, self.is_lost, self.picks
        )


# Of what is computed from parameters alone.
CONSTANT = Label(Stream())


def without_ones(sizes: Sequence[int]) -> Shape:
    return tuple([size for size in sizes if size != 1])


def varies_along(ids: Tensor, dim: int) -> bool:
    return ids.stride(dim) != 0 and ids.shape[dim] > 1


def widened(ids: Tensor, result: Tensor) -> Tensor:
    """For a result with the same rows, and other features."""
    if ids.shape == result.shape:
        return ids
    return ids.narrow(-1, 0, 1).expand(result.shape)


def compact(ids: Tensor, source: Tensor) -> Tensor:
    """A copy has a number for each feature. If the features stayed last, each row needs one."""
    if ids.dim() < 2 or ids.stride(-1) == 0 or ids.shape[-1:] != source.shape[-1:]:
        return ids
    is_view = ids.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    if is_view or source.stride(-1) != 0:
        return ids
    return ids[..., :1].clone().expand(ids.shape)


class Labels:
    """Each tensor's label. It leaves no trace on a tensor, and keeps none alive."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Tensor], Label]] = {}
        self._counts: dict[tuple[Shape, torch.device], Tensor] = {}

    def get(self, tensor: Tensor) -> Label | None:
        entry = self._by_id.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            return CONSTANT if isinstance(tensor, nn.Parameter) else None
        label = entry[1]
        if label.ids is not None and label.ids.shape != tensor.shape:  # it was resized in place
            return Label(label.stream)
        return label

    def set(self, tensor: Tensor, label: Label) -> None:
        self._by_id[id(tensor)] = weakref.ref(tensor), label

    def is_data(self, tensor: Tensor) -> bool:
        """Whether it is known to come from the sample, unlike a buffer."""
        base = base_of(tensor)
        return self.get(tensor) is not None or (base is not None and self.get(base) is not None)

    def get_or_start(self, tensor: Tensor) -> Label:
        """A tensor without a label starts a stream, which other views of all of it share."""
        label = self.get(tensor)
        if label is not None:
            return label
        base = base_of(tensor)
        if base is not None and base.numel() == tensor.numel():
            label = Label(self.get_or_start(base).stream)
        else:
            label = Label(Stream())
        self.set(tensor, label)
        return label

    def number_rows(self, tensor: Tensor, leading_dims: int, stream: Stream) -> Label:
        """Makes each row a position of its own. A single row is a pooled one."""
        rows = tuple(tensor.shape[:leading_dims])
        sizes = rows + (1,) * (tensor.dim() - leading_dims)
        key = sizes, tensor.device
        if key not in self._counts:
            counts = torch.arange(math.prod(rows), dtype=torch.int32, device=tensor.device)
            setattr(counts, IN_ORDER, True)
            self._counts[key] = counts.view(sizes)
        label = Label(stream, without_ones(rows), self._counts[key].expand(tensor.shape))
        self.set(tensor, label)
        return label
