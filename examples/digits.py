"""Trains a small network on scikit-learn's digits, and projects its per-sample gradients."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy, normalize
from torch.utils.benchmark import Timer

from sjlt import SJLTProjection

NEIGHBOURS = 10


def train(images: Tensor, labels: Tensor) -> nn.Module:
    model = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    ).to(images.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    for _ in range(60):
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


def per_sample_gradients(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    def loss(weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return cross_entropy(functional_call(model, weights, image), label)

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    gradients = vmap(grad(loss), in_dims=(None, 0, 0))(weights, images, labels)
    return torch.cat([gradient.flatten(1) for gradient in gradients.values()], dim=1)


def inner_products(vectors: Tensor) -> Tensor:
    """Of all pairs of different samples."""
    rows, columns = torch.triu_indices(len(vectors), len(vectors), 1, device=vectors.device)
    return (vectors @ vectors.T)[rows, columns]


def nearest(vectors: Tensor) -> Tensor:
    """Each sample's neighbours by cosine similarity."""
    units = normalize(vectors, eps=1e-30)
    return (units @ units.T).fill_diagonal_(-2).topk(NEIGHBOURS).indices


def milliseconds(statement: str, **names: object) -> float:
    timer = Timer(statement, globals=names, num_threads=torch.get_num_threads())
    return 1e3 * timer.blocked_autorange().median


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits, device=device)
    model = train(images, labels)
    accuracy = (model(images).argmax(1) == labels).float().mean()
    gradients = per_sample_gradients(model, images, labels)
    samples, d = gradients.shape
    print(f"Trained to {accuracy:.1%} accuracy on {device}.")
    print(f"{samples:,} gradients of {d:,} numbers take {gradients.nbytes / 1e6:.0f} MB.")
    print(
        f"Reading them once, with x.sum(), takes {milliseconds('x.sum()', x=gradients):.2f} ms.\n"
    )

    products, neighbours = inner_products(gradients), nearest(gradients)
    print("     k  c  compression        time   inner products   neighbours kept")
    for k, c in [(256, 1), (1024, 1), (4096, 1), (4096, 4)]:
        proj = SJLTProjection(d, k, c, device=device)
        sketches = proj(gradients)
        correlation = torch.corrcoef(torch.stack([products, inner_products(sketches)]))[0, 1]
        kept = (nearest(sketches)[:, :, None] == neighbours[:, None]).any(2).float().mean()
        print(
            f"{k:6} {c:2} {proj.get_compression_ratio():11.0f}× "
            f"{milliseconds('proj(x)', proj=proj, x=gradients):8.2f} ms "
            f"    r = {correlation:.4f} {kept:11.0%} of {NEIGHBOURS}"
        )


if __name__ == "__main__":
    main()
