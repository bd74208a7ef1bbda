"""sjlt.linalg.lstsq beside PyTorch's direct solver, and each of its routes beside the others."""

import functools
from collections.abc import Iterator
from unittest import mock

import torch
from torch import Tensor

import sjlt
from benchmarks.workloads.comparisons import Comparison, check, compare
from sjlt._lstsq import routes, start

SHAPES = [
    (2**14, 256),
    (2**17, 256),
    (2**20, 64),
    (2**20, 256),
    (2**15, 1024),
    (2**17, 1024),
    (2**20, 1024),
]
# m, n, right-hand sides, dtype and condition number: from tiny to wide, and from square to thin.
KINDS = [
    (2**10, 16, 1, torch.float64, 10),
    (2**20, 8, 1, torch.float64, 1e4),
    (2**11, 1024, 1, torch.float64, 10),
    (2**14, 256, 1, torch.float64, 10),
    (2**14, 256, 1, torch.float32, 10),
    (2**14, 256, 1, torch.float64, 1e10),
    (2**15, 128, 256, torch.float64, 10),
    (2**17, 64, 1, torch.float64, 1e10),
    (2**16, 256, 1, torch.float64, 1e10),
    (2**18, 128, 1, torch.float32, 1e4),
    (2**18, 256, 1, torch.float64, 1e10),
    (2**15, 1024, 1, torch.float32, 10),
    (2**15, 1024, 1, torch.float64, 1e10),
    (2**20, 64, 1, torch.float64, 1e10),
    (2**19, 1024, 1, torch.float32, 10),
    (2**19, 1024, 1, torch.float64, 10),
    (2**18, 2048, 1, torch.float64, 10),
    (2**18, 4096, 1, torch.float32, 10),
    (2**17, 4096, 1, torch.float64, 10),
]
ROUTES = {
    "Cholesky": start.from_cholesky,
    "QR": start.from_householder,
    "sketch": start.from_sketch,
}


def problem(m: int, n: int, sides: int, condition: float, device: str) -> tuple[Tensor, Tensor]:
    options = {"dtype": torch.float64, "device": device}
    rotation = torch.linalg.qr(torch.randn(n, n, **options)).Q
    singular = condition ** -torch.linspace(0, 1, n, **options)
    A = torch.randn(m, n, **options) @ (singular[:, None] * rotation)
    return A, A @ torch.randn(n, sides, **options) + torch.randn(m, sides, **options)


def case(m: int, n: int, device: str) -> Comparison:
    A, b = problem(m, n, 1, 1e6, device)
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


def solve_by(route: routes.Route, A: Tensor, b: Tensor) -> sjlt.linalg.LstsqResult:
    with mock.patch.object(routes, "in_order", lambda _: [route, start.from_sketch]):
        return sjlt.linalg.lstsq(A, b)


def kind(
    m: int, n: int, sides: int, dtype: torch.dtype, condition: float, device: str
) -> Comparison:
    A, b = (each.to(dtype) for each in problem(m, n, sides, condition, device))
    calls = {"sjlt": lambda: sjlt.linalg.lstsq(A, b)}
    for name, route in ROUTES.items():
        if name != "Cholesky" or condition < 1e7:
            calls[name] = functools.partial(solve_by, route, A, b)
    direct = functools.partial(torch.linalg.lstsq, A, b, driver="gels")
    least = (A @ direct().solution - b).double().norm(dim=0)
    results = {name: call() for name, call in calls.items()}
    for name, result in results.items():
        check(name, result.residual, least, (1000 + condition / 1000) * torch.finfo(dtype).eps)
    name = (
        f"{m:,} × {n:,}, {sides} b, {str(dtype).removeprefix('torch.')}, condition {condition:g}, "
        f"{results['sjlt'].iterations} iterations (sketch: {results['sketch'].iterations})"
    )
    return compare(name, "1", device, calls | {"torch.linalg.lstsq": direct})


def crossover(device: str) -> Iterator[Comparison]:
    """The chosen route beside each one forced. No other should be much below 1."""
    for m, n, *rest in KINDS:
        if device == "cuda" or m * n <= 2**26:
            yield kind(m, n, *rest, device)
