"""Workloads that are measured against a peer or a floor of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import timing

Comparison = dict[str, Any]


def seconds(call: Callable[[], object], device: str) -> float:
    """For calls whose inputs are too large for any cache, or that rotate them themselves."""
    span = 0.02 if device == "cuda" else 0.3
    return timing.seconds(lambda _: call(), [torch.empty(0, device=device)], span)


def compare(
    name: str,
    target: str,
    device: str,
    calls: dict[str, Callable[[], object]],
    moved_bytes: int | None = None,
) -> Comparison:
    times = {method: seconds(call, device) for method, call in calls.items()}
    floor = moved_bytes / timing.copy_bandwidth() if moved_bytes and device == "cuda" else None
    return {"name": name, "target": target, "floor": floor, "times": times}


def check(name: str, result: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((result.double() - expected).norm() / expected.double().norm())
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong: relative error {error:.3g}")


def table(comparisons: list[Comparison]) -> str:
    rows = [["work", "µs", "÷ floor", "others ÷ sjlt", "target"], ["---"] * 5]
    for each in comparisons:
        own = each["times"]["sjlt"]
        others = [
            f"{name} {time / own:.2f}" for name, time in each["times"].items() if name != "sjlt"
        ]
        over_floor = f"{own / each['floor']:.2f}" if each["floor"] else ""
        rows.append(
            [each["name"], f"{own * 1e6:,.1f}", over_floor, "; ".join(others), each["target"]]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
