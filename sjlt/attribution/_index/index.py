"""`Index`: builds a folder from a model and its data, and answers questions from it."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, SupportsIndex, TypeVar

import torch
from torch import Tensor, nn

from sjlt import _checks
from sjlt.attribution._curvature import Curvature
from sjlt.attribution._dataset import sketch_dataset
from sjlt.attribution._description import check_comparable, origin_of, origin_of_store
from sjlt.attribution._engine.forward import Loss
from sjlt.attribution._explain import explain
from sjlt.attribution._explanation import Explanation
from sjlt.attribution._index import building, queries
from sjlt.attribution._index.data import Collate, Data
from sjlt.attribution._index.fitting import scoring_device
from sjlt.attribution._index.folder import Folder
from sjlt.attribution._index.opening import check_unchanged, reopened_sketcher
from sjlt.attribution._notes import noting
from sjlt.attribution._scores import scores, self_scores
from sjlt.attribution._sketch_store import Rows, SketchStore, reader_of
from sjlt.attribution._sketcher import internals
from sjlt.attribution._store.files import local_path

MAX_QUERY_NUMBERS = 2**28  # in the sketches that are held at once

T = TypeVar("T")


class Index:
    """Finds the training samples behind a model's predictions. `Index.build` makes its folder.

    Args:
        path: the folder, which may have moved.
        model: with the weights, dtypes and trainable parameters that the index was built with.
        loss: takes a batch, and returns a vector with each sample's loss.
        collate_fn: makes a batch from a list of samples, and keeps their order. It is required if
            the index was built with one.
        batch_size: the most queries in a batch. By default it follows that of `build`.

    Attributes:
        store: the sketches of the training samples.
        sketcher: what made them.
        curvature: H, for scores by influence.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: nn.Module,
        loss: Loss,
        *,
        collate_fn: Collate | None = None,
        batch_size: SupportsIndex | None = None,
    ) -> None:
        _check_arguments(model, loss=loss)
        self.path = local_path(path)
        folder = Folder(self.path)
        contents = folder.read_contents()
        if batch_size is None:
            batch_size = contents.batch_size
        self._batch_size = _checks.in_range("batch_size", batch_size, 1)
        self._loss = loss
        self._collate_fn = collate_fn

        manifest = folder.manifest_of_rows()
        if manifest is None or manifest.shards is None or manifest.id != contents.store:
            raise ValueError(
                f"{self.path} is incomplete: wait for its job, or run Index.build again"
            )
        if contents.has_collate_fn and collate_fn is None:
            raise ValueError(
                f"{self.path} was built with a collate_fn, so pass that to Index too. Without it, "
                "the queries would be prepared otherwise than the samples were"
            )
        self._files = SketchStore(folder.store)
        self.store = self._files
        self._held_for: torch.device | None = None  # where holding the store was last tried
        self.sketcher = reopened_sketcher(folder, model, manifest)
        self.curvature = Curvature.load(folder.curvature)
        check_comparable("curvature", self.curvature.origin, origin_of_store(manifest))

    @classmethod
    def build(
        cls,
        path: str | os.PathLike[str],
        model: nn.Module,
        dataset: Any,
        loss: Loss,
        *,
        batch_size: SupportsIndex,
        curvature_loss: Loss | None = None,
        curvature_rows: SupportsIndex = 16_384,
        proj_dim: SupportsIndex | None = None,
        bits: SupportsIndex | Literal["auto"] | None = "auto",
        seed: SupportsIndex = 0,
        collate_fn: Collate | None = None,
        dtype: torch.dtype = torch.float32,
        num_workers: SupportsIndex = 0,
        progress: bool = True,
        lengths: Sequence[int] | Tensor | None = None,
        max_tokens: SupportsIndex | None = None,
    ) -> "Index":
        """Balances the layers, sketches the data set and fits H, all into one folder.

        Run again, it checks what the folder holds, and does only what is missing. Once
        torch.distributed is initialised, all processes must call it, and they divide the work.
        The arguments that are not listed here are those of `sketch_to_store`.

        Args:
            path: a folder that is new or empty, or that holds this index already.
            model: the trained model, in eval mode. Its trainable parameters count.
            curvature_loss: the loss whose gradients H is made from, by default `loss`. Scores are
                best with labels that the model draws itself.
            curvature_rows: the most sketches for H. A random loss goes over the data again until it
                has as many.
            proj_dim: k, the size of a sketch. It is 262,144, or less for a small model.
            bits: for each number. "auto" takes 1 at that size, and more for a smaller k.
            seed: it fixes the projection, and the random numbers for the factors and H.
        """
        if curvature_loss is None:
            curvature_loss = loss
        _check_arguments(model, loss=loss, curvature_loss=curvature_loss)
        data = Data(dataset, batch_size, collate_fn, num_workers, lengths, max_tokens)
        options = building.Options(
            curvature_loss, curvature_rows, proj_dim, bits, dtype, seed, progress
        )
        building.build(Folder(local_path(path)), model, data, loss, options)
        return cls(path, model, loss, collate_fn=collate_fn, batch_size=data.safe_batch_size)

    def __len__(self) -> int:
        return len(self.store)

    def __repr__(self) -> str:
        manifest = reader_of(self.store).manifest
        return (
            f"Index({str(self.path)!r}, rows={len(self)}, proj_dim={self.sketcher.proj_dim}, "
            f"bits={manifest.bits}, curvature_rows={self.curvature.spectra.samples})"
        )

    def search(
        self,
        samples: Any,
        top: SupportsIndex = 10,
        *,
        kind: str = "influence",
        largest: bool = True,
        rows: Rows | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Finds the training samples with the highest scores for each of these samples.

        Args:
            samples: a sequence of samples, of the kind that the data set holds.
            top, kind, largest, rows: as for `SketchStore.search`.

        Returns:
            On the CPU, the scores and the rows of the data set. Each is (samples, top), with the
            best first.
        """
        curvature = self.curvature if kind == "influence" else None

        def search(sketches: Tensor) -> tuple[Tensor, Tensor]:
            options: Any = {"largest": largest, "rows": rows, "curvature": curvature}
            return self.store.search(sketches, top, kind, device=self._device, **options)

        values, numbers = zip(*self._for_each_block(samples, search), strict=True)
        return torch.cat(values).cpu(), torch.cat(numbers).cpu()

    def scores(self, samples: Any) -> Tensor:
        """The influence of each training sample on each of these, as (samples, rows) on the CPU."""

        def score(sketches: Tensor) -> Tensor:
            on_device = sketches.to(self._device)
            return scores(on_device, self.store, "influence", curvature=self.curvature).cpu()

        return torch.cat(list(self._for_each_block(samples, score)))

    def self_scores(self) -> Tensor:
        """Each training sample's influence on itself. Mislabelled ones tend to have high scores."""

        def score() -> Tensor:
            return self_scores(self.store, curvature=self.curvature, device=self._device)

        return self._with_enough_memory(score).cpu()

    def explain(self, query: Any, sample: Any) -> Explanation:
        """Splits the influence of `sample` on `query` among its layers and positions.

        Each is one sample, of the kind that the data set holds. Neither need be in it.
        """

        @torch.inference_mode(False)  # whose batch could not be saved for the backward pass
        def work() -> Explanation:
            sketch = self._sketches([query], range(1), queries.EXPLAIN_NOTE)
            spectrum = self.curvature.spectra.layers[""]
            spectrum.move_to(self._device)
            direction = spectrum.solver(None, self._device)(sketch.to(self._device).double())
            with noting(queries.EXPLAIN_NOTE):
                (batch,) = queries.batches_of([sample], range(1), 1, self._collate_fn)
                return explain(self.sketcher, direction[0], batch, self._loss)

        return self._with_enough_memory(work)

    @property
    def _device(self) -> torch.device:
        return scoring_device(internals(self.sketcher))

    def _sketches(self, samples: Any, rows: range, note: str) -> Tensor:
        batches = queries.batches_of(samples, rows, self._batch_size, self._collate_fn)
        with noting(note):
            sketches: Tensor = sketch_dataset(self.sketcher, batches, self._loss, progress=False)
        queries.check_sketch_count(len(rows), len(sketches))
        check_unchanged(self.path, origin_of(sketches), reader_of(self._files).manifest)
        return sketches

    def _for_each_block(self, samples: Any, use: Callable[[Tensor], T]) -> Iterator[T]:
        """`use` gets the sketches of as many samples as may be held at once."""
        samples = queries.as_sequence(samples)
        size = max(1, MAX_QUERY_NUMBERS // self.sketcher.proj_dim)

        def work(rows: range) -> T:
            sketches = self._sketches(samples, rows, queries.SEARCH_NOTE)
            self._hold_store()
            return use(sketches)

        for first in range(0, len(samples), size):
            rows = range(len(samples))[first : first + size]
            yield self._with_enough_memory(functools.partial(work, rows))

    def _hold_store(self) -> None:
        device = self._device
        if device == self._held_for:
            return
        self._held_for = device
        self.store = self._files
        with contextlib.suppress(MemoryError):
            self.store = self._files.to(device)

    def _with_enough_memory(self, work: Callable[[], T]) -> T:
        """A store that fits may leave no room for the model's work. Then its files must serve."""
        try:
            return work()
        except torch.OutOfMemoryError:
            if self.store is self._files:
                raise
        self.store = self._files  # outside the `except`, whose traceback holds the memory
        return work()


def _check_arguments(model: Any, **losses: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
    for name, loss in losses.items():
        if not callable(loss):
            raise TypeError(f"{name} must be a function of a batch, but is {type(loss).__name__}")
