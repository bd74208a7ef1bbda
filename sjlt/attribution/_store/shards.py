"""Shards: safetensors files that each hold a range of rows, and are named after it.

The header follows from the manifest and the name, so a reader compares it and never parses it. The
safetensors package is not used, because it cannot read into a pinned buffer or sync what it writes.

A cell is one layer of one row. A shard lists the running CRC after each cell, so any run of cells
is checked by itself. C++ reads and checks them, without the GIL.
"""

import contextlib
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

from sjlt._backend.extension import native
from sjlt.attribution._store.files import open_regular, safetensors_header, write_whole
from sjlt.attribution._store.manifest import Manifest
from sjlt.attribution._store.packed import Quantizer

BASIS = "basis.safetensors"
TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
# Of a sample: who read it, a checksum of all but its floats, and a short projection of those.
OUTLINE = numpy.dtype([("reader", "<u4"), ("rest", "<u4"), ("floats", "<f4", 6)])
# For each row: its sample's digest, its batch's first row, and a short projection of its sketch.
FORMAT_2_FIELDS: list[Any] = [("digest", "<u4", 4), ("batch", "<i8"), ("sums", "<f4", 8)]
RECORD = numpy.dtype([*FORMAT_2_FIELDS, ("outline", OUTLINE)])
REPAIR = "run sketch_to_store again to sketch its rows anew"

Array = NDArray[Any]


