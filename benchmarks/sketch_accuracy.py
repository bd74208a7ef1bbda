"""The accuracy of each sketching method on distilgpt2: python -m benchmarks.sketch_accuracy

It compares the cosines between sketches with those between the gradients themselves, which take
10 GB in a temporary folder.
"""

import argparse
import tempfile
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from sjlt.attribution import GradientSketcher, next_token_losses, scores, sketch_dataset

MODEL = "distilbert/distilgpt2"
METHODS = ("exact", "twosided", "factgrass")
K, TEXTS, TOKENS = 4096, 30, 24
NUMBERS_PER_PIECE = 2**20


def sketch(model: Any, batches: Iterable[Tensor], k: int, seed: int, method: str) -> Tensor:
    def loss(ids: Tensor) -> Tensor:
        return next_token_losses(model(ids.to(model.device), use_cache=False).logits, ids)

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
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    ids = real_texts(AutoTokenizer.from_pretrained(MODEL))
    batches = ids.split(10)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=11)
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    cosines(range(arguments.seeds))


if __name__ == "__main__":
    main()
