"""The loop over a data set that writes a store, on one process or many."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import os
import reprlib
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, SupportsIndex, TypeVar

import numpy
import torch
from torch import Tensor

from sjlt import _checks
from sjlt._integers import ceil_div
from sjlt.attribution._batch import tensors_of
from sjlt.attribution._dataset import checked_state, sketched
from sjlt.attribution._description import describe, device_name
from sjlt.attribution._engine.rounding import tolerance
from sjlt.attribution._job import alone, stale
from sjlt.attribution._job.batching import Batching, spread
from sjlt.attribution._job.comparison import Limits, Replayed, between_rounds, limits_for
from sjlt.attribution._job.samples import Loaded, ReorderedError, Samples, check_count, length_of
from sjlt.attribution._model import copy_to_host
from sjlt.attribution._notes import noting
from sjlt.attribution._randomness import preserved_randomness
from sjlt.attribution._ranks.group import Ranks
from sjlt.attribution._ranks.torch_private import sync_ddp_buffers
from sjlt.attribution._sketch_store import SketchStore
from sjlt.attribution._sketcher import GradientSketcher
from sjlt.attribution._sketching.batches import BatchSketcher, UncheckedSketchesError
from sjlt.attribution._state import State
from sjlt.attribution._store import differences
from sjlt.attribution._store import folder as store_folder
from sjlt.attribution._store.files import local_path
from sjlt.attribution._store.manifest import DTYPES, NAME, Manifest
from sjlt.attribution._store.packed import FITTED_ROWS, STEPS, Quantizer, leading_directions
from sjlt.attribution._store.shards import RECORD, Array, Shards, cover
from sjlt.attribution._store.writer import Writer
from sjlt.attribution._weights import all_weights

T = TypeVar("T")

COMPARED_ROWS = 1024  # between processes

WRITES_TO_ITSELF = (
    "the model writes to {} as it runs, and {}. So a row depends on the samples before it. Stop "
    "those writes, as of a quantisation observer or a max_norm, and load the weights again. If "
    "only noise from a generator of your own moves the rows, give those buffers persistent=False"
)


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
    lengths: Sequence[int] | Tensor | None = None,
    max_tokens: SupportsIndex | None = None,
    bits: SupportsIndex | None = None,
) -> SketchStore:
    """Sketches a data set into a folder, so that row i is the sketch of `dataset[i]`.

    Run again, it checks that the stored rows still hold, and sketches only those that are missing.
    Once torch.distributed is initialised, all processes must call it, with a folder that they
    share. They then divide the rows.

    Args:
        sketcher: of the model that `loss` calls.
        dataset: anything with a length that can be indexed by row.
        loss: takes a batch, and returns a vector with each sample's loss.
        path: a folder that is new or empty, or that holds this store already.
        batch_size: the most samples in a batch, for each process.
        collate_fn: makes a batch from a list of samples, and keeps their order.
        dtype: of the stored numbers: float32, bfloat16 or float16.
        num_workers: the processes that load batches, as in a DataLoader.
        progress: show a progress bar.
        lengths: each sample's number of tokens. Samples of like length then share a batch.
        max_tokens: the most tokens in a batch, padding included.
        bits: store each number in 1, 2 or 4 bits. Rows are read back as float32.
    """
    state = checked_state(sketcher)
    folder = local_path(path)
    count = length_of(dataset)
    batching = Batching(count, batch_size, lengths, max_tokens)
    num_workers = _checks.in_range("num_workers", num_workers, 0)
    bits = checked_bits(bits, dtype, state)
    with Ranks() as ranks, contextlib.ExitStack() as held:
        if ranks.count > 1:
            _check_independent(state)
            sync_ddp_buffers(state.model)
        wanted = describe(state.model, state.plan, count, dtype, bits)
        held.enter_context(preserved_randomness(state.plan.devices))
        samples = Samples(dataset, collate_fn, num_workers, ranks.first(lambda: wanted.noise_seed))
        if ranks.count > 1:
            _check_alike(ranks, wanted, samples)
        wanted = dataclasses.replace(wanted, noise_seed=ranks.first(samples.seed_for_data))
        manifest, stored = _join(ranks, folder, wanted, held)
        samples.seed = manifest.noise_seed if manifest.format > 1 else None
        job = _Job(state, loss, samples, batching, Shards(folder, manifest))
        job.prepare(ranks, stored)
        if not stored:
            job.check_own_writes(ranks, wanted, job.try_twice)
        _, gaps = cover(stored, count)
        is_unfinished = manifest.shards != [[rows.start, rows.stop] for rows in stored]
        if is_unfinished:
            devices = ranks.each(lambda: wanted.device) if gaps else []
            ranks.first(lambda: store_folder.reopen(folder, job.shards.manifest, devices))
        if gaps:
            share = ranks.first(lambda: batching.shares(gaps, ranks.count))[ranks.rank]
            try:
                job.write(share, sum(map(len, gaps)), is_shown=progress and ranks.rank == 0)
            except UncheckedSketchesError as error:
                store_folder.distrust(folder, str(error))
                raise
            except ReorderedError as error:
                if sum(map(len, job.shards.present())) > stale.REPLAYED_ROWS:  # too many to check
                    store_folder.distrust(folder, str(error))
                raise
        ranks.wait_for_all()
        if is_unfinished:
            job.check_own_writes(ranks, wanted, job.try_stored_rows)
        ranks.first(lambda: store_folder.finish(folder))
    return SketchStore(folder)


@dataclasses.dataclass
class _Job:
    state: State
    loss: Callable[[Any], Tensor]
    samples: Samples
    batching: Batching
    shards: Shards

    def prepare(self, ranks: Ranks, stored: list[range]) -> None:
        """Checks the stored rows. For a new store it tries the batching, and fits any basis."""
        if stored:
            share = stored[ranks.rank :: ranks.count]
            found = ranks.each(lambda: stale.check_samples(self.shards, share, self.samples))
            doubtful = [row for rows in found for row in rows]
            self._on_first_rank(
                ranks, lambda sketching: self._sketch_check(sketching, stored).run(doubtful)
            )
            return
        if problem := self._on_first_rank(ranks, self._check_alone):
            warnings.warn(problem, stacklevel=3)
        if self.shards.manifest.bits:
            self.shards = Shards(self.shards.folder, self._on_first_rank(ranks, self._fit_basis))

    def check_own_writes(
        self, ranks: Ranks, at_start: Manifest, find_change: Callable[[BatchSketcher], str]
    ) -> None:
        """A model may write to its own tensors, such as a counter, unless that moves the rows."""
        before = all_weights(self.state.model)
        own = [
            name
            for name, checksum in at_start.weights.items()
            if before.checksums.get(name, checksum) != checksum
        ]
        changed = sorted({name for names in ranks.each(lambda: own) for name in names})
        if not changed:
            return
        folder = self.shards.folder
        if change := self._on_first_rank(ranks, find_change):
            problem = WRITES_TO_ITSELF.format(differences.listed(changed), change)
            if ranks.first(self.shards.present):
                ranks.first(lambda: store_folder.distrust(folder, problem))
            raise RuntimeError(problem)
        after = all_weights(self.state.model)
        rewritten = {}
        for name in changed:
            if name in after.rewritten:  # a table with a max_norm, whose last form is known
                continue
            has_settled = after.checksums[name] == before.checksums[name]
            rewritten[name] = after.checksums[name] if has_settled else ""
        manifest = ranks.first(lambda: store_folder.add_rewritten(folder, rewritten))
        self.shards = Shards(folder, manifest)

    def try_twice(self, sketching: BatchSketcher) -> str:
        """For a store with no rows, so that a long job does not fail only at its end."""
        all_batches = self.batching.batches([range(self.shards.manifest.samples)])
        count = ceil_div(stale.REPLAYED_ROWS, self.batching.size)
        batches = [rows for _, rows in itertools.islice(all_batches, count)]
        results = list(self._replay(sketching, batches + batches))
        comparison = between_rounds(results[: len(batches)], results[len(batches) :])
        return comparison.change(self._limits(sketching), self.shards.folder)

    def try_stored_rows(self, sketching: BatchSketcher) -> str:
        stored, _ = cover(self.shards.present(), self.shards.manifest.samples)
        return self._sketch_check(sketching, stored).find_change([], may_be_noisy=False)

    def write(self, share: list[range], missing: int, is_shown: bool) -> None:
        from tqdm.auto import tqdm  # in a notebook without widgets, importing it warns

        manifest = self.shards.manifest
        rows_in_share = sum(map(len, share))
        done = 0
        shown = 0
        quantizer = self.shards.quantizer(self.state.plan.devices[0])
        loader = self.samples.loader((rows for _, rows in self.batching.batches(share)), True)
        options: Any = {"total": manifest.samples, "initial": manifest.samples - missing}
        with (
            tqdm(desc="Sketching", disable=not is_shown, unit="sample", **options) as bar,
            self.state.sketching_batches(self.loss) as sketching,
            Writer(self.shards) as writer,
        ):
            results = self._sketched(sketching, loader, quantizer)
            for (window, rows), result in zip(self.batching.batches(share), results, strict=True):
                writer.add(window, rows, *result)
                done += len(rows)
                # The other processes are taken to be as far as this one.
                done_by_all = done * missing // rows_in_share
                bar.update(done_by_all - shown)
                shown = done_by_all

    def _on_first_rank(self, ranks: Ranks, work: Callable[[BatchSketcher], T]) -> T:
        def run() -> Any:
            with self.state.sketching_batches(self.loss) as sketching:  # FSDP2 needs them all
                return None if ranks.rank else work(sketching)

        result: T = ranks.each(run)[0]
        return result

    def _sketch_check(self, sketching: BatchSketcher, stored: list[range]) -> stale.SketchCheck:
        replay = functools.partial(self._replay, sketching)
        limits = functools.partial(self._limits, sketching)
        return stale.SketchCheck(self.shards, stored, self.samples, self.batching, replay, limits)

    def _replay(
        self, sketching: BatchSketcher, batches: list[list[int]]
    ) -> Generator[Replayed, None, None]:
        for loaded in self.samples.loader(batches, True, in_turn=True):
            ((sketches, records),) = self._sketched(sketching, [loaded], None)
            norms = torch.linalg.vector_norm(sketches, dim=(1, 2), dtype=torch.float64)
            yield Replayed(loaded.rows, records, norms.numpy())

    def _limits(self, sketching: BatchSketcher) -> Limits:
        manifest = self.shards.manifest
        is_same_device = manifest.device == device_name(self.state.plan.devices[0])
        return limits_for(manifest, tolerance(sketching.dtypes), is_same_device)

    def _check_alone(self, sketching: BatchSketcher) -> str:
        count = self.shards.manifest.samples
        if min(count, self.batching.size) == 1:
            return ""
        devices = self.state.plan.devices
        return alone.check_data_set(self.samples, count, sketching.sketch_first, devices)

    def _fit_basis(self, sketching: BatchSketcher) -> Manifest:
        batches = self.batching.split(spread(self.shards.manifest.samples, FITTED_ROWS))
        results = self._sketched(sketching, self.samples.loader(batches, True), None)
        rows = torch.cat([sketches[:, 0].clone() for sketches, _ in results])
        rows = rows.to(self.state.plan.devices[0])
        basis = leading_directions(rows, self.shards.manifest.directions).cpu()
        return store_folder.add_basis(self.shards, basis)

    def _sketched(
        self, sketching: BatchSketcher, batches: Iterable[Loaded], quantizer: Quantizer | None
    ) -> Iterator[tuple[Tensor, Array]]:
        """Each batch's (samples, layers, k) sketches or packed rows, and its records."""
        started: collections.deque[tuple[Array, Callable[[], Tensor]]] = collections.deque()

        def sketch(loaded: Loaded) -> Tensor:
            self.samples.reseed("loss", loaded.rows[0], self.state.plan.devices)
            sketches = self._sketch(sketching, loaded).transpose(0, 1)
            check_count(loaded.rows, len(sketches))
            records = numpy.empty(len(sketches), RECORD)
            records["digest"] = loaded.digests
            records["outline"] = loaded.outlines
            records["batch"] = loaded.rows[0]
            started.append((records, copy_to_host(stale.sums_of(sketches))))
            return quantizer.pack(sketches[:, 0])[:, None] if quantizer else sketches

        for sketches in sketched(self.state, sketch, batches):
            records, sums = started.popleft()
            records["sums"] = sums().numpy()
            yield sketches, records

    def _sketch(self, sketching: BatchSketcher, loaded: Loaded) -> Tensor:
        """(layers, samples, k). Many losses fail on a batch with no text of several tokens."""
        is_empty = _is_empty(loaded.batch, self.batching.are_empty(loaded.rows))
        try:
            return sketching.sketch(loaded.batch)
        except (UncheckedSketchesError, torch.OutOfMemoryError):
            raise
        except Exception:
            longer = self.batching.longer_sample(loaded.rows)
            if not is_empty and longer is None:
                shown_rows = reprlib.repr(loaded.rows)
                with noting(f"sjlt was sketching the batch with the samples {shown_rows}"):
                    raise
        if is_empty or longer is None:
            layers, k = self.shards.manifest.row_shape
            device = self.state.plan.devices[0]
            return torch.zeros(layers, len(loaded.rows), k, dtype=torch.float32, device=device)
        (padded,) = self.samples.loader([[*loaded.rows, longer]], True, in_turn=True)
        self.samples.reseed("loss", loaded.rows[0], self.state.plan.devices)
        return self._sketch(sketching, padded)[:, :-1]


