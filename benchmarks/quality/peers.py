"""The peers' scores: BM25, bergson 2.5.1, and EK-FAC by kronfluence 1.0.1."""

import importlib.util
import tempfile
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from benchmarks.quality.recipes import Result, with_dampings
from benchmarks.quality.tasks import DEVICE, Language, Task
from benchmarks.workloads.attribution_peers import bergson


def bm25(task: Task) -> Result:
    """With k₁ = 1.5. All texts have the same length."""
    words = int(max(task.train.max(), task.queries.max())) + 1
    queries, train = (
        torch.zeros(len(ids), words).scatter_add_(1, ids, torch.ones(ids.shape)).to(DEVICE)
        for ids in (task.queries, task.train)
    )
    rarity = ((len(train) + 1) / ((train > 0).sum(0) + 0.5)).log()
    return "BM25", 0, 0, queries * rarity @ (2.5 * train / (train + 1.5)).T


def of_bergson(task: Task, side: int) -> Iterator[Result]:
    """Its sketches of the blocks' linear layers in 16 bits, scored with an H for each layer."""
    with bergson(task.model, task.losses, side=side) as step:

        def sketches(rows: Tensor) -> dict[str, Tensor]:
            parts = [step(batch) for batch in rows.split(task.batch_size)]
            return {a: torch.cat([x[a].flatten(1) for x in parts]).bfloat16() for a in parts[0]}

        queries, train = sketches(task.queries), sketches(task.train)
    yield from with_dampings("bergson", side**2, 2 * side**2 * len(train), queries, train)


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
            "scores", "factors", list(task.queries), train, size, size, score_args=options
        )
        return "EK-FAC", 0, 0, analyzer.load_pairwise_scores("scores")["all_modules"]


def installed_peers(task: Task) -> Iterator[Result]:
    if isinstance(task, Language):
        yield bm25(task)
        for side in (16, 32, 64) if importlib.util.find_spec("bergson") else ():
            yield from of_bergson(task, side)
    if importlib.util.find_spec("kronfluence"):
        yield ekfac(task)
