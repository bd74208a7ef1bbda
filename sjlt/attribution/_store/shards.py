"""Shards: safetensors files that each hold a range of rows, and are named after it.

The header follows from the manifest and the name, so a reader compares it and never parses it. The
safetensors package is not used, because it cannot read into a pinned buffer or sync what it writes.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from sjlt.attribution._store.files import open_plain, write_whole
from sjlt.attribution._store.manifest import Manifest

DTYPE_CODES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
REPAIR = "run sketch_to_store again to sketch its rows anew"


class Shards:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest

    def path(self, rows: range) -> Path:
        return self.folder / f"{rows.start:012}-{rows.stop:012}.safetensors"

    def present(self) -> list[range]:
        pattern = re.compile(r"([0-9]{12})-([0-9]{12})\.safetensors")
        matches = (pattern.fullmatch(path.name) for path in self.folder.iterdir())
        return [range(int(match[1]), int(match[2])) for match in matches if match]

    def write(self, start: int, sketches: Tensor) -> None:
        rows = range(start, start + len(sketches))
        write_whole(self.path(rows), self._header(rows), bytes_of(sketches))

    def check(self, rows: range) -> None:
        with self._opened(rows):
            pass

    def read(self, rows: range, spans: Iterable[tuple[int, memoryview]]) -> None:
        """Fills each buffer from its offset in the bytes of these rows."""
        with self._opened(rows) as (file, first):
            for offset, out in spans:
                done = 0
                while done < len(out):
                    if not (count := os.preadv(file, [out[done:]], first + offset + done)):
                        raise ValueError(f"{self.path(rows)} was truncated while it was being read")
                    done += count

    @contextlib.contextmanager
    def _opened(self, rows: range) -> Iterator[tuple[int, int]]:
        """The file, and where its rows begin. Checked each time, as the store may be replaced."""
        path, header = self.path(rows), self._header(rows)
        wanted = len(header) + len(rows) * self.manifest.row_bytes
        try:
            with open_plain(path) as (file, size):
                if not header.startswith(os.pread(file, len(header), 0)):
                    raise ValueError(
                        f"{path} is damaged, or belongs to another store or to other rows: move "
                        f"it away, and {REPAIR}"
                    )
                if size != wanted:
                    raise ValueError(
                        f"{path} is {'truncated' if size < wanted else 'too long'}, with {size:,} "
                        f"bytes for {wanted:,}: delete it, and {REPAIR}"
                    )
                yield file, len(header)
        except FileNotFoundError:
            raise FileNotFoundError(f"{path} is missing: {REPAIR}") from None

    def _header(self, rows: range) -> bytes:
        manifest = self.manifest
        fields = {
            "__metadata__": {"sjlt": f"{manifest.id} {rows.start}"},
            "sketches": {
                "dtype": DTYPE_CODES[manifest.dtype],
                "shape": [len(rows), *manifest.row_shape],
                "data_offsets": [0, len(rows) * manifest.row_bytes],
            },
        }
        text = json.dumps(fields, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text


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


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
