"""The peers' scores: BM25, bergson 2.5.1, and EK-FAC by kronfluence 1.0.1."""

import functools
import importlib.util
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.quality.recipes import Result, batches_for_curvature
from benchmarks.quality.tasks import DEVICE, Language, Task
from benchmarks.workloads.attribution_peers import bergson

EKFAC = "EK-FAC"
DAMPINGS = 0.03, 0.1, 0.3, 1, 3, 10  # in means of H's eigenvalues
QUERY_BATCH = 32  # kronfluence holds six such batches of whole gradients


def bm25(task: Task) -> Result:
    """With k₁ = 1.5. All texts have the same length."""
    words = int(max(task.train.max(), task.queries.max())) + 1
    queries, train = (
        torch.zeros(len(ids), words).scatter_add_(1, ids, torch.ones(ids.shape)).to(DEVICE)
        for ids in (task.queries, task.train)
    )
    rarity = ((len(train) + 1) / ((train > 0).sum(0) + 0.5)).log()
    return Result("BM25", 0, 0, 0, [queries * rarity @ (2.5 * train / (train + 1.5)).T])


def of_bergson(task: Task, side: int) -> Result:
    """Its sketches of the blocks' linear layers in 16 bits, scored with an H for each layer.

    H comes from as many rows of sampled labels as an index takes, and the best damping counts.
    """

    def sketches(batches: tuple[Tensor, ...], sample: bool) -> dict[str, Tensor]:
        with bergson(task.model, functools.partial(task.losses, sample=sample), side=side) as step:
            parts: list[Any] = [step(batch) for batch in batches]
        return {name: torch.cat([part[name].flatten(1) for part in parts]) for name in parts[0]}

    queries = sketches(task.queries.split(task.batch_size), sample=False)
    train = sketches(task.train.split(task.batch_size), sample=False)
    sampled = sketches(batches_for_curvature(task), sample=True)
    k = side**2
    found = [0] * len(DAMPINGS)
    for name, rows in sampled.items():
        moments = rows.double().T @ rows.double()
        stored = train[name].bfloat16().double()
        for number, damping in enumerate(DAMPINGS):
            damped = moments + damping * moments.trace() / k * torch.eye(k, device=moments.device)
            solved = torch.cholesky_solve(queries[name].double().T, torch.linalg.cholesky(damped))
            found[number] += solved.T @ stored.T
    row_bytes = 2 * k * len(train)
    # Half of each symmetric H, in 16 bits.
    total_bytes = row_bytes * len(task.train) + k**2 * len(train)
    return Result("bergson", k, row_bytes, total_bytes, found)


def ekfac(task: Task) -> Result:
    """On the linear layers but for a language model's last, with no projection and no index.

    It leaves the model changed.
    """
    import kronfluence

    is_language, model = isinstance(task, Language), task.model
    for name, old in list(model.named_modules()):
        if type(old).__name__ == "Conv1D":  # GPT-2's linear layer
            new = nn.Linear(*old.weight.shape, device=DEVICE)
            new.load_state_dict({"weight": old.weight.T, "bias": old.bias})
            model.set_submodule(name, new)
    last = model.get_output_embeddings() if is_language else None
    names = [a for a, b in model.named_modules() if isinstance(b, nn.Linear) and b is not last]

    class Description(kronfluence.Task):
        def compute_train_loss(self, batch: Tensor, model: object, sample: bool = False) -> Tensor:
            return task.losses(batch, sample).sum()

        def compute_measurement(self, batch: Tensor, model: object) -> Tensor:
            return task.losses(batch).sum()

        def get_influence_tracked_modules(self) -> list[str]:
            return names

    half = torch.bfloat16 if is_language and DEVICE == "cuda" else None
    factors = kronfluence.FactorArguments(strategy="ekfac", amp_dtype=half)
    options = kronfluence.ScoreArguments(
        damping_factor=None,
        amp_dtype=half,
        score_dtype=half or torch.float32,
        per_sample_gradient_dtype=half or torch.float32,
        query_gradient_accumulation_steps=6,
    )
    train, size = list(task.train), task.batch_size
    with tempfile.TemporaryDirectory() as folder:
        prepared = kronfluence.prepare_model(model, Description())
        analyzer = kronfluence.Analyzer(
            "run", prepared, Description(), output_dir=folder, disable_tqdm=True
        )
        analyzer.fit_all_factors("factors", train, size, factor_args=factors)
        analyzer.compute_pairwise_scores(
            "scores",
            "factors",
            list(task.queries),
            train,
            QUERY_BATCH if is_language else size,
            size,
            score_args=options,
        )
        return Result(EKFAC, 0, 0, 0, [analyzer.load_pairwise_scores("scores")["all_modules"]])


def installed_peers(task: Task) -> Iterator[Result]:
    if isinstance(task, Language):
        yield bm25(task)
        for side in task.bergson_sides if importlib.util.find_spec("bergson") else ():
            yield of_bergson(task, side)
    if importlib.util.find_spec("kronfluence"):
        yield ekfac(task)
