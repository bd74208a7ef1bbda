"""A store's rows in the memory of one device. They are verified once, as they are read in."""

import contextlib
import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from sjlt.attribution._store.packed import PackedPiece, Quantizer
from sjlt.attribution._store.pieces import Piece
from sjlt.attribution._store.reader import Reader
from sjlt.attribution._store.shards import Shards
from sjlt.attribution._store.tables import as_index, copied_rows, piece_size, width_of


class _Folder(NamedTuple):
    rows: range  # those that are held
    data: Tensor  # (rows, layers, bytes)
    quantizer: Quantizer | None


class Held:
    """A table like `files`, which holds the rows of `share`. Any others come from the files."""

    def __init__(self, files: Reader, device: torch.device, share: range) -> None:
        self.files = files
        self.share = share
        self.manifest = files.manifest
        self.samples = files.samples
        self.widths = files.widths
        self.row_bytes = files.row_bytes
        self.is_packed = files.is_packed
        self.folder_ids = files.folder_ids
        self.like = torch.empty(0, dtype=files.like.dtype, device=device)
        self.curvatures: dict[bool, dict[Any, Any]] = {False: {}, True: {}}  # as in Reader
        self._folders = _read_folders(files, self.like.device, share)

    def part(self, layers: list[str]) -> "Held":
        part = copy.copy(self)
        part.files = self.files.part(layers)
        part.widths = part.files.widths
        return part

    def rows(self, numbers: Tensor) -> Tensor:
        """On the CPU, in the stored dtype. The numbers must rise."""
        out = self.files.like.new_empty(len(numbers), width_of(self))
        device = self.like.device
        done = 0
        for piece in self.pieces(piece_size(width_of(self), device), device, numbers):
            out[done : done + len(piece)] = piece.values() if self.manifest.bits else piece.data
            done += len(piece)
        return out

    def max_piece_rows(self, device: torch.device, is_consecutive: bool) -> int:
        if is_consecutive and device == self.like.device and self._has_all_layers():
            return self.samples
        return self.files.max_piece_rows(device, is_consecutive)

    def pieces(
        self, size: int, device: torch.device, rows: Tensor | None = None
    ) -> Iterator[Piece]:
        if not self._holds(rows):
            yield from self.files.pieces(min(size, self.files.max_piece_rows(device)), device, rows)
            return
        for folder in self._folders:
            quantizer = folder.quantizer and folder.quantizer.to(device)
            for data in _chosen_rows(folder, rows, size):
                cells = data if self._has_all_layers() else data[:, self.files.layers.tolist()]
                flat = cells.flatten(1).to(device)
                yield (
                    PackedPiece(flat, quantizer) if quantizer else Piece(flat.view(self.like.dtype))
                )

    def _has_all_layers(self) -> bool:
        return len(self.widths) == self.manifest.row_shape[0]

    def _holds(self, rows: Tensor | None) -> bool:
        if rows is None:
            return len(self.share) == self.samples
        return not len(rows) or (int(rows[0]) in self.share and int(rows[-1]) in self.share)


def _chosen_rows(folder: _Folder, rows: Tensor | None, size: int) -> Iterator[Tensor]:
    """At most `size` at a time. Consecutive ones are not copied."""
    if rows is None:
        yield from folder.data.split(size)
        return
    start, stop = rows.numpy().searchsorted([folder.rows.start, folder.rows.stop]).tolist()
    for first in range(start, stop, size):
        index = as_index(rows[first : min(first + size, stop)] - folder.rows.start)
        yield folder.data[index] if isinstance(index, slice) else _gathered(folder.data, index)


def _gathered(data: Tensor, places: Tensor) -> Tensor:
    # PyTorch moves one element at a time, so wide elements are quicker.
    unit = torch.int64 if data.shape[2] % 8 == 0 else torch.int16
    return data.view(unit).index_select(0, places.to(data.device)).view(torch.uint8)


def _read_folders(files: Reader, device: torch.device, share: range) -> list[_Folder]:
    parts = []
    for shards, rows in files.folders:
        if held := range(max(rows.start, share.start), min(rows.stop, share.stop)):
            parts.append((shards, held))
    needed = sum(_bytes_for(shards, rows) for shards, rows in parts)
    # A CPU would promise the memory, and then the system would kill the process.
    if device.type != "cpu" or needed <= _free_bytes_on_cpu():
        with contextlib.suppress(torch.OutOfMemoryError):
            return _read_parts(files, parts, device)
    raise MemoryError(
        f"{len(share):,} rows of the store take {needed / 1e9:,.3g} GB, which do not fit in the "
        f"free memory of {device}. Search it from its files, without to(), or divide it among "
        "several processes with sharded=True"
    )


def _read_parts(
    files: Reader, parts: list[tuple[Shards, range]], device: torch.device
) -> list[_Folder]:
    # All memory is taken first, so that a store that does not fit fails at once.
    folders = [_empty_folder(shards, rows, device) for shards, rows in parts]
    for folder in folders:
        numbers = torch.arange(folder.rows.start, folder.rows.stop, device="cpu")
        size = copied_rows(folder.data[0].numel(), device)
        done = 0
        for _, data in files.raw_pieces(size, device, numbers):
            folder.data[done : done + len(data)] = data
            done += len(data)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # as a search may use another stream
    return folders


def _empty_folder(shards: Shards, rows: range, device: torch.device) -> _Folder:
    manifest = shards.manifest
    shape = len(rows), manifest.row_shape[0], manifest.cell_bytes
    if device.type == "cpu":  # NumPy asks for huge pages, which a scan reads far sooner
        data = torch.from_numpy(numpy.empty(shape, "u1"))
    else:
        data = torch.empty(shape, dtype=torch.uint8, device=device)
    return _Folder(rows, data, shards.quantizer(device))


def _bytes_for(shards: Shards, rows: range) -> int:
    manifest = shards.manifest
    layers, k = manifest.row_shape
    return len(rows) * layers * manifest.cell_bytes + 2 * manifest.directions * k


def _free_bytes_on_cpu() -> float:
    """What Linux has available, within the container's limit. Infinite where it is not known."""
    limits = [float("inf")]
    with contextlib.suppress(OSError):
        available = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
        limits += [1024 * int(kilobytes) for kilobytes in available]
    with contextlib.suppress(OSError, ValueError):  # the limit may be "max"
        group = Path("/sys/fs/cgroup")
        used = re.findall(r"^anon (\d+)", (group / "memory.stat").read_text(), re.MULTILINE)
        limits += [int((group / "memory.max").read_text()) - int(size) for size in used]
    return min(limits)
