"""The oracle: one plain backward pass for each sample, and the methods' definitions."""

import contextlib
import warnings

import pytest
import torch
from reference import Matrix, seeded_subset, splitmix64
from support import concatenated
from torch import nn

from sjlt.attribution import GradientSketcher, sketch_dataset

K, C, SEED = 12, 2, 3
METHODS = ["exact", "grass", "factgrass", "twosided"]


class LearntPower(nn.Module):
    """No rule serves its weight, so it takes the slow path."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.25]))

    def forward(self, x):
        return (1 + x.square()) ** self.weight


def stream(seed, number):
    return int(splitmix64(seed, number)[0])


def gradients_of(model, losses):
    """For one loss after another, by parameter name."""
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    samples = []
    model.zero_grad()
    for loss in losses:
        loss.sum().backward()
        own = [torch.zeros_like(p) if p.grad is None else p.grad for p in trainable.values()]
        samples.append([each.to_dense().cpu().double() for each in own])
        model.zero_grad()
    return dict(zip(trainable, map(torch.stack, zip(*samples, strict=True)), strict=True))


def one_at_a_time(model, loss, batch):
    """For a tensor, or a dict of tensors, with the samples first."""
    if isinstance(batch, dict):
        rows = zip(*(each.split(1) for each in batch.values()), strict=True)
        return gradients_of(model, (loss(dict(zip(batch, row, strict=True))) for row in rows))
    return gradients_of(model, map(loss, batch.split(1)))


def entry_by_entry(model, loss, *batches):
    """The contract itself: one backward pass for each entry of each batch's losses."""
    entries = (loss(batch)[index] for batch in batches for index in range(len(loss(batch))))
    return gradients_of(model, entries)


def projected(x, seed, offset=0):
    return Matrix.seeded(x.shape[1], K, C, seed, offset).project(x).value


def _mask(features, size, key):
    return seeded_subset(features, min(features, size), key)


def _masked(gradients, seed):
    whole = concatenated(gradients)
    return projected(whole[:, _mask(whole.shape[1], 4 * K, stream(seed, 2))], seed)


def _factored(layer, gradients, seed):
    weight, *bias = gradients
    weight = weight.mT if type(layer).__name__ == "Conv1D" else weight
    whole = torch.cat([weight, *(each[..., None] for each in bias)], 2)
    rows, columns = (_mask(whole.shape[1 + j], 7, stream(seed, 3 + j)) for j in (0, 1))  # 7² ≥ 4K
    return projected(whole[:, rows][:, :, columns].flatten(1), seed)


def _shrunk(gradient, number):
    for j in (0, 1) if gradient.dim() == 3 else ():
        if (n := gradient.shape[1 + j]) > 512:
            side = Matrix.seeded(n, max(512, n // 8), 1, stream(SEED, 5 + 2 * number + j))
            gradient = side.project(gradient, 1 + j).value
    return gradient


def expected_layers(model, gradients, method):
    """For models in which no bias is shared, and a shared weight's layers are of like kinds."""
    layers, offset = {}, 0
    for number, (name, gradient) in enumerate(gradients.items()):
        layers.setdefault(name.rpartition(".")[0], []).append((number, gradient, offset))
        offset += gradient[0].numel()
    expected = {}
    for block, (name, own) in enumerate(layers.items()):
        layer, seed = model.get_submodule(name), stream(SEED, 5 + block)
        is_plain = {key for key, _ in layer.named_parameters()} <= {"weight", "bias"}
        is_plain &= own[0][1].dim() == 3  # and not a bias whose weight belongs to another layer
        is_linear = type(layer).forward in (nn.Linear.forward, nn.Embedding.forward)
        if method in ("exact", "twosided"):
            shrink = _shrunk if method == "twosided" else lambda gradient, _: gradient
            expected[name] = sum(
                projected(concatenated([shrink(gradient, number)]), SEED, start)
                for number, gradient, start in own
            )
        elif method == "factgrass" and is_plain and (is_linear or type(layer).__name__ == "Conv1D"):
            expected[name] = _factored(layer, [each[1] for each in own], seed)
        else:
            expected[name] = _masked([each[1] for each in own], seed)
    return expected


def expected_sketch(model, gradients, method="exact"):
    if method == "grass":
        return _masked(gradients.values(), SEED)
    return sum(expected_layers(model, gradients, method).values())


def make_sketcher(model, **options):
    return GradientSketcher(model, K, C, seed=SEED, **options)


def sketched(model, loss, *batches, **options):
    with make_sketcher(model, **options) as sketcher:
        return sketch_dataset(sketcher, batches, loss, progress=False)


def collected(model, loss, *batches, **options):
    with make_sketcher(model, **options) as sketcher:
        for batch in batches:
            sketcher.record(loss, batch).mean().backward()
        return sketcher.collect()


def rounding(device, dtype=torch.float32):
    """The dtype that rounds as a model's operations may. TF32 has as many digits as float16."""
    return torch.float16 if device.type == "cuda" and dtype == torch.float32 else dtype


def assert_rows_close(result, expected, dtype=torch.float64):
    """A gradient passes through some tens of roundings, and the sketch's sums cancel."""
    assert result.shape == expected.shape
    assert expected.norm() > 0
    errors = (result.cpu() - expected).norm(dim=1)
    factor = 16 if dtype.itemsize == 2 else 1024
    assert (errors <= factor * torch.finfo(dtype).eps * expected.norm(dim=1).mean()).all(), errors


@contextlib.contextmanager
def path(slow=None):
    """Expects one warning about the slow path that names `slow`, or none."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(each.message) for each in caught if "slow path" in str(each.message)]
    assert len(messages) == bool(slow), messages
    assert not slow or slow in messages[0]
    assert not [each for each in caught if str(each.message).startswith("running uncompiled")]


@contextlib.contextmanager
def unchecked_path():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*slow path(?!.*plain autograd)")
        yield


def needs(name):
    return pytest.importorskip(name)
