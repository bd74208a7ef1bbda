"""Measures the linear datamodeling score (LDS) of sjlt's recipes, and of the peers installed.

A query's LDS is the rank correlation, over random halves of the training set, between the sum of
a half's scores and how low the query's loss is after training on that half.
"""

import argparse
import itertools
import json
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.quality import tasks
from benchmarks.quality.peers import installed_peers
from benchmarks.quality.recipes import all_recipes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("task", choices=["language", "digits", "letters"])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a file of articles, for language and letters")
    parser.add_argument("--split", type=int, default=0, help="chooses the queries")
    parser.add_argument("--halves", type=int, default=48, help="the models to retrain")
    parser.add_argument("--truth", type=Path, help="keeps their losses for later runs")
    parser.add_argument("--json", type=Path, help="also save the measurements here")
    arguments = parser.parse_args()
    if arguments.task != "digits" and not (arguments.text and arguments.text.is_file()):
        parser.error(f"the task {arguments.task} needs a file for --text")
    if arguments.halves < 2:
        parser.error("--halves must be at least 2")
    return arguments


def make_task(arguments: argparse.Namespace) -> tasks.Task:
    if arguments.task == "language":
        return tasks.Language(arguments.model, arguments.text, arguments.split)
    if arguments.task == "letters":
        return tasks.Letters(arguments.text, arguments.split)
    return tasks.Digits(arguments.split)


def true_losses(arguments: argparse.Namespace) -> Tensor:
    """(halves, queries)."""
    key = [str(vars(arguments)[name]) for name in ("task", "model", "text", "split", "halves")]
    if arguments.truth and arguments.truth.exists():
        saved_key, losses = torch.load(arguments.truth)
        if saved_key != key:
            raise SystemExit(f"{arguments.truth} is for {saved_key}, and not for {key}")
        return losses
    task = make_task(arguments)
    losses = torch.stack([task.losses_after(number) for number in range(arguments.halves)])
    if arguments.truth:
        torch.save((key, losses), arguments.truth)
    return losses


def lds(predicted: Tensor, losses: Tensor) -> float:
    ranks = (each.argsort(0).argsort(0) - (len(each) - 1) / 2 for each in (predicted, -losses))
    return float(torch.cosine_similarity(*ranks, dim=0).mean())


def main() -> None:
    arguments = parse_arguments()
    task = make_task(arguments)
    checkpoints = task.fit(torch.arange(len(task.train)), seed=0)
    halves = torch.zeros(arguments.halves, len(task.train), dtype=torch.float64)
    for number, row in enumerate(halves):
        row[task.half(number)] = 1
    torch.manual_seed(0)
    recipes = all_recipes(task, checkpoints, arguments.task == "language")
    predictions = [
        (name, k, size, halves @ found.cpu().double().T)
        for name, k, size, found in itertools.chain(recipes, installed_peers(task))
    ]
    losses = true_losses(arguments)
    results = [
        {"name": name, "k": k, "bytes": round(size), "lds": round(lds(predicted, losses), 4)}
        for name, k, size, predicted in predictions
    ]
    device = torch.cuda.get_device_name() if tasks.DEVICE == "cuda" else "CPU"
    about = {"samples": len(task.train), "queries": len(task.queries), "halves": len(halves)}
    if arguments.json:
        arguments.json.write_text(
            json.dumps({**about, "device": device, "results": results}) + "\n"
        )
    print(f"{about}, on {device}\n\n| Scores | k | KB a sample | LDS | At the best damping |")
    print("| --- | --- | --- | --- | --- |")
    for each in (each for each in results if "@" not in each["name"]):
        alike = (x for x in results if x["k"] == each["k"])
        tried = [x["lds"] for x in alike if x["name"].startswith(f"{each['name']} @")]
        cells = each["name"], each["k"], f"{each['bytes'] / 1024:.1f}", f"{each['lds']:.3f}"
        print("|", *(f"{cell} |" for cell in (*cells, f"{max(tried):.3f}" if tried else "")))


if __name__ == "__main__":
    main()
