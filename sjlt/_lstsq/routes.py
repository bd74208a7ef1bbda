"""Chooses how to start, from estimates of the time that each way would take in all."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from sjlt._lstsq import start
from sjlt._lstsq.problem import Problem

Route = Callable[[Problem], start.Start | None]


class Costs(NamedTuple):
    """Seconds in float64. `python -m benchmarks lstsq-routes` shows how well they choose."""

    multiply_add: float  # in a large matrix product
    read: float  # one element of A, in a product with a vector
    sketch: float  # one element of A
    qr_element: float  # beyond the multiply-adds
    qr_column: float
    iteration: float  # beyond the reads

    def qr(self, rows: int, n: int) -> float:
        return n * self.qr_column + rows * n * (self.qr_element + n * self.multiply_add)


_H100 = Costs(4e-14, 2.7e-12, 1.5e-11, 2e-10, 1.5e-5, 2e-4)
# Most other GPUs have 1/32 or 1/64 as many units for float64 as for float32.
_SLOW_FLOAT64 = Costs(2.5e-12, 1e-11, 5e-11, 5e-10, 1.5e-5, 2e-4)
_FAST_FLOAT64_CAPABILITIES = ((8, 0), (9, 0), (10, 0))
_ONE_CORE = Costs(4e-11, 4e-10, 2e-9, 8e-9, 0, 1e-4)


def costs_on(device: torch.device) -> Costs:
    if device.type == "cuda":
        is_fast = torch.cuda.get_device_capability(device) in _FAST_FLOAT64_CAPABILITIES
        return _H100 if is_fast else _SLOW_FLOAT64
    # Arithmetic gains more from threads than memory does.
    threads = torch.get_num_threads()
    scaled = Costs(*(cost / math.sqrt(threads) for cost in _ONE_CORE))
    return scaled._replace(
        multiply_add=_ONE_CORE.multiply_add / threads, iteration=_ONE_CORE.iteration
    )


def in_order(problem: Problem) -> list[Route]:
    """The routes to try. The last one always gives a start."""
    costs = costs_on(problem.b.device)
    m, n = problem.m, problem.n
    k = problem.sketch_rows()
    sides = problem.b.shape[1]
    # Each iteration shrinks the error by √(n/k), and reads A twice.
    iterations = 0.7 * math.log(problem.eps) / math.log(math.sqrt(n / k))
    one_pass = m * n * (costs.read * problem.dtype.itemsize / 8 + sides * costs.multiply_add)
    iteration_time = 2 * one_pass + costs.iteration
    sketch_time = m * n * costs.sketch + costs.qr(k, n) + iterations * iteration_time
    cholesky_time = 0.6 * m * n * n * costs.multiply_add
    qr_time = costs.qr(m, n + min(n, sides))
    order: list[Route] = []
    if cholesky_time < sketch_time:
        order.append(start.from_cholesky)
    if k < m and qr_time < sketch_time:  # a matrix of k rows or fewer is its own sketch
        order.append(start.from_householder)
    return [*order, start.from_sketch]
