"""Sketch i is the gradient of entry i of the losses. Other kinds of loss are refused."""

import copy

import pytest
import torch
from support import normal
from torch import nn
from torch.nn import functional
from torch.nn.functional import logsigmoid, mse_loss
from torch.utils import data
from torch.utils.checkpoint import checkpoint
from truth import (
    assert_rows_close,
    collected,
    entry_by_entry,
    expected_sketch,
    gradients_of,
    make_sketcher,
    path,
    sketched,
)

from sjlt.attribution import sketch_dataset, sketch_to_store

TOKENS = 3


class Mixer(nn.Module):
    """(samples, tokens, 4) to (samples, tokens, 2)"""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, x):
        return self.b(self.a(x).tanh().cumsum(1))


def make(device, samples):
    model = Mixer().to(device, torch.float64)
    return model, normal(samples, TOKENS, 4, dtype=torch.float64, device=device)


def per_token(y):
    return y.sin().sum(2)


def per_sample(y):
    return per_token(y).sum(1)


KEPT = torch.tensor([True, False, True, True, False])
REFUSED = {
    "a sum": (lambda y: y.sum(), 'a scalar.*reduction="none"'),
    "a mean": (lambda y: per_sample(y).sum() / len(y), "a scalar"),
    "a column": (lambda y: per_sample(y)[:, None], r"shape \[5, 1\].*sum\(1\)"),
    "a matrix": (per_token, r"shape \[5, 3\]"),
    "masked": (lambda y: per_sample(y)[KEPT], r"3 losses for 5.*where\(mask, 0\)"),
    "masked earlier": (lambda y: per_sample(y[KEPT]), "3 losses for 5"),
    "one is left": (lambda y: per_sample(y)[torch.arange(5) == 2], "1 losses for 5"),
    "none is left": (lambda y: per_sample(y)[KEPT & False], "0 losses for 5"),
    "each token": (lambda y: per_token(y).flatten(), "15 losses.*next_token_losses"),
    "some tokens": (lambda y: per_token(y)[KEPT].flatten(), "9 losses.*tokens"),
    "two terms": (lambda y: torch.stack([y.sin().sum(), y.square().sum()]), "share the 5 rows"),
}
both_ways = pytest.mark.parametrize("way", [sketched, collected])


@both_ways
@pytest.mark.parametrize("name", REFUSED)
def test_losses_that_are_not_one_for_each_sample(device, name, way):
    (model, x), (losses, message) = make(device, 5), REFUSED[name]
    with pytest.raises(ValueError, match=message):
        way(model, lambda x: losses(model(x)), x)


@both_ways
def test_the_fix_for_a_mask(device, way):
    model, x = make(device, 5)
    job = model, lambda x: per_sample(model(x)).where(KEPT.to(device), 0), x
    result = way(*job)
    assert_rows_close(result, expected_sketch(model, entry_by_entry(*job)))
    assert not result[~KEPT].any()


@both_ways
def test_sorted_losses_and_a_list_of_unpadded_samples(device, way):
    model, x = make(device, 5)
    texts = [own[: 1 + number % 3] for number, own in enumerate(x)]
    for job in [
        (model, lambda x: per_sample(model(x)).sort().values, x),
        (model, lambda own: torch.cat([per_sample(model(each[None])) for each in own]), texts),
    ]:
        with path():
            assert_rows_close(way(*job), expected_sketch(model, entry_by_entry(*job)))


def test_a_loss_for_each_token_beside_flat_targets(device):
    model, x = make(device, 2)

    def loss(batch):
        return mse_loss(per_token(model(batch[0])).flatten(), batch[1], reduction="none")

    job = model, loss, (x, x[..., 0].cos().flatten())
    with path("depends on its batch"):
        assert_rows_close(sketched(*job), expected_sketch(model, entry_by_entry(*job)))


@both_ways
@pytest.mark.parametrize("reentrant", [None, True])
def test_a_loss_that_reaches_no_parameter(way, reentrant):
    model, x = make("cpu", 3)
    twin = copy.deepcopy(model)

    def loss(x):
        if reentrant:
            return per_sample(checkpoint(twin, x.requires_grad_(), use_reentrant=True))
        return per_sample(twin(x))

    for other in (loss, lambda x: per_sample(model(x)).detach()):
        with pytest.raises(RuntimeError, match="reaches none"):
            way(model, other, x)


