"""Times the candidate plans of some shapes, to check the CUDA planner and for benchmarks.fit.

python -m benchmarks.tune fitting --json benchmarks/plans.jsonl
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.measure import SUITES, module_for, operation
from sjlt import _C

KIND = (
    "kernel",
    "merges",
    "is_ragged",
    "copied_samples",
    "interleaved",
    "samples",
    "items",
    "packed",
    "lanes",
)
HOPELESS = 4  # times the cheapest plan's cost


def describe_call(case: Case, x: torch.Tensor) -> dict[str, Any]:
    """What the planner sees beside the case."""
    return {
        "sample_stride": x.stride(1 - case.dim) if case.batch > 1 else 0,
        "stride": x.stride(case.dim),
        "address": x.data_ptr() % 16,
        "limits": _C._gpu_limits(),
    }


def time_plans(case: Case, count: int) -> dict[str, Any]:
    """Up to `count` candidates, cheapest first: the cheapest of each kind, and then of all."""
    proj = module_for(case, "cuda")
    inputs = timing.rotating_inputs(case, "cuda")
    size = case.d if case.transposed else case.k
    seen = describe_call(case, inputs[0])
    arguments = case.dim, case.c, 0, case.transposed, bool(case.tables), seen["limits"]
    plans = _C._plans(inputs[0], size, *arguments, 1)
    order = sorted(range(len(plans)), key=lambda index: plans[index]["cost"])
    order = [index for index in order if plans[index]["cost"] < HOPELESS * plans[order[0]]["cost"]]
    kinds: dict[tuple[Any, ...], int] = {}
    for index in order:
        kinds.setdefault(tuple(plans[index].get(key) for key in KIND), index)
    chosen = list(dict.fromkeys([*order[: count // 3], *kinds.values(), *order]))[:count]
    call, floor = operation(proj, case), timing.floor_seconds(case, inputs)
    calls = max(1, min(8, round(2e-4 / floor)))
    timed = []
    for index in chosen:
        _C._force_plan(index)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(2):  # the call after one that loads a cuBLAS kernel is slow too
            call(inputs[-1])
            torch.cuda.synchronize()
        # A head start keeps the host out of the time.
        torch.cuda._sleep(100_000 * (calls + 1))
        start.record()
        for turn in range(calls):
            call(inputs[turn % len(inputs)])
        end.record()
        end.synchronize()
        ratio = start.elapsed_time(end) / 1e3 / calls / floor
        timed.append({**plans[index], "index": index, "ratio": ratio})
    _C._force_plan(-1)
    timed.sort(key=lambda plan: plan["cost"])
    return {**asdict(case), **seen, "floor": floor, "candidates": len(plans), "plans": timed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--count", type=int, default=24, help="plans to time for each shape")
    parser.add_argument("--json", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.json.write_text("")
    for suite in arguments.suites:
        for case in SUITES[suite]:
            if case.layout in ("permuted", "list"):  # these take several calls
                continue
            with timing.determinism(case.deterministic):
                record = time_plans(case, arguments.count)
            plans = record["plans"]
            record["plans"] = [[plan["index"], round(plan["ratio"], 3)] for plan in plans]
            with arguments.json.open("a") as lines:
                print(json.dumps(record, separators=(",", ":")), file=lines)
            best = min(plan["ratio"] for plan in plans)
            print(f"{case}: chosen {plans[0]['ratio']:.2f}, best of {len(plans)} {best:.2f}")


if __name__ == "__main__":
    main()
