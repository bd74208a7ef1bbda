"""Checks and times sjlt beside its peers, and prints time ÷ floor."""

import argparse
import json
import platform
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.legacy import legacy_seconds
from benchmarks.measure import SUITES, Record, measure
from benchmarks.report import LEGACY, report
from benchmarks.workloads import (
    awkward_lists,
    comparisons,
    explanations,
    few_tokens,
    gradients,
    index,
    least_squares,
    losses,
    model_kinds,
    model_sweep,
    models,
    scikit_learn,
    search,
    sparse,
    steps,
    store,
)
from sjlt import _C

SUITES_WITH_LEGACY = ("forward", "transpose", "small", "tables", "deterministic", "dattri")
COMPARISONS = {
    "lists": gradients.lists,
    "awkward-lists": awkward_lists.awkward_lists,
    "training": gradients.training,
    "llama": models.llamas,
    "compiled": models.compiled,
    "audit": models.long_job,
    "models": models.other_models,
    "kinds": model_kinds.model_kinds,
    "steps": steps.steps,
    "model-sweep": model_sweep.sweep,
    "explain": explanations.explanations,
    "few-tokens": few_tokens.plain_networks,
    "losses": losses.losses,
    "index": index.index_of_texts,
    "store": store.writing,
    "search": search.searching,
    "held": search.held_on_gpu,
    "sparse": sparse.sparse_input,
    "sampled": sparse.sampled_product,
    "lstsq": least_squares.least_squares,
    "lstsq-routes": least_squares.crossover,
    "cpu-explain": explanations.on_cpu,
    "cpu-store": store.resuming,
    "cpu-search": search.on_cpu,
    "cpu-sparse": sparse.sparse_input,
    "cpu-tall": sparse.tall_sketches,
    "cpu-convolutions": model_kinds.cpu_convolutions,
    "cpu-few-tokens": few_tokens.plain_networks,
    "cpu-losses": losses.losses,
    "cpu-lists": gradients.cpu_lists,
    "cpu-sklearn": scikit_learn.transformer,
    "cpu-lstsq": least_squares.least_squares,
    "cpu-lstsq-routes": least_squares.crossover,
}
STORE_SUITES = ("store", "search", "held", "cpu-store", "cpu-search")
EXPLANATION_SUITES = ("explain", "cpu-explain")
ALL_SUITES = [suite for suite in [*SUITES, *COMPARISONS] if suite != "fitting"]
GPU_SUITES = [suite for suite in ALL_SUITES if not suite.startswith("cpu")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="suite",
        help=f"any of {', '.join(ALL_SUITES)}; by default those for a GPU, or cpu without one",
    )
    parser.add_argument("--json", type=Path, help="also save the measurements here")
    parser.add_argument("--legacy", type=Path, help="a folder with sjlt 0.1.7 installed in it")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="CPU threads")
    parser.add_argument(
        "--simd", choices=_C._instruction_sets(), default=_C._instruction_sets()[-1]
    )
    parser.add_argument("--no-peers", action="store_true", help="time only sjlt and the floor")
    arguments = parser.parse_args()

    arguments.suites = arguments.suites or (GPU_SUITES if torch.cuda.is_available() else ["cpu"])
    for suite in arguments.suites:
        if suite not in ALL_SUITES:
            parser.error(f"there is no suite {suite!r}: choose from {', '.join(ALL_SUITES)}")
        if suite in GPU_SUITES and not torch.cuda.is_available():
            parser.error(f"the suite {suite!r} needs a GPU")
    if arguments.legacy and not (arguments.legacy / "sjlt").is_dir():
        parser.error(f"{arguments.legacy} holds no package sjlt")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    return arguments


def as_legacy(case: Case) -> Case:
    """0.1.7 always has tables and has no deterministic mode, so suites share its times."""
    tables = case.tables if case.tables == "dattri" else ""
    return replace(case, target=None, tables=tables, deterministic=False)


def legacy_times(folder: Path | None, suites: list[str]) -> dict[Case, float]:
    wanted = [suite for suite in suites if suite in SUITES_WITH_LEGACY]
    if folder is None or not wanted:
        return {}
    cases = list({as_legacy(case) for suite in wanted for case in SUITES[suite] if case.dim == 1})
    return dict(zip(cases, legacy_seconds(folder, cases), strict=True))


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    _C._use_instruction_set(arguments.simd)
    machine = {
        "torch": torch.__version__,
        "cpu": f"{platform.machine()}, {arguments.simd}, {arguments.threads} threads",
    }
    if set(arguments.suites) & set(GPU_SUITES):
        machine["gpu"] = torch.cuda.get_device_name()
        machine["copy"] = f"{timing.copy_bandwidth() / 1e12:.2f} TB/s"
    print("; ".join(machine.values()), flush=True)

    legacy = legacy_times(arguments.legacy, arguments.suites)
    measured: dict[str, list[Record]] = {}
    for suite in arguments.suites:
        device = "cuda" if suite in GPU_SUITES else "cpu"
        if suite in COMPARISONS:
            records = list(COMPARISONS[suite](device))
            table = models.table if "peak_bytes" in records[0] else comparisons.table
            if suite in EXPLANATION_SUITES:
                table = explanations.table
            text = (store.table if suite in STORE_SUITES else table)(records)
        else:
            records = [
                measure(case, device, suite, not arguments.no_peers) for case in SUITES[suite]
            ]
            if legacy and suite in SUITES_WITH_LEGACY:
                for case, record in zip(SUITES[suite], records, strict=True):
                    if as_legacy(case) in legacy:
                        record["times"][LEGACY] = legacy[as_legacy(case)]
            text = report(suite, records)
        measured[suite] = records
        print(f"\n## {suite}\n\n{text}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps({"machine": machine, "suites": measured}) + "\n")


if __name__ == "__main__":
    main()
