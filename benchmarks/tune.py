"""Times every candidate plan of some shapes, to check and refit the CUDA planner's cost model.

python -m benchmarks.tune forward sweep --json plans.jsonl
"""

import argparse
import json
import random
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.measure import SUITES, operation
from sjlt import _C, SJLTProjection


def time_plans(case: Case, tables: bool, count: int) -> list[dict[str, Any]]:
    """Up to `count` candidates, cheapest first: half the cheapest, and half drawn from the next."""
    proj = SJLTProjection(case.d, case.k, case.c, seed=0)
    if tables:
        proj.rand_indices.random_(case.k)
    inputs = timing.rotating_inputs(case, "cuda")
    size = case.d if case.transposed else case.k
    plans = _C._plans(
        inputs[0], size, case.dim, case.c, 0, case.transposed, tables, _C._gpu_limits(), 1
    )
    order = sorted(range(len(plans)), key=lambda index: plans[index]["cost"])
    cheapest, others = order[: count // 2], order[count // 2 : 4 * count]
    chosen = cheapest + random.Random(0).sample(others, min(len(others), count // 2))
    call, floor = operation(proj, case), timing.floor_seconds(case, inputs)
    calls = max(1, min(8, round(2e-4 / floor)))
    timed = []
    for index in chosen:
        _C._force_plan(index)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call(inputs[-1])
        torch.cuda._sleep(50_000 * (calls + 1))  # a head start keeps the host out of the time
        start.record()
        for turn in range(calls):
            call(inputs[turn % len(inputs)])
        end.record()
        end.synchronize()
        timed.append({**plans[index], "ratio": start.elapsed_time(end) / 1e3 / calls / floor})
    _C._force_plan(-1)
    return sorted(timed, key=lambda plan: plan["cost"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--count", type=int, default=100, help="plans to time for each shape")
    parser.add_argument("--json", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.json.write_text("")
    for suite in arguments.suites:
        for case in SUITES[suite]:
            plans = time_plans(case, suite == "tables", arguments.count)
            with arguments.json.open("a") as lines:
                print(json.dumps({"suite": suite, **asdict(case), "plans": plans}), file=lines)
            best = min(plan["ratio"] for plan in plans)
            print(f"{case}: chosen {plans[0]['ratio']:.2f}, best of {len(plans)} {best:.2f}")


if __name__ == "__main__":
    main()
