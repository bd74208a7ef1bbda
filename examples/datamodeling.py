"""Measures how well attribution scores from four projections predict the effect of retraining.

The linear datamodeling score (LDS) of a test digit is the rank correlation, over random halves of
the training set, between its margin after training on a half and the sum of that half's scores.
"""

from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.func import functional_call, grad, stack_module_state, vmap
from torch.nn.functional import cross_entropy, one_hot

from sjlt import GraSSProjection, SJLTProjection
from sjlt.attribution import scores

TRAIN, SUBSETS, SEEDS, K = 1400, 100, 20, 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Weights = dict[str, Tensor]


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(DEVICE)


def margin(logits: Tensor, is_label: Tensor) -> Tensor:
    """The log-odds of the right class."""
    return (logits * is_label).sum(-1) - logits.masked_fill(is_label, -torch.inf).logsumexp(-1)


def train(model: nn.Module, images: Tensor, labels: Tensor) -> Weights:
    """One copy of the model on each of a stack of training sets, all at once."""
    weights, _ = stack_module_state([model] * len(images))
    optimizer = torch.optim.Adam(weights.values(), lr=1e-2, weight_decay=1e-3)
    loss = vmap(lambda own, x, y: cross_entropy(functional_call(model, own, x), y))
    for _ in range(150):
        optimizer.zero_grad()
        loss(weights, images, labels).sum().backward()
        optimizer.step()
    return {name: weight.detach() for name, weight in weights.items()}


def projections(d: int, seed: int) -> dict[str, Callable[[Tensor], Tensor]]:
    torch.manual_seed(seed)
    gaussian = torch.randn(d, K, device=DEVICE) / K**0.5
    rows, signs = torch.randint(K, (d, 1), device=DEVICE), torch.randint(2, (d, 1)) * 2 - 1
    return {
        "Gaussian": lambda gradients: gradients @ gaussian,
        "independent rows": SJLTProjection.from_tables(rows, signs, K),
        "seeded": SJLTProjection(d, K, seed=seed),
        "GraSS": GraSSProjection(d, K, seed=seed),
    }


def rank_correlation(first: Tensor, second: Tensor) -> Tensor:
    ranks = (each.argsort(0).argsort(0) - (len(each) - 1) / 2 for each in (first, second))
    return torch.cosine_similarity(*ranks, dim=0)


def main() -> None:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    images = torch.tensor(pixels / 16, dtype=torch.float32)[order].to(DEVICE)
    labels = torch.tensor(digits)[order].to(DEVICE)
    is_label = one_hot(labels).bool()
    model = network()

    halves = torch.rand(SUBSETS, TRAIN).argsort()[:, : TRAIN // 2].to(DEVICE)
    retrained = train(model, images[halves], labels[halves])
    test_logits = vmap(lambda own: functional_call(model, own, images[TRAIN:]))(retrained)
    actual = margin(test_logits, is_label[TRAIN:])

    stacked = train(model, images[None, :TRAIN], labels[None, :TRAIN])
    weights = {name: weight[0] for name, weight in stacked.items()}

    def margin_of(own: Weights, x: Tensor, y: Tensor) -> Tensor:
        return margin(functional_call(model, own, x), y)

    per_sample = vmap(grad(margin_of), in_dims=(None, 0, 0))(weights, images, is_label)
    gradients = torch.cat([each.flatten(1) for each in per_sample.values()], 1)
    # The loss of a training sample changes with its margin at this rate.
    slopes = torch.sigmoid(-margin_of(weights, images[:TRAIN], is_label[:TRAIN]))

    results: dict[str, list[Tensor]] = {}
    for seed in range(SEEDS):
        for name, project in projections(gradients.shape[1], seed).items():
            sketches = project(gradients)
            influence = (
                scores(sketches[TRAIN:], sketches[:TRAIN], "influence", damping=0.1) * slopes
            )
            predicted = influence.T[halves].sum(1)
            results.setdefault(name, []).append(rank_correlation(predicted, actual).mean())

    print(f"LDS on {DEVICE}: {gradients.shape[1]:,} parameters to k = {K}, {SUBSETS} subsets.")
    print(f"The mean of {SEEDS} seeds, ± two standard errors:")
    for name, values in results.items():
        spread, mean = torch.std_mean(torch.stack(values))
        print(f"{name:>18}  {mean:.4f} ± {2 * spread / SEEDS**0.5:.4f}")


if __name__ == "__main__":
    main()
