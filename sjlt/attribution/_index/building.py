"""The stages of an index: the factors, then the store, then H.

The store checks on each run that the weights, the samples and the loss are still those of its
rows. So H, which comes after it, need only be tied to the store and to its own loss.
"""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import nn

from sjlt import _checks
from sjlt.attribution._dataset import checked_state
from sjlt.attribution._description import named_shapes
from sjlt.attribution._engine.forward import Loss
from sjlt.attribution._index import defaults
from sjlt.attribution._index.balance import measure_factors
from sjlt.attribution._index.data import Data
from sjlt.attribution._index.fitting import ensure_curvature
from sjlt.attribution._index.folder import Folder
from sjlt.attribution._index.opening import make_sketcher, model_differences
from sjlt.attribution._index.probing import probe_loss
from sjlt.attribution._index.stage import Job
from sjlt.attribution._index.stamps import digest
from sjlt.attribution._methods.factors import Factor
from sjlt.attribution._model import trainable
from sjlt.attribution._notes import noting
from sjlt.attribution._randomness import preserved_randomness
from sjlt.attribution._ranks.group import Ranks
from sjlt.attribution._ranks.torch_private import sync_ddp_buffers
from sjlt.attribution._sketch_store import reader_of
from sjlt.attribution._sketcher import internals
from sjlt.attribution._state import State
from sjlt.attribution._to_store import checked_bits, sketch_to_store
from sjlt.attribution._weights import all_weights

MAX_CURVATURE_ROWS = 2**24


class Options(NamedTuple):
    """As the user gave them."""

    curvature_loss: Loss
    curvature_rows: Any
    proj_dim: Any
    bits: Any
    dtype: torch.dtype
    seed: Any
    progress: bool


@torch.inference_mode(False)  # whose tensors the stages could not add to
def build(folder: Folder, model: nn.Module, data: Data, loss: Loss, options: Options) -> None:
    curvature_rows = _checks.in_range(
        "curvature_rows", options.curvature_rows, 1, MAX_CURVATURE_ROWS
    )
    seed = _checks.signed_seed(options.seed)
    k, c = _matrix_sizes(model, options.proj_dim)
    # Its warning of lost checkpoints must come before the passes that would run out of memory.
    unbalanced = checked_state(make_sketcher(model, k, c, seed, None))
    bits = options.bits
    if bits == "auto":
        bits = defaults.bits(k) if options.dtype == torch.float32 else None
    bits = checked_bits(bits, options.dtype, unbalanced)

    with Ranks() as ranks, folder.building():
        job = Job(folder, data, ranks, int(digest(seed % 2**64)[:8], 16), options.progress)
        ranks.first(folder.check_usable)
        if ranks.count > 1:
            sync_ddp_buffers(model)
        with preserved_randomness(unbalanced.plan.devices):
            # This comes first, so that a faulty loss does not show only after the long work.
            name = "loss" if options.curvature_loss is loss else "curvature_loss"
            with noting(f"sjlt was making a few batches, and trying {name}(batch) on them"):
                probed = probe_loss(job, unbalanced, options.curvature_loss, curvature_rows)
            factors = _ensure_factors(job, unbalanced, loss)
        sketcher = make_sketcher(model, k, c, seed, factors)
        store = sketch_to_store(
            sketcher,
            data.dataset,
            loss,
            folder.store,
            batch_size=data.batch_size,
            collate_fn=data.collate_fn,
            dtype=options.dtype,
            num_workers=data.num_workers,
            progress=options.progress,
            lengths=None if data.lengths is None else torch.from_numpy(data.lengths),
            max_tokens=data.max_tokens,
            bits=bits,
        )
        state = internals(sketcher)
        with preserved_randomness(state.plan.devices):
            manifest = reader_of(store).manifest
            ensure_curvature(job, state, probed, curvature_rows, manifest)


def _matrix_sizes(model: nn.Module, proj_dim: Any) -> tuple[int, int]:
    """k and c."""
    parameters = trainable(model).values()
    entries = sum(each.numel() for each in parameters if not nn.parameter.is_lazy(each))
    k = defaults.proj_dim(entries) if proj_dim is None else _checks.integer("proj_dim", proj_dim)
    return k, defaults.nonzeros_per_column(entries, k)


def _ensure_factors(job: Job, state: State, loss: Loss) -> list[Factor]:
    """Those that the store was begun with, or new ones."""
    folder = job.folder
    manifest = job.ranks.first(folder.manifest_of_rows)
    if manifest is not None:
        if found := max(job.ranks.each(lambda: model_differences(state.model, manifest))):
            raise ValueError(
                f"{folder.path} was built from another model, so it cannot be resumed. There, "
                f"{found}. Choose another folder, or delete this one"
            )
        return job.ranks.first(folder.read_factors)[1]

    checksums = dict(all_weights(state.model).checksums)
    key = digest(checksums, named_shapes(state.model), job.data.count, job.seed)

    def stored() -> list[Factor] | None:
        folder.lock()
        if not folder.store.exists():  # it may have been deleted for another loss or other data
            return None
        with contextlib.suppress(ValueError):  # no row depends on them yet
            stored_key, factors = folder.read_factors()
            return factors if stored_key == key else None
        return None

    factors = job.ranks.first(stored)
    if factors is not None:
        return factors
    measured = measure_factors(job, state, loss, key)

    def keep() -> None:
        folder.write_factors(key, measured)
        folder.forget_progress()

    job.ranks.first(keep)
    return measured
