"""A small model to index, and its scores by their definition."""

import functools

import torch
from reference import Matrix
from torch import nn
from torch.nn.functional import cross_entropy

from sjlt.attribution import Index
from sjlt.attribution._index.folder import Folder

SAMPLES = 40


def network(device="cpu", dtype=torch.float32):
    """The same weights each time."""
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data = torch.randint(-8, 9, parameter.shape, generator=generator) / 8
    return model.to(device, dtype)


def samples(count=SAMPLES, seed=2):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randint(-16, 17, (count, 5), generator=generator) / 8
    return list(zip(inputs, torch.randint(3, (count,), generator=generator), strict=True))


def losses(model, batch, sample=False):
    weight = next(model.parameters())
    logits = model(batch[0].to(weight.device, weight.dtype))
    labels = batch[1].to(weight.device)
    if sample:
        labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
    return cross_entropy(logits, labels, reduction="none")


def build(path, model=None, data=None, loss=None, is_sampled=False, **options):
    model = model or network()
    loss = loss or functools.partial(losses, model)
    if is_sampled:
        options = {"curvature_loss": functools.partial(loss, sample=True), **options}
    options = {"batch_size": 8, "curvature_rows": 100, "progress": False, **options}
    return Index.build(path, model, data or samples(), loss, **options)


def opened(path, model=None, **options):
    model = model or network()
    return Index(path, model, functools.partial(losses, model), **options)


def true_sketches(path, data, k=66, c=4):
    """From plain autograd in float64, with the factors in the index's folder."""
    model = network(dtype=torch.float64)
    _, factors = Folder(path).read_factors()
    scales = [
        torch.outer(*(side.double() for side in each)) if isinstance(each, tuple) else each
        for each in factors
    ]
    rows = []
    for x, label in data:
        gradients = torch.autograd.grad(losses(model, (x[None], label[None])), model.parameters())
        scaled = [gradient * scale for gradient, scale in zip(gradients, scales, strict=True)]
        rows.append(torch.cat([each.flatten() for each in scaled]))
    return Matrix.seeded(len(rows[0]), k, c, 0).project(torch.stack(rows)).value


def all_files(path):
    return {each.relative_to(path): each.read_bytes() for each in path.rglob("*") if each.is_file()}