class Shards:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self._layer_count = manifest.row_shape[0]
        self._cell_bytes = manifest.cell_bytes
        self._record = RECORD if manifest.format > 2 else numpy.dtype(FORMAT_2_FIELDS)

    def path(self, rows: range) -> Path:
        return self.folder / f"{rows.start:012}-{rows.stop:012}.safetensors"

    def present(self) -> list[range]:
        pattern = re.compile(r"([0-9]{12})-([0-9]{12})\.safetensors")
        matches = (pattern.fullmatch(path.name) for path in self.folder.iterdir())
        return [range(int(match[1]), int(match[2])) for match in matches if match]

    def write(self, start: int, parts: list[Array], records: Array) -> None:
        """Each part is (rows, layers, bytes)."""
        rows = range(start, start + len(records))
        header, _ = self._header(rows)
        contents: list[Any] = [header]
        if self.manifest.format > 1:
            records = _converted(records, self._record)
            checksums = [crc32(records.data, crc32(header))]
            for part in parts:
                for cell in part.reshape(-1, self._cell_bytes):
                    checksums.append(crc32(cell, checksums[-1]))
            contents += [records.data, numpy.array(checksums, "<u4").data]
        contents += [part.data for part in parts]
        write_whole(self.path(rows), *contents)

    def check(self, rows: range) -> None:
        with self._opened(rows):
            pass

    def records(self, rows: range) -> Array:
        with self._opened(rows) as (file, starts):
            data = os.pread(file, starts["checksums"] + 4, 0)
        if crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            raise self._damage(rows)
        stored = numpy.frombuffer(data, self._record, len(rows), starts["records"])
        return _converted(stored, RECORD)

    def read(self, rows: range, numbers: Array, layers: Array, out: Array) -> None:
        """Fills (numbers, layers, bytes). The row numbers and the layers must rise."""
        cells = (numbers[:, None] - rows.start) * self._layer_count + layers
        with self._opened(rows) as (file, starts):
            places = starts["sketches"], starts.get("checksums")
            flat = out.data.cast("B")
            if not native._read_cells(file, self._cell_bytes, *places, cells.ravel(), flat):
                raise self._damage(rows)

    def write_basis(self, basis: Tensor) -> int:
        """Returns its checksum."""
        header, _ = safetensors_header({"basis": ("BF16", list(basis.shape))})
        data = bytes_of(basis).tobytes()
        write_whole(self.folder / BASIS, header, data)
        return crc32(data, crc32(header))

    def read_basis(self) -> Tensor:
        path = self.folder / BASIS
        shape = [self.manifest.directions, self.manifest.row_shape[1]]
        header, starts = safetensors_header({"basis": ("BF16", shape)})
        with open_regular(path) as (file, size), open(file, "rb", closefd=False) as stream:
            data = bytearray(stream.read()) if size == starts["end"] else bytearray()
        if not data or crc32(data) != self.manifest.basis:
            raise ValueError(
                f"{path} is damaged, and no row can be read without it: restore it, or delete the "
                "folder and run sketch_to_store again"
            )
        return torch.frombuffer(data, dtype=torch.bfloat16)[len(header) // 2 :].view(shape)

    def quantizer(self, device: torch.device) -> Quantizer | None:
        """None unless the store has bits."""
        manifest = self.manifest
        if manifest.bits is None:
            return None
        return Quantizer(self.read_basis().to(device), manifest.bits, manifest.format)

    def _damage(self, rows: range) -> ValueError:
        return ValueError(
            f"{self.path(rows)} is damaged, as its bytes do not match their checksums: delete it, "
            f"and {REPAIR}"
        )

    @contextlib.contextmanager
    def _opened(self, rows: range) -> Iterator[tuple[int, dict[str, int]]]:
        """The file and its tensors' starts. Checked each time, as the store may be replaced."""
        path = self.path(rows)
        header, starts = self._header(rows)
        try:
            with open_regular(path) as (file, size):
                if not header.startswith(os.pread(file, len(header), 0)):
                    raise ValueError(
                        f"{path} is damaged, or belongs to another store or to other rows: move "
                        f"it away, and {REPAIR}"
                    )
                wanted = starts["end"]
                if size != wanted:
                    problem = "truncated" if size < wanted else "too long"
                    raise ValueError(
                        f"{path} is {problem}, with {size:,} bytes for {wanted:,}: delete it, and "
                        f"{REPAIR}"
                    )
                yield file, starts
        except FileNotFoundError:
            raise FileNotFoundError(f"{path} is missing: {REPAIR}") from None

    def _header(self, rows: range) -> tuple[bytes, dict[str, int]]:
        manifest = self.manifest
        tensors = {}
        if manifest.format > 1:
            tensors["records"] = "U8", [len(rows), self._record.itemsize]
            tensors["checksums"] = "I32", [len(rows) * self._layer_count + 1]
        if manifest.bits:
            tensors["sketches"] = "U8", [len(rows), 1, self._cell_bytes]
        else:
            tensors["sketches"] = TYPES[manifest.dtype], [len(rows), *manifest.row_shape]
        return safetensors_header(tensors, __metadata__={"sjlt": f"{manifest.id} {rows.start}"})


def _converted(records: Array, dtype: numpy.dtype[Any]) -> Array:
    """Between the records of two formats. Fields that are new are zero."""
    if records.dtype == dtype:
        return records
    converted = numpy.zeros(len(records), dtype)
    for name, *_ in FORMAT_2_FIELDS:
        converted[name] = records[name]
    return converted


def cover(shards: Iterable[range], samples: int) -> tuple[list[range], list[range]]:
    """The shards that add rows to those before them, in order, and the gaps that remain.

    Shards overlap only if a process outlived its job, and went on writing beside the next one.
    """
    used = []
    gaps = []
    reached = 0
    for rows in sorted(shards, key=lambda shard: (shard.start, -shard.stop)):
        if max(reached, rows.start) < rows.stop <= samples:
            if reached < rows.start:
                gaps.append(range(reached, rows.start))
            used.append(rows)
            reached = rows.stop
    if reached < samples:
        gaps.append(range(reached, samples))
    return used, gaps


def bytes_of(tensor: Tensor) -> Array:
    """Of a contiguous tensor on the CPU. The last dimension counts bytes."""
    data: Array = tensor.view(-1).view(torch.uint8).numpy()
    return data.reshape(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize)
