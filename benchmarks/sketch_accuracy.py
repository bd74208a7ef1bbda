"""The accuracy of each sketching method on distilgpt2: python -m benchmarks.sketch_accuracy

"cosines" compares the cosines between sketches with those between the gradients themselves, which
take 10 GB in a temporary folder. "facts" runs the task of examples/language_model.py, with the same
count of stored numbers for every method. It includes bergson if that is installed.
"""

import argparse
import functools
import importlib.util
import tempfile
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from benchmarks.workloads.attribution_peers import training_only
from examples import language_model as task
from sjlt.attribution import GradientSketcher, scores, sketch_dataset

METHODS = ("exact", "twosided", "factgrass")
K, TEXTS, TOKENS = 4096, 30, 24
SIDES = (1, 2, 4)  # bergson stores side² numbers for each linear layer, which sets the sizes
NUMBERS_PER_PIECE = 2**20


def sketch(model: Any, batches: list[task.Batch], k: int, seed: int, method: str) -> Tensor:
    loss = functools.partial(task.losses, model)
    with GradientSketcher(model, k, seed=seed, method=method, rescale=True) as sketcher:
        return sketch_dataset(sketcher, batches, loss, progress=False)


def summary(values: Iterable[float], digits: int) -> str:
    """The mean over seeds, and its standard error."""
    each = torch.tensor(list(values), dtype=torch.float64)
    error = f" ± {each.std() / len(each) ** 0.5:.{digits}f}" if len(each) > 1 else ""
    return f"{each.mean():.{digits}f}{error}"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def real_texts(tokenizer: Any) -> Tensor:
    """The starts of evenly spaced paragraphs of prose in Python's language reference."""
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    prose = sorted(
        each
        for each in paragraphs
        if len(each.split()) >= TOKENS and sum(map(str.isalpha, each)) > 0.75 * len(each)
    )
    chosen = prose[:: len(prose) // TEXTS][:TEXTS]
    return tokenizer(chosen, truncation=True, max_length=TOKENS, return_tensors="pt")["input_ids"]


def true_cosines(model: Any, ids: Tensor) -> Tensor:
    """From one plain backward pass for each text."""
    parameters = list(model.parameters())
    gram = torch.zeros(len(ids), len(ids), dtype=torch.float64)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(len(ids))]
        for path, text in zip(paths, ids.to(model.device).split(1), strict=True):
            gradients = torch.autograd.grad(model(text, labels=text).loss, parameters)
            torch.cat([each.flatten() for each in gradients]).float().cpu().numpy().tofile(path)
        for first in range(0, sum(each.numel() for each in parameters), NUMBERS_PER_PIECE):
            rows = [np.fromfile(path, "f4", NUMBERS_PER_PIECE, offset=4 * first) for path in paths]
            piece = torch.from_numpy(np.stack(rows)).double()
            gram += piece @ piece.T
    norms = gram.diagonal().sqrt()
    return gram / norms.outer(norms)


def cosines(seeds: range) -> None:
    model, tokenizer = task.load(task.MODEL)
    ids = real_texts(tokenizer)
    batches = [{"ids": each, "labels": each} for each in ids.split(10)]
    truth = true_cosines(model, ids)
    pairs = torch.ones_like(truth, dtype=torch.bool).triu(1)

    def error(seed: int, method: str) -> float:
        sketches = sketch(model, batches, K, seed, method)
        return float((scores(sketches, sketches, "cosine") - truth)[pairs].square().mean().sqrt())

    title = (
        f"Cosines between {TEXTS} texts of {TOKENS} tokens, at k = {K}, over {len(seeds)} seeds. "
        f"The true ones have a root mean square of {truth[pairs].square().mean().sqrt():.4f}."
    )
    header(title, "Method", "Root-mean-square error", "Times exact", "Best seed", "Worst seed")
    errors = {}
    for method in METHODS:
        own = errors[method] = [error(seed, method) for seed in seeds]
        ratio = sum(own) / sum(errors["exact"])
        row(method, summary(own, 4), f"{ratio:.2f}", f"{min(own):.4f}", f"{max(own):.4f}")


