"""Times every candidate plan of some shapes, to check and refit the CUDA planner's cost model.

python -m benchmarks.tune forward sweep --json plans.json
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.measure import SUITES, operation
from sjlt import _C, SJLTProjection


def time_plans(case: Case, tables: bool, within: float) -> list[dict[str, Any]]:
    """The candidates whose estimated cost is at most `within` times the least, cheapest first."""
    proj = SJLTProjection(case.d, case.k, case.c, seed=0)
    if tables:
        proj.rand_indices.random_(case.k)
    inputs = timing.rotating_inputs(case, "cuda")
    gpu = torch.cuda.get_device_properties()
    limits = (
        gpu.multi_processor_count,
        gpu.max_threads_per_multi_processor,
        gpu.shared_memory_per_multiprocessor,
        gpu.shared_memory_per_block_optin,
    )
    size = case.d if case.transposed else case.k
    plans = _C._plans(inputs[0], size, case.dim, case.c, 0, case.transposed, tables, limits)
    least = min(plan["cost"] for plan in plans)
    call, floor = operation(proj, case), timing.floor_seconds(case, inputs)
    calls = max(1, min(20, round(2e-4 / floor)))
    timed = []
    for index, plan in enumerate(plans):
        if plan["cost"] > within * least:
            continue
        _C._force_plan(index)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # A forced plan is slow to look up, so the host gets a head start.
        torch.cuda._sleep(200_000 * (calls + 1))
        call(inputs[-1])
        start.record()
        for count in range(calls):
            call(inputs[count % len(inputs)])
        end.record()
        end.synchronize()
        timed.append({**plan, "ratio": start.elapsed_time(end) / 1e3 / calls / floor})
    _C._force_plan(-1)
    return sorted(timed, key=lambda plan: plan["cost"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--within", type=float, default=2, help="skip plans this much costlier")
    parser.add_argument("--json", type=Path, required=True)
    arguments = parser.parse_args()
    records = []
    for suite in arguments.suites:
        for case in SUITES[suite]:
            plans = time_plans(case, suite == "tables", arguments.within)
            records.append({"suite": suite, **asdict(case), "plans": plans})
            best = min(plan["ratio"] for plan in plans)
            print(f"{case}: chosen {plans[0]['ratio']:.2f}, best of {len(plans)} {best:.2f}")
    arguments.json.write_text(json.dumps(records))


if __name__ == "__main__":
    main()
