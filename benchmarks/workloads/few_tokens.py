"""A plain network, whose samples have one token each, beside a forward and backward pass."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.workloads import models, setups
from benchmarks.workloads.comparisons import Comparison, check, seconds

# The samples of a batch, k, the method and the target.
ON_GPU = [
    (4096, 4096, "twosided", "4 plain passes"),
    (4096, 4096, "exact", ""),
    (512, 4096, "twosided", ""),
    (256, 65_536, "twosided", ""),
]
ON_CPU = [
    (2048, 4096, "twosided", "3 plain passes"),
    (2048, 4096, "exact", ""),
    (256, 4096, "twosided", ""),
    (8192, 4096, "twosided", ""),
]


def plain_networks(device: str) -> Iterator[Comparison]:
    """784 → 1024 → 1024 → 10 in float32. Times are for one batch, between audits."""
    model = setups.perceptron(784, 1024, 1024, 10).to(device)
    loss = setups.classifier_losses(model)
    count = models.BATCHES if device == "cuda" else 2

    def plain(batches: list[Tensor]) -> None:
        for batch in batches:
            loss(batch).sum().backward()
            model.zero_grad()

    for samples, k, method, target in ON_GPU if device == "cuda" else ON_CPU:
        batches = list(torch.randn(count, samples, 784, device=device))
        with models.without_alarms():
            audited = models.sketching(model, loss, "always", method, k)(batches[-1:])
        run = models.sketching(model, loss, "never", method, k)
        check(method, run(batches)[-samples:], audited, 1e-5)
        calls = {"sjlt": run, "a plain pass": plain}
        times = {
            name: seconds(functools.partial(call, batches), device) / count
            for name, call in calls.items()
        }
        name = f"{samples} samples, k = {k}, {method}"
        yield {"name": name, "target": target, "floor": None, "times": times}
