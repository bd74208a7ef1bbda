"""How well projections keep the distances between samples."""

import statistics

import torch
from torch import Tensor

from sjlt import SJLTProjection


def heavy_tailed(batch: int, d: int, device: str) -> Tensor:
    """Like gradients, these have much of their weight in a few coordinates."""
    return torch.randn(batch, d, device=device) * torch.randn(d, device=device).exp()


def project(method: str, x: Tensor, k: int, c: int) -> Tensor:
    """Applies a fresh matrix: "sjlt", "dense" (Gaussian) or "independent" (rows in tables)."""
    d = x.shape[1]
    if method == "dense":
        return x @ torch.randn(d, k, device=x.device) / k**0.5
    proj = SJLTProjection(d, k, c, device=x.device)
    if method == "independent":
        proj.rand_indices.random_(k)
        proj.rand_signs.random_(2).mul_(2).sub_(1)
    return proj(x)


def distance_error(method: str, x: Tensor, k: int, c: int = 1, matrices: int = 3) -> float:
    """The root mean square of the relative error of all pairwise distances."""
    distances = torch.pdist(x)
    errors = (torch.pdist(project(method, x, k, c)) / distances - 1 for _ in range(matrices))
    return statistics.fmean(float(error.square().mean()) for error in errors) ** 0.5