RANDOM = {
    "function": lambda y: functional.dropout(y, 0.1),
    "operator": lambda y: torch.dropout(y, 0.1, True),
    "module": nn.Dropout1d(0.5),
    "attention": lambda y: functional.scaled_dot_product_attention(y, y, y, dropout_p=0.1),
    "recurrent": lambda y: nn.GRU(2, 2, 2, dropout=0.1).double()(y)[0],
}


@pytest.mark.parametrize("name", RANDOM)
def test_dropout_anywhere_in_the_loss(name):
    model, x = make("cpu", 3)
    with pytest.raises(RuntimeError, match=r"applies dropout.*model\.eval\(\)"):
        sketched(model, lambda x: per_sample(RANDOM[name](model(x))), x)


def test_dropout_that_is_off_and_a_module_that_only_holds_a_rate():
    model, x = make("cpu", 3)

    def loss(x):
        return per_sample(functional.dropout(functional.dropout(model(x), 0.0), 0.5, False))

    assert len(sketched(model, loss, x)) == 3
    model.b.drop_prob = 0.1
    with pytest.raises(RuntimeError, match="b applies dropout"):
        sketched(model, loss, x)


@both_ways
def test_batch_statistics_anywhere_in_the_loss(way):
    model, x = make("cpu", 3)
    backbone = nn.BatchNorm1d(TOKENS).double().requires_grad_(False)
    for norm in (backbone, lambda x: functional.batch_norm(x, None, None, training=True)):
        with pytest.raises(RuntimeError, match=r"over the batch.*model\.eval\(\)"):
            way(model, lambda x, norm=norm: per_sample(model(norm(x))), x)
    assert not backbone.running_mean.any()


def test_a_loader_that_shuffles():
    model, x = make("cpu", 6)
    batches = data.BatchSampler(data.SubsetRandomSampler(range(6)), 2, False)
    spread = data.DistributedSampler(x, 1, 0)
    for options in ({"shuffle": True}, {"batch_sampler": batches}, {"sampler": spread}):
        loader = data.DataLoader(x, **options)
        job = {"sketcher": make_sketcher(model), "loss": lambda x: per_sample(model(x))}
        with pytest.raises(ValueError, match=r"shuffles.*iter\(loader\)"):
            sketch_dataset(batches=loader, **job)
        assert len(sketch_dataset(batches=iter(loader), progress=False, **job)) == 6


def test_pairs_of_rows_stay_one_sample(device, tmp_path):
    model, x = make(device, 10)
    pairs = x.view(5, 2, TOKENS, 4)

    def of_rows(rows):
        chosen, rejected = per_token(model(rows)).sum(1).chunk(2)
        return logsigmoid(chosen - rejected)

    def as_rows(own):
        return torch.stack(list(own), 1).flatten(0, 1)

    expected = expected_sketch(model, gradients_of(model, map(of_rows, pairs)))
    with path():
        assert_rows_close(sketched(model, of_rows, *map(as_rows, pairs.split(4))), expected)
    assert_rows_close(collected(model, of_rows, *map(as_rows, pairs.split(4))), expected)
    for size in (1, 2):
        with make_sketcher(model) as sketcher:
            options = {"batch_size": size, "collate_fn": as_rows}
            store = sketch_to_store(sketcher, pairs, of_rows, tmp_path / str(size), **options)
        assert_rows_close(store[:], expected, torch.float32)


def test_rows_that_are_selected_after_they_have_mixed(device):
    """As a graph network reads out one node of each graph."""
    model, x = make(device, 6)

    def loss(x):
        return per_token(model(x)).view(-1, 3, TOKENS).cumsum(1).flatten(0, 1)[2::3].sin().sum(1)

    expected = expected_sketch(model, gradients_of(model, map(loss, x.split(3))))
    assert_rows_close(sketched(model, loss, x), expected)


@pytest.mark.filterwarnings("ignore:.*slow path")
def test_a_first_input_that_all_samples_share(device):
    """As an operator network takes a grid, and then the functions."""
    model, grid = make(device, 6)
    functions = normal(4, 2, dtype=torch.float64, device=device)

    def loss(batch):
        return (model(batch[0]).sum(1) @ batch[1].T).sin().sum(0)

    alone = (loss((grid, own)) for own in functions.split(1))
    expected = expected_sketch(model, gradients_of(model, alone))
    assert_rows_close(sketched(model, loss, (grid, functions)), expected)
