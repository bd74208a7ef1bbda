"""Measures how well sjlt's scores predict retraining, beside those of the peers installed."""

import argparse
import itertools
import json
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.quality import tasks
from benchmarks.quality.measure import Estimate, lds
from benchmarks.quality.peers import EKFAC, installed_peers
from benchmarks.quality.recipes import all_recipes

LANGUAGE_TASKS = {"language": tasks.Language, "short-texts": tasks.ShortTexts}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("task", choices=[*LANGUAGE_TASKS, "digits", "letters"])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--round-weights", action="store_true", help="to 4 bits, before training")
    parser.add_argument("--text", type=Path, help="a file of articles, for all tasks but digits")
    parser.add_argument("--split", type=int, default=0, help="chooses the queries")
    parser.add_argument("--halves", type=int, default=48, help="the models to retrain")
    parser.add_argument("--truth", type=Path, help="keeps their losses for later runs")
    parser.add_argument("--json", type=Path, help="also save the measurements here")
    arguments = parser.parse_args()
    if arguments.task != "digits" and not (arguments.text and arguments.text.is_file()):
        parser.error(f"the task {arguments.task} needs a file for --text")
    if arguments.halves < 3:
        parser.error("--halves must be at least 3")
    return arguments


def make_task(arguments: argparse.Namespace) -> tasks.Task:
    if arguments.task in LANGUAGE_TASKS:
        kind = LANGUAGE_TASKS[arguments.task]
        return kind(arguments.model, arguments.text, arguments.split, arguments.round_weights)
    if arguments.task == "letters":
        return tasks.Letters(arguments.text, arguments.split)
    return tasks.Digits(arguments.split)


def true_losses(task: tasks.Task, arguments: argparse.Namespace) -> Tensor:
    """(halves, queries)."""
    names = "task", "model", "round_weights", "text", "split"
    key = [str(vars(arguments)[name]) for name in names]
    losses = []
    if arguments.truth and arguments.truth.exists():
        saved_key, saved = torch.load(arguments.truth)
        if saved_key != key:
            raise SystemExit(f"{arguments.truth} is for {saved_key}, and not for {key}")
        losses = list(saved)
    for number in range(len(losses), arguments.halves):
        losses.append(task.losses_after(number))
        if arguments.truth:
            torch.save((key, torch.stack(losses)), arguments.truth)
    return torch.stack(losses[: arguments.halves])


def measure(task: tasks.Task, losses: Tensor) -> list[dict[str, Any]]:
    halves = torch.zeros(len(losses), len(task.train), dtype=torch.float64)
    for number, row in enumerate(halves):
        row[task.half(number)] = 1
    records = []
    estimates: list[Estimate] = []
    began = time.perf_counter()
    for result in itertools.chain(all_recipes(task), installed_peers(task)):
        tried = [lds(halves @ scores.cpu().double().T, losses) for scores in result.scores]
        estimate = max(tried, key=lambda each: each.value)
        print(
            f"{result.name}: {estimate.value:.3f}, {time.perf_counter() - began:.0f} s", flush=True
        )
        estimates.append(estimate)
        record = result._asdict()
        del record["scores"]
        records.append(record | rounded(estimate, "lds"))
    if records[-1]["name"] == EKFAC:
        for record, estimate in zip(records, estimates, strict=True):
            record |= rounded(estimate.over(estimates[-1]), "ratio")
    return records


def rounded(estimate: Estimate, name: str) -> dict[str, float]:
    return {name: round(estimate.value, 4), f"{name}_margin": round(estimate.margin(), 4)}


def print_table(records: list[dict[str, Any]]) -> None:
    print("| Scores | k | KB a sample | MB in all | LDS | ÷ EK-FAC's |")
    print("| --- | --- | --- | --- | --- | --- |")
    for each in records:
        sizes = f"{each['row_bytes'] / 1e3:.1f}", f"{each['total_bytes'] / 1e6:,.0f}"
        figures = [
            f"{each[name]:.3f} ± {each[f'{name}_margin']:.3f}" if name in each else ""
            for name in ("lds", "ratio")
        ]
        print("|", " | ".join([each["name"], f"{each['k']:,}", *sizes, *figures]), "|")


def main() -> None:
    arguments = parse_arguments()
    task = make_task(arguments)
    losses = true_losses(task, arguments)
    task.fit(torch.arange(len(task.train)), seed=0)
    torch.manual_seed(0)
    records = measure(task, losses)
    about = {
        "samples": len(task.train),
        "queries": len(task.queries),
        "halves": len(losses),
        "device": torch.cuda.get_device_name() if tasks.DEVICE == "cuda" else "CPU",
    }
    if arguments.json:
        arguments.json.write_text(json.dumps({**about, "results": records}) + "\n")
    print(f"\n{about}\n")
    print_table(records)


if __name__ == "__main__":
    main()