def _is_empty(batch: Any, has_no_tokens: bool) -> bool:
    """`has_no_tokens` is what `lengths` says, which the batch must not contradict."""
    are_empty = [not tensor.numel() for tensor in tensors_of(batch)]
    if has_no_tokens:
        return any(are_empty) or not are_empty  # the loss may make the tensors itself
    return any(are_empty) and all(are_empty)


def checked_bits(bits: SupportsIndex | None, dtype: torch.dtype, state: State) -> int | None:
    if dtype not in DTYPES.values():
        raise TypeError(f"dtype must be torch.float32, bfloat16 or float16, but is {dtype!r}")
    if bits is None:
        return None
    bits = _checks.integer("bits", bits)
    if bits not in STEPS:
        raise ValueError(f"bits must be 1, 2, 4 or None, but is {bits}. For 16, pass a dtype")
    if dtype != torch.float32:
        raise ValueError(f"pass bits or dtype, but not both: they are {bits} and {dtype}")
    if state.plan.settings.per_layer:
        raise ValueError("bits is for whole sketches, but the sketcher has per_layer=True")
    return bits


def _check_independent(state: State) -> None:
    with state.sharding.whole_parameters():
        for name, parameter in state.model.named_parameters():
            if _checks.is_distributed(parameter):
                raise TypeError(
                    f"{name} is sharded, and not by FSDP2 alone, so the processes cannot take "
                    "different samples"
                )