def bergson_sketch(model: Any, batches: list[task.Batch], side: int, seed: int) -> Tensor:
    """Its default projection, of the weights of the blocks' linear layers."""
    from bergson import GradientCollector, GradientProcessor, IndexConfig

    pieces = []
    with training_only(model, model.get_input_embeddings()):
        collector = GradientCollector(
            model=model.base_model,
            cfg=IndexConfig(run_path="unused", projection_dim=side),
            processor=GradientProcessor(projection_dim=side, projection_seed=seed),
            data=[None],
            skip_index=True,
        )
        for batch in batches:
            with collector.with_batch(None):
                task.losses(model, batch).sum().backward()
            layers = sorted(collector.mod_grads.items())
            pieces.append(torch.cat([each.flatten(1).float().cpu() for _, each in layers], 1))
            collector.mod_grads.clear()
    return torch.cat(pieces)


def ranks(queries: Tensor, train: Tensor, sources: list[int]) -> Tensor:
    """Of each query's source, by cosine. A tie counts against it."""
    each = scores(queries, train, "cosine")
    return (each >= each[range(len(each)), sources][:, None]).sum(1)


def reordered(fact: str) -> str:
    """A harder prompt than the example's, which repeats its source word for word."""
    _, subject, _, planet, *verb, _ = fact.split()
    return f"On the planet {planet}, the {subject} {' '.join(verb)}"


def facts(seeds: range) -> None:
    model, tokenizer = task.load(task.MODEL)
    texts = task.made_up_facts()
    task.fine_tune(model, tokenizer, texts)
    batches, sources = task.batches(tokenizer, texts), {}
    for prompt in (task.prefixed, reordered):
        predictions = [task.continued(model, tokenizer, prompt(text)) for text in texts]
        own = sources[prompt.__name__] = task.recalled(texts, predictions)
        batches += task.batches(tokenizer, [predictions[index] for index in own])
    counts = [len(texts), *map(len, sources.values())]
    linears = [each for each in model.modules() if isinstance(each, Conv1D)]

    def report(name: str, k: int, runs: Iterable[Tensor]) -> None:
        sketches = torch.stack(list(runs))
        assert sketches.shape[2] == k and sketches.isfinite().all()
        train, *groups = sketches.split(counts, 1)
        cells = []
        for queries, own in zip(groups, sources.values(), strict=True):
            found = [ranks(*pair, own) for pair in zip(queries, train, strict=True)]
            cells.append(summary((int((each == 1).sum()) for each in found), 1))
            cells.append(summary((float((1 / each).mean()) for each in found), 3))
        row(k, name, *cells)

    columns = ["Numbers a sample", "Method"]
    for name, own in sources.items():
        columns += [f"First, of {len(own)} {name}", "Mean reciprocal rank"]
    header(f"The source's rank among {len(texts)} texts, over {len(seeds)} seeds.", *columns)
    for side in SIDES:
        k = len(linears) * side**2
        for method in METHODS:
            report(method, k, (sketch(model, batches, k, seed, method) for seed in seeds))
        with training_only(model):  # tells the projection's effect from that of the parameters
            for linear in linears:
                linear.weight.requires_grad_(True)
            runs = (sketch(model, batches, k, seed, "twosided") for seed in seeds)
            report("twosided, linear weights only", k, runs)
        if importlib.util.find_spec("bergson"):
            report("bergson", k, (bergson_sketch(model, batches, side, seed) for seed in seeds))


def main() -> None:
    measurements = {"cosines": cosines, "facts": facts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=measurements)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    for name in [arguments.only] if arguments.only else measurements:
        measurements[name](range(arguments.seeds))


if __name__ == "__main__":
    main()
