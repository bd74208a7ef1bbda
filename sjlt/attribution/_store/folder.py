"""Starting, resuming and finishing a store. One process of a job does this, under a lock."""

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from sjlt.attribution._store.files import PARTIAL
from sjlt.attribution._store.manifest import NAME, Manifest
from sjlt.attribution._store.shards import Shards, cover

LOCK = ".sjlt-lock"
DISTRUSTED = "DISTRUSTED.txt"  # says why the rows of an incomplete store may be wrong


def begin(
    folder: Path, wanted: Manifest, held: contextlib.ExitStack
) -> tuple[Manifest, list[range]]:
    """The store's manifest and shards. If there is work, `held` gets the lock.

    It does not change a store that has rows, as they may yet turn out to be stale.
    """
    if (folder / DISTRUSTED).exists():
        raise ValueError(
            f"{folder} cannot be resumed, as its rows may be wrong: its {DISTRUSTED} says why. "
            "Choose another folder, or delete this one"
        )
    found = _matching_manifest(folder, wanted)
    if found and found.shards:
        listed = {range(start, stop) for start, stop in found.shards}
        # A finished store takes no lock, so that it may be read-only.
        if listed <= set(Shards(folder, found).present()):
            _, stored = open_complete(folder)
            return found, stored
    folder.mkdir(parents=True, exist_ok=True)
    held.enter_context(locked(folder))
    # Look again, as another job may have written here before we took the lock.
    found = _matching_manifest(folder, wanted)
    if found:
        stored, _ = _checked_cover(Shards(folder, found))
        return found, stored
    wanted.write(folder)
    return wanted, []


def reopen(folder: Path, manifest: Manifest, devices: list[str]) -> None:
    """Marks the store as incomplete, and clears away what a killed job left.

    It notes the kinds of device that will add rows, as a later check must allow for their rounding.
    """
    clear_partial_files(folder)
    kinds = dict.fromkeys([*manifest.device.split(" and "), *devices])
    device = " and ".join(kinds) if manifest.format > 1 else manifest.device
    reopened = dataclasses.replace(manifest, shards=None, device=device)
    if reopened != manifest:
        reopened.write(folder)


def clear_partial_files(folder: Path) -> None:
    """Those that a killed job left."""
    for partial in folder.glob(PARTIAL.format("*")):
        partial.unlink(missing_ok=True)


def check_empty(folder: Path, kind: str, marker: str) -> None:
    """For a folder that lacks the file which marks it as of that kind. It may not exist yet."""
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise ValueError(f"{folder} must be a folder, but is a file")
    names = {path.name for path in folder.iterdir() if not path.match(PARTIAL.format("*"))}
    if others := sorted(names - {LOCK}):
        raise ValueError(f"{folder} must be empty or {kind}, but holds {others[0]} and no {marker}")


def distrust(folder: Path, reason: str) -> None:
    """Keeps a later job from finishing the store."""
    (folder / DISTRUSTED).write_text(f"{reason}\n")


def add_basis(shards: Shards, basis: Tensor) -> Manifest:
    """The new id ties the shards to this basis."""
    checksum = shards.write_basis(basis)
    manifest = dataclasses.replace(shards.manifest, id=uuid.uuid4().hex, basis=checksum)
    manifest.write(shards.folder)
    return manifest


def add_rewritten(folder: Path, rewritten: dict[str, str]) -> Manifest:
    """A tensor that was once seen to keep changing stays so."""
    manifest = Manifest.read(folder)
    restless = {name: "" for name, checksum in manifest.rewritten.items() if not checksum}
    manifest = dataclasses.replace(manifest, rewritten=manifest.rewritten | rewritten | restless)
    manifest.write(folder)
    return manifest


def finish(folder: Path) -> None:
    """Lists the shards in the manifest, which marks the store as complete."""
    manifest = Manifest.read(folder)
    if manifest.shards is None:
        used, gaps = _checked_cover(Shards(folder, manifest))
        if gaps:
            raise RuntimeError(
                f"{folder} lacks row {gaps[0].start}, although it was written. All processes must "
                "share the folder, and nothing else may change it"
            )
        listed = [[rows.start, rows.stop] for rows in used]
        dataclasses.replace(manifest, shards=listed).write(folder)


def open_complete(folder: Path) -> tuple[Shards, list[range]]:
    """The shards in order, each of them checked."""
    try:
        manifest = Manifest.read(folder)
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"there is no sketch store: {folder / NAME} is missing") from None
    shards = Shards(folder, manifest)
    if manifest.shards is None:
        _, gaps = cover(shards.present(), manifest.samples)
        stored = manifest.samples - sum(map(len, gaps))
        raise ValueError(
            f"{folder} is incomplete, with {stored:,} of "
            f"{manifest.samples:,} samples: wait for its job, or run sketch_to_store again"
        )
    listed = [range(start, stop) for start, stop in manifest.shards]
    used, gaps = cover(listed, manifest.samples)
    if used != listed or gaps:
        raise ValueError(
            f"{folder / NAME} is damaged: its shards do not hold its {manifest.samples:,} samples"
        )
    for rows in listed:
        shards.check(rows)
    return shards, listed


def _matching_manifest(folder: Path, wanted: Manifest) -> Manifest | None:
    """None if a new store may start here. It changes nothing."""
    if not os.path.lexists(folder / NAME):
        check_empty(folder, "a sketch store", NAME)
        return None
    found = Manifest.read(folder)
    if differences := found.differences(wanted):
        has_rows = found.shards or Shards(folder, found).present()
        if not has_rows:  # its job failed before it wrote any, so nothing is lost
            return None
        raise ValueError(
            f"{folder} was made in another way, so it cannot be resumed. There, {differences}. "
            "Choose another folder, or delete this one"
        )
    return found


def _checked_cover(shards: Shards) -> tuple[list[range], list[range]]:
    present = shards.present()
    for rows in present:
        shards.check(rows)
    return cover(present, shards.manifest.samples)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when its process dies."""
    import filelock  # it takes long to import, and most users write no store

    path = folder / LOCK
    if path.is_symlink():  # as in a downloaded copy
        path.unlink()
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise RuntimeError(
            f"another job is writing to {folder}. The processes of one job must call "
            "torch.distributed.init_process_group() first. If the file system has no flock, a job "
            f"that was killed leaves its lock behind: if none is running, delete {path}"
        ) from None
    except (OSError, NotImplementedError) as error:
        raise OSError(f"cannot lock {path}, which needs writing and flock: {error}") from error
    try:
        yield
    finally:
        lock.release()
