"""Times sjlt 0.1.7 as a black box. It has our package's name, so it needs a process of its own."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.clients import dattri_projector


def legacy_seconds(folder: Path, cases: list[Case]) -> list[float]:
    """`folder` is where `pip install --target` put the package."""
    search_path = os.pathsep.join([str(folder.resolve()), *sys.path])
    child = subprocess.run(
        [sys.executable, "-m", "benchmarks.legacy"],
        input=json.dumps([asdict(case) for case in cases]),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        cwd=folder,
        env={**os.environ, "PYTHONPATH": search_path},
    )
    return json.loads(child.stdout.splitlines()[-1])


def _time_in_this_process(case: Case) -> float:
    import sjlt

    if hasattr(sjlt, "project"):
        raise SystemExit(f"expected sjlt 0.1.7, but found {sjlt.__version__} at {sjlt.__file__}")
    if case.tables == "dattri":
        _, call = dattri_projector(case)
    else:
        proj = sjlt.SJLTProjection(case.d, case.k, case.c, device="cuda")
        call = proj.transpose if case.transposed else proj
    return timing.seconds(call, timing.rotating_inputs(case, "cuda"))


if __name__ == "__main__":
    print(json.dumps([_time_in_this_process(Case(**fields)) for fields in json.load(sys.stdin)]))
