"""Shards: safetensors files that each hold a range of rows, and are named after it.

The header follows from the manifest and the name, so a reader compares it and never parses it. The
safetensors package is not used, because it cannot read into a pinned buffer or sync what it writes.

A cell is one layer of one row. A shard lists the running CRC after each cell, so any run of cells
is checked by itself, and in a few long calls that other threads can overlap.
"""

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from sjlt.attribution._store.files import open_plain, write_whole
from sjlt.attribution._store.manifest import Manifest

BASIS = "basis.safetensors"
TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
TYPE_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "U8": 1}
# What a row was made from: its sample's digest and its batch's first row. And a few sums of it.
RECORD = numpy.dtype([("digest", "<u4", 4), ("batch", "<i8"), ("sums", "<f4", 8)])
REPAIR = "run sketch_to_store again to sketch its rows anew"
BYTES_PER_READ = 2**21  # so that the check finds them in the cache
MAX_SKIPPED_BYTES = 2**16  # between two rows that are wanted. Reading them costs less than a call.

Array = NDArray[Any]


class Shards:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self._layers, self._cell_bytes = manifest.row_shape[0], manifest.cell_bytes

    def path(self, rows: range) -> Path:
        return self.folder / f"{rows.start:012}-{rows.stop:012}.safetensors"

    def present(self) -> list[range]:
        pattern = re.compile(r"([0-9]{12})-([0-9]{12})\.safetensors")
        matches = (pattern.fullmatch(path.name) for path in self.folder.iterdir())
        return [range(int(match[1]), int(match[2])) for match in matches if match]

    def write(self, start: int, parts: list[Array], records: Array) -> None:
        """Each part is (rows, layers, bytes)."""
        rows = range(start, start + len(records))
        front: list[Any] = [self._header(rows)[0]]
        if self.manifest.format > 1:
            cells = (cell for part in parts for cell in part.reshape(-1, self._cell_bytes))
            first = crc32(records.data, crc32(front[0]))
            sums = itertools.accumulate(cells, lambda crc, cell: crc32(cell, crc), initial=first)
            front += [records.data, numpy.fromiter(sums, "<u4").data]
        write_whole(self.path(rows), *front, *(each.data for each in parts))

    def check(self, rows: range) -> None:
        with self._opened(rows):
            pass

    def records(self, rows: range) -> Array:
        with self._opened(rows) as (file, starts):
            data = os.pread(file, starts["checksums"] + 4, 0)
        if crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise self._damage(rows)
        return numpy.frombuffer(data, RECORD, len(rows), starts["records"])

    def read(self, rows: range, numbers: Array, layers: Array, out: Array) -> None:
        """Fills (numbers, layers, bytes). The row numbers and the layers must rise."""
        firsts = (numbers - rows.start) * self._layers
        skipped = (numpy.diff(firsts) - len(layers)) * self._cell_bytes
        breaks = (numpy.flatnonzero(skipped > MAX_SKIPPED_BYTES) + 1).tolist()
        with self._opened(rows) as (file, starts):
            for start, stop in itertools.pairwise([0, *breaks, len(numbers)]):
                own, cells = out[start:stop], firsts[start:stop, None] + layers
                first, count = int(cells[0, 0]), int(cells[-1, -1] - cells[0, 0]) + 1
                span = own if count == cells.size else numpy.empty((count, own.shape[2]), "u1")
                if not self._fill(file, starts, first, count, span.data.cast("B")):
                    raise self._damage(rows)
                if span is not own:
                    span.take(cells - first, 0, own, "clip")

    def write_basis(self, basis: Tensor) -> int:
        """Returns its checksum."""
        header, data = _header({"basis": ("BF16", list(basis.shape))})[0], bytes_of(basis)
        write_whole(self.folder / BASIS, header, data.tobytes())
        return crc32(data.tobytes(), crc32(header))

    def read_basis(self) -> Tensor:
        path, shape = self.folder / BASIS, [self.manifest.directions, self.manifest.row_shape[1]]
        header, starts = _header({"basis": ("BF16", shape)})
        with open_plain(path) as (file, size), open(file, "rb", closefd=False) as stream:
            data = bytearray(stream.read()) if size == starts["end"] else bytearray()
        if not data or crc32(data) != self.manifest.basis:
            raise ValueError(
                f"{path} is damaged, and no row can be read without it: restore it, or delete the "
                "folder and run sketch_to_store again"
            )
        return torch.frombuffer(data, dtype=torch.bfloat16)[len(header) // 2 :].view(shape)

    def _fill(
        self, file: int, starts: dict[str, int], first: int, count: int, out: memoryview
    ) -> bool:
        """Whether the cells are whole."""
        offset, crc, wanted = starts["sketches"] + first * self._cell_bytes, 0, 0
        if has_checksums := "checksums" in starts:
            table = os.pread(file, 4 * count + 4, starts["checksums"] + 4 * first)
            crc, wanted = (int.from_bytes(each, "little") for each in (table[:4], table[-4:]))
        while out and (done := os.preadv(file, [out[:BYTES_PER_READ]], offset)):
            crc = crc32(out[:done], crc) if has_checksums else 0
            offset, out = offset + done, out[done:]
        return not out and crc == wanted

    def _damage(self, rows: range) -> ValueError:
        return ValueError(
            f"{self.path(rows)} is damaged, as its bytes do not match their checksums: delete it, "
            f"and {REPAIR}"
        )

    @contextlib.contextmanager
    def _opened(self, rows: range) -> Iterator[tuple[int, dict[str, int]]]:
        """The file and its tensors' starts. Checked each time, as the store may be replaced."""
        path, (header, starts) = self.path(rows), self._header(rows)
        try:
            with open_plain(path) as (file, size):
                if not header.startswith(os.pread(file, len(header), 0)):
                    raise ValueError(
                        f"{path} is damaged, or belongs to another store or to other rows: move "
                        f"it away, and {REPAIR}"
                    )
                if size != (wanted := starts["end"]):
                    raise ValueError(
                        f"{path} is {'truncated' if size < wanted else 'too long'}, with {size:,} "
                        f"bytes for {wanted:,}: delete it, and {REPAIR}"
                    )
                yield file, starts
        except FileNotFoundError:
            raise FileNotFoundError(f"{path} is missing: {REPAIR}") from None

    def _header(self, rows: range) -> tuple[bytes, dict[str, int]]:
        manifest, tensors = self.manifest, {}
        if manifest.format > 1:
            tensors["records"] = "U8", [len(rows), RECORD.itemsize]
            tensors["checksums"] = "I32", [len(rows) * self._layers + 1]
        tensors["sketches"] = TYPES[manifest.dtype], [len(rows), *manifest.row_shape]
        if manifest.bits:
            tensors["sketches"] = "U8", [len(rows), 1, self._cell_bytes]
        return _header(tensors, __metadata__={"sjlt": f"{manifest.id} {rows.start}"})


def _header(
    tensors: dict[str, tuple[str, list[int]]], **fields: Any
) -> tuple[bytes, dict[str, int]]:
    """A safetensors header, and where in the file each tensor starts and the last one ends."""
    starts, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        starts[name], end = end, end + TYPE_BYTES[dtype] * math.prod(shape)
        fields[name] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in (starts | {"end": end}).items()}


def cover(shards: Iterable[range], samples: int) -> tuple[list[range], list[range]]:
    """The shards that add rows to those before them, in order, and the gaps that remain.

    Shards overlap only if a process outlived its job, and went on writing beside the next one.
    """
    used, gaps, reached = [], [], 0
    for rows in sorted(shards, key=lambda each: (each.start, -each.stop)):
        if max(reached, rows.start) < rows.stop <= samples:
            gaps.append(range(reached, rows.start))
            used.append(rows)
            reached = rows.stop
    return used, [gap for gap in [*gaps, range(reached, samples)] if gap]


def bytes_of(tensor: Tensor) -> Array:
    """Of a contiguous tensor on the CPU. The last dimension counts bytes."""
    data: Array = tensor.view(-1).view(torch.uint8).numpy()
    return data.reshape(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize)
