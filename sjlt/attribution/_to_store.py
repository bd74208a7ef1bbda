"""The loop over a data set that writes a store, on one process or many."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from sjlt import _checks
from sjlt.attribution._dataset import checked_state, sketched
from sjlt.attribution._description import describe
from sjlt.attribution._ranks.group import Ranks
from sjlt.attribution._ranks.torch_private import sync_ddp_buffers
from sjlt.attribution._scores import SketchStore
from sjlt.attribution._sketcher import GradientSketcher, State
from sjlt.attribution._store.folder import begin, finish
from sjlt.attribution._store.manifest import DTYPES, MAX_SAMPLES, NAME, Manifest
from sjlt.attribution._store.shards import Shards
from sjlt.attribution._store.writer import Writer

# Each process gets about this many stretches of rows, as the data may be sorted by length.
STRETCHES = 16


def sketch_to_store(
    sketcher: GradientSketcher,
    dataset: Any,
    loss: Callable[[Any], Tensor],
    path: str | os.PathLike[str],
    *,
    batch_size: SupportsIndex,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    dtype: torch.dtype = torch.float32,
    num_workers: SupportsIndex = 0,
    progress: bool = True,
) -> SketchStore:
    """Sketches a data set into a folder, so that row i is the sketch of `dataset[i]`.

    Run again, it sketches only the rows that are missing. Once torch.distributed is initialised,
    all processes must call it, with a folder that they share. They then divide the rows.

    Args:
        sketcher: of the model that `loss` calls.
        dataset: anything with a length that can be indexed by row.
        loss: takes a batch, and returns a vector with each sample's loss.
        path: a folder that is new or empty, or that holds this store already.
        batch_size: for each process.
        collate_fn: makes a batch from a list of samples, as in a DataLoader.
        dtype: of the stored numbers: float32, bfloat16 or float16.
        num_workers: the processes that load batches, as in a DataLoader.
        progress: show a progress bar.
    """
    from tqdm.auto import tqdm  # in a notebook without widgets, importing it warns

    state, folder = checked_state(sketcher), Path(path).absolute()
    batch_size = _checks.in_range("batch_size", batch_size, 1)
    num_workers = _checks.in_range("num_workers", num_workers, 0)
    samples = _length(dataset)
    if dtype not in DTYPES.values():
        raise TypeError(f"dtype must be torch.float32, bfloat16 or float16, but is {dtype!r}")
    state.check_parameters()
    with Ranks() as ranks, contextlib.ExitStack() as held:
        if ranks.count > 1:
            _check_independent(state)
            sync_ddp_buffers(state.model)
        shards, gaps = _join(ranks, folder, describe(state, samples, dtype), held)
        share = ranks.first(lambda: _shares(gaps, ranks.count, batch_size))[ranks.rank]
        missing, own = sum(map(len, gaps)), sum(map(len, share))
        batches = DataLoader(
            dataset,
            batch_sampler=map(list, _batches(share, batch_size)),
            collate_fn=collate_fn,
            num_workers=num_workers if share else 0,
        )
        is_shown = progress and ranks.rank == 0
        options: Any = {"total": samples, "initial": samples - missing, "unit": "sample"}
        with (
            tqdm(desc="Sketching", disable=not is_shown, **options) as bar,
            state.sketching_batches(loss) as sketching,
            Writer(shards) as writer,
        ):
            done, pieces = 0, sketched(state, sketching, batches)
            for rows, piece in zip(_batches(share, batch_size), pieces, strict=True):
                _check_count(rows, piece.shape[1])
                writer.add(rows.start, piece.transpose(0, 1))
                before, done = done, done + len(rows)
                # The other processes are taken to be as far as this one.
                bar.update(done * missing // own - before * missing // own)
        ranks.wait_for_all()
        ranks.first(lambda: finish(folder))
    return SketchStore(folder)


def _length(dataset: Any) -> int:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, IterableDataset):
        raise TypeError(
            "dataset must have a length and give a sample for each index, but is a "
            f"{type(dataset).__name__}"
        )
    return _checks.in_range("the length of dataset", len(dataset), 1, MAX_SAMPLES)


def _check_independent(state: State) -> None:
    with state.sharding.whole_parameters():
        for name, parameter in state.model.named_parameters():
            if _checks.is_distributed(parameter):
                raise TypeError(
                    f"{name} is sharded, and not by FSDP2 alone, so the processes cannot take "
                    "different samples"
                )


def _check_count(rows: range, sketches: int) -> None:
    if sketches != len(rows):
        raise ValueError(
            f"the batch of samples {rows.start} to {rows.stop - 1} must give {len(rows)} sketches, "
            f"but gave {sketches}: collate_fn must keep every sample, and loss should return one "
            "value for each"
        )


def _join(
    ranks: Ranks, folder: Path, own: Manifest, held: contextlib.ExitStack
) -> tuple[Shards, list[range]]:
    """The store that all ranks agree on, and the rows that it lacks."""
    first_folder, first = ranks.first(lambda: (folder, own))

    def check_alike() -> None:
        if differences := own.differences(first):
            raise ValueError(f"all processes must sketch as rank 0 does, but here {differences}")

    ranks.each(check_alike)
    store_id, gaps = ranks.first(lambda: begin(folder, own, held))

    def check_shared() -> None:
        if not (folder / NAME).exists() or Manifest.read(folder).id != store_id:
            raise ValueError(
                f"all processes must share one folder, but {folder} is not rank 0's {first_folder}"
            )

    ranks.each(check_shared)
    return Shards(folder, dataclasses.replace(own, id=store_id)), gaps


def _shares(gaps: list[range], processes: int, batch_size: int) -> list[list[range]]:
    length = batch_size * -(sum(map(len, gaps)) // -(processes * STRETCHES * batch_size))
    shares: list[list[range]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for stretch in _batches(gaps, length):
        least = loads.index(min(loads))
        shares[least].append(stretch)
        loads[least] += len(stretch)
    return shares


def _batches(stretches: list[range], size: int) -> Iterator[range]:
    for rows in stretches:
        yield from (rows[first : first + size] for first in range(0, len(rows), size))
