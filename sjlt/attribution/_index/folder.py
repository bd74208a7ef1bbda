"""An index's folder, which docs/store-format.md defines. One process of a job writes to it."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._index.stamps import Stamp, digest
from sjlt.attribution._methods.factors import Factor
from sjlt.attribution._store import folder as store_folder
from sjlt.attribution._store import tensor_file
from sjlt.attribution._store.files import open_regular, write_whole
from sjlt.attribution._store.manifest import NAME as STORE_MANIFEST
from sjlt.attribution._store.manifest import Manifest
from sjlt.attribution._store.shards import Shards

KIND = "sjlt index"
FORMAT = 1
MAX_CONTENTS_BYTES = 2**20
FACTORS_KIND = "sjlt factors"
PROGRESS_KIND = "sjlt progress"
ROOM_FACTOR = 1.25


class Contents(NamedTuple):
    """Of index.json. Until H is fitted, it has no store."""

    batch_size: int = 1  # for queries
    store: str | None = None  # the id of the store that H was fitted for
    curvature: Stamp | None = None
    has_collate_fn: bool = False


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = path / "store"
        self.curvature = path / "curvature.safetensors"
        self._contents = path / "index.json"
        self._factors = path / "factors.safetensors"
        self._progress = path / "progress.safetensors"
        self._lock: contextlib.ExitStack | None = None

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """`lock` holds until this ends. A finished index needs none, so it may be read-only."""
        try:
            yield
        finally:
            if self._lock is not None:
                self._lock.close()
            self._lock = None

    def check_usable(self) -> None:
        """Raises unless the folder is new, is empty or holds an index. It changes nothing."""
        if os.path.lexists(self._contents):
            self.read_contents()
        else:
            store_folder.check_empty(self.path, "an index", self._contents.name)

    def lock(self) -> None:
        """Call it before any write."""
        if self._lock is not None:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        lock = contextlib.ExitStack()
        lock.enter_context(store_folder.locked(self.path))
        self._lock = lock
        store_folder.clear_partial_files(self.path)
        if not self._contents.exists():
            self.write_contents(Contents())

    def write_contents(self, contents: Contents) -> None:
        fields = {"kind": KIND, "format": FORMAT, **contents._asdict()}
        fields["checksum"] = digest(fields)
        write_whole(self._contents, f"{json.dumps(fields)}\n".encode())

    def read_contents(self) -> Contents:
        fields = self._read_fields()
        if isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise ValueError(
                f"{self._contents} has format {fields['format']}, but this sjlt reads only formats "
                f"up to {FORMAT}: install a newer sjlt"
            )
        stated = fields.pop("checksum", None)
        if stated != digest(fields):
            raise ValueError(
                f"{self._contents} is damaged or was edited: it does not match its checksum"
            )
        curvature = fields["curvature"] and Stamp(*fields["curvature"])
        return Contents(fields["batch_size"], fields["store"], curvature, fields["has_collate_fn"])

    def _read_fields(self) -> dict[str, Any]:
        if not os.path.lexists(self._contents):
            is_store = (self.path / STORE_MANIFEST).exists()
            advice = ". The folder holds a store, which SketchStore opens" if is_store else ""
            raise FileNotFoundError(f"there is no index: {self._contents} is missing{advice}")
        with open_regular(self._contents) as (file, _):
            try:
                fields = json.loads(os.pread(file, MAX_CONTENTS_BYTES, 0))
            except (ValueError, RecursionError):
                fields = None
        if not isinstance(fields, dict) or fields.get("kind") != KIND:
            raise ValueError(f"{self._contents} is damaged, or is not that of an sjlt index")
        return fields

    def manifest_of_rows(self) -> Manifest | None:
        """None unless the store has rows. Those depend on the factors, which must then stay."""
        if not os.path.lexists(self.store / STORE_MANIFEST):
            return None
        manifest = Manifest.read(self.store)
        return manifest if manifest.shards or Shards(self.store, manifest).present() else None

    def write_factors(self, key: str, factors: list[Factor]) -> None:
        numbers = [1.0 if isinstance(each, tuple) else each for each in factors]
        tensors = {"numbers": torch.tensor(numbers, dtype=torch.float64, device="cpu")}
        for index, factor in enumerate(factors):
            if isinstance(factor, tuple):
                tensors[f"{index}.rows"], tensors[f"{index}.columns"] = factor
        tensor_file.write(self._factors, FACTORS_KIND, {"key": key}, tensors)

    def read_factors(self) -> tuple[str, list[Factor]]:
        """The key that they were written with, and one for each trainable parameter."""
        try:
            metadata, tensors = tensor_file.read(self._factors, FACTORS_KIND)
        except (FileNotFoundError, tensor_file.DamagedFileError):
            raise ValueError(
                f"{self._factors} is missing or damaged, and no query can be sketched without it: "
                f"restore it, or delete {self.path} and run Index.build again"
            ) from None
        factors: list[Factor] = tensors["numbers"].tolist()
        for index in range(len(factors)):
            if f"{index}.rows" in tensors:
                # A view would take the whole file with it when it is sent to other processes.
                rows = tensors[f"{index}.rows"].clone()
                columns = tensors[f"{index}.columns"].clone()
                factors[index] = rows, columns
        return metadata["key"], factors

    def write_progress(self, stamp: Stamp, state: dict[str, Tensor]) -> None:
        tensor_file.write(self._progress, PROGRESS_KIND, {"stamp": json.dumps(stamp)}, state)

    def has_room_for_progress(self, size: int) -> bool:
        """With enough left over for the files that the stage ends with."""
        return shutil.disk_usage(self.path).free >= ROOM_FACTOR * size

    def read_progress(self, stamp: Stamp) -> dict[str, Tensor] | None:
        """None if there is none for this work. A damaged file only costs the time that it saved."""
        try:
            metadata, state = tensor_file.read(self._progress, PROGRESS_KIND)
        except (FileNotFoundError, tensor_file.DamagedFileError):
            return None
        return state if stamp.matches(Stamp(*json.loads(metadata["stamp"]))) else None

    def forget_progress(self) -> None:
        if self._progress.exists():
            self._progress.unlink()
