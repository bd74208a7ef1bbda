"""Fits the planner's constants to the times that benchmarks.tune recorded, and rewrites costs.h.

python -m benchmarks.fit benchmarks/plans.jsonl --namespaces sort sorted_staged

It needs a C++ compiler but no GPU. The planner must offer the same plans as when they were timed.
"""

import argparse
import ctypes
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from scipy.special import softmax

SOURCE = Path(__file__).parents[1] / "csrc"
COSTS = SOURCE / "cuda/plan/costs.h"
DTYPES = ["float16", "bfloat16", "float32", "float64"]
CONSTANT = re.compile(r"namespace (\w+) \{|\b(k\w+) = (\d+(?:\.\d+)?)(?=[,;])")
# The pull towards the present values, which keeps those that the times say little about.
INERTIA = 0.15
# Choosing needs the order of one shape's plans far more than their common level.
LEVEL_WEIGHT = 0.35
# The time that the choice loses counts too. Plans whose estimates are this close share the choice.
CHOICE_WEIGHT, CHOICE_BLUR = 8, 0.015


def find_constants(text: str, namespaces: list[str]) -> dict[str, re.Match[str]]:
    found, namespace = {}, ""
    for match in CONSTANT.finditer(text):
        namespace = match[1] or namespace
        is_real = text.startswith("constexpr double", text.rfind("constexpr", 0, match.start()))
        if match[2] and namespace in namespaces and is_real:
            found[f"{namespace}::{match[2]}"] = match
    return found


class Planner:
    """The planner's source, compiled so that the named constants can change."""

    def __init__(self, text: str, names: list[str], folder: Path) -> None:
        for part in ("core", "cuda/plan"):
            shutil.copytree(SOURCE / part, folder / part)
        (folder / "cuda/plan/costs.h").write_text(text.replace("constexpr double", "inline double"))
        stores = "".join(f"sjlt::cuda::cost::{name} = *values++;" for name in names)
        setter = f'extern "C" void set_constants(const double* values) {{ {stores} }}'
        (folder / "set.cpp").write_text(f'#include "cuda/plan/costs.h"\n{setter}\n')
        sources = [Path(__file__).with_suffix(".cpp"), *folder.rglob("*.cpp")]
        flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-I{folder}"]
        subprocess.run(["c++", *flags, *sources, "-o", folder / "planner.so"], check=True)
        self.library = ctypes.CDLL(str(folder / "planner.so"))

    def set_constants(self, values: np.ndarray) -> None:
        self.library.set_constants(values.ctypes)

    def seconds(self, shape: "Shape") -> np.ndarray:
        cycles = np.empty(len(shape.indices))
        arrays = shape.call.ctypes, shape.limits.ctypes, shape.indices.ctypes
        candidates = self.library.estimate(*arrays, ctypes.c_int64(len(cycles)), cycles.ctypes)
        if candidates != (shape.candidates or candidates):
            raise SystemExit("The planner offers other plans than those timed. Time them again.")
        return cycles / (1e6 * shape.limits[4])


class Shape:
    def __init__(self, record: dict[str, Any]) -> None:
        fields = [record[key] for key in ("batch", "d", "k", "c")]
        fields += [DTYPES.index(record["dtype"]), record["layout"] != "dim=0", record["transposed"]]
        fields += [bool(record["tables"]), record["deterministic"]]
        fields += [record[key] for key in ("sample_stride", "stride", "address")]
        self.call = np.array(fields, np.int64)
        self.candidates = record["candidates"]
        self.limits = np.array(record["limits"], np.int32)
        indices, ratios = zip(*record["plans"], strict=True)
        self.indices = np.array(indices, np.int64)
        self.seconds = np.array(ratios) * record["floor"]
        self.weights = self.seconds.min() / self.seconds  # slow plans matter little

    def errors(self, estimates: np.ndarray) -> np.ndarray:
        errors = np.log(estimates / self.seconds)
        level = np.average(errors, weights=self.weights**2)
        chances = softmax(-np.log(estimates) / CHOICE_BLUR)
        loss = CHOICE_WEIGHT * chances @ -np.log(self.weights)
        return np.append(self.weights * (errors - (1 - LEVEL_WEIGHT) * level), loss)


def describe_choices(planner: Planner, shapes: list[Shape]) -> str:
    losses = [each.seconds[planner.seconds(each).argmin()] / each.seconds.min() for each in shapes]
    return f"chosen ÷ best: mean {np.mean(losses):.3f}, worst {max(losses):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="+", type=Path)
    parser.add_argument("--namespaces", nargs="+", required=True, help="those of costs.h to fit")
    arguments = parser.parse_args()
    lines = [line for path in arguments.records for line in path.read_text().splitlines()]
    shapes = [Shape(json.loads(line)) for line in lines]
    text = COSTS.read_text()
    constants = find_constants(text, arguments.namespaces)
    if not constants:
        parser.error(f"{COSTS} has no constants in these namespaces")
    start = np.array([float(match[3]) for match in constants.values()])

    with tempfile.TemporaryDirectory() as folder:
        planner = Planner(text, list(constants), Path(folder))
        before = [planner.seconds(shape) for shape in shapes]
        planner.set_constants(2 * start)
        pairs = zip(shapes, before, strict=True)
        shapes = [shape for shape, old in pairs if (planner.seconds(shape) != old).any()]
        planner.set_constants(start)
        print(f"{len(shapes)} shapes before, {describe_choices(planner, shapes)}")

        def residuals(logarithms: np.ndarray) -> np.ndarray:
            planner.set_constants(start * np.exp(logarithms))
            errors = [shape.errors(planner.seconds(shape)) for shape in shapes]
            return np.concatenate([*errors, INERTIA * logarithms])

        fitted = least_squares(residuals, 0 * start, loss="soft_l1", f_scale=0.5, max_nfev=12).x
        values = np.array([float(f"{value:.3g}") for value in start * np.exp(fitted)])
        planner.set_constants(values)
        print(f"after, {describe_choices(planner, shapes)}")

    for match, value in reversed(list(zip(constants.values(), values, strict=True))):
        number = np.format_float_positional(value, trim="-")
        text = text[: match.start(3)] + number + text[match.end(3) :]
    COSTS.write_text(text)


if __name__ == "__main__":
    main()