def _check_alike(ranks: Ranks, manifest: Manifest, samples: Samples) -> None:
    rows = spread(manifest.samples, COMPARED_ROWS)[:, None].tolist()
    loaded: list[Loaded] = []
    ranks.each(lambda: loaded.extend(samples.loader(rows, False)))
    first_manifest = ranks.first(lambda: manifest)
    digests = ranks.first(lambda: [(each.digests, each.outlines) for each in loaded])

    def check() -> None:
        found = manifest.differences(first_manifest)
        if found:
            raise ValueError(f"all processes must sketch as rank 0 does, but here {found}")
        for each, wanted in zip(loaded, digests, strict=True):
            row = samples.first_change(each, *wanted)
            if row is not None:
                raise ValueError(
                    "all processes must hold the same samples in the same order, but here sample "
                    f"{row} is not rank 0's"
                )

    ranks.each(check)


def _join(
    ranks: Ranks, folder: Path, wanted: Manifest, held: contextlib.ExitStack
) -> tuple[Manifest, list[range]]:
    """The store that all ranks share, and its shards."""
    manifest, stored = ranks.first(lambda: store_folder.begin(folder, wanted, held))
    first_folder = ranks.first(lambda: folder)

    def check_shared() -> None:
        if not (folder / NAME).exists() or Manifest.read(folder).id != manifest.id:
            raise ValueError(
                f"all processes must share one folder, but {folder} is not rank 0's {first_folder}"
            )

    ranks.each(check_shared)
    return manifest, stored
