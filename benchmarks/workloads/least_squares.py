"""sjlt.linalg.lstsq beside PyTorch's direct solver, in float64."""

from collections.abc import Iterator

import torch

import sjlt
from benchmarks.workloads.comparisons import Comparison, check, compare

SHAPES = [
    (2**14, 256),
    (2**17, 256),
    (2**20, 64),
    (2**20, 256),
    (2**15, 1024),
    (2**17, 1024),
    (2**20, 1024),
]


def case(m: int, n: int, device: str) -> Comparison:
    options = {"dtype": torch.float64, "device": device}
    rotation = torch.linalg.qr(torch.randn(n, n, **options)).Q
    A = torch.randn(m, n, **options) @ (torch.logspace(0, -6, n, **options)[:, None] * rotation)
    b = A @ torch.randn(n, 1, **options) + torch.randn(m, 1, **options)
    calls = {
        "sjlt": lambda: sjlt.linalg.lstsq(A, b),
        "torch.linalg.lstsq": lambda: torch.linalg.lstsq(A, b, driver="gels"),
    }
    result, direct = (call() for call in calls.values())
    check("lstsq", result.residual, (A @ direct.solution - b).norm(), 1e-12)
    calls["one pass"] = lambda: sjlt.linalg.lstsq(A, b, method="sketch")
    target = "2" if (m, n) == SHAPES[-1] else ""
    return compare(f"{m:,} × {n:,}, {result.iterations} iterations", target, device, calls)


def least_squares(device: str) -> Iterator[Comparison]:
    for m, n in SHAPES:
        if device == "cuda" or m * n <= 2**27:
            yield case(m, n, device)
