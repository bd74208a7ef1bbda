"""A vector that is not one loss for each input row counts as its sum, unless it groups the rows."""

import pytest
import torch
from support import normal
from torch import nn
from torch.nn.functional import logsigmoid, mse_loss
from truth import (
    assert_rows_close,
    expected_sketch,
    gradients_of,
    make_sketcher,
    one_at_a_time,
    path,
    sketched,
)

from sjlt.attribution import sketch_to_store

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


LOSSES = {
    "masked": lambda y, b: per_token(y).sum(1)[b["kept"][:, 0]],
    "masked earlier": lambda y, b: per_token(y[b["kept"][:, 0]]).sum(1),
    "in a column": lambda y, b: per_token(y).sum(1, keepdim=True)[b["kept"][:, 0]],
    "each token": lambda y, b: per_token(y).flatten(),
    "some tokens": lambda y, b: per_token(y)[b["kept"]],
    "some flat tokens": lambda y, b: per_token(y).flatten()[b["kept"].flatten()],
    "each output": lambda y, b: y.sin().sum((0, 1)),
    "two terms": lambda y, b: torch.stack([y.sin().sum(), y.square().sum()]),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("order", [1, -1])
def test_one_row_for_each_input_row(device, name, order):
    """The batches keep all, some, one and none of their rows, and as many as there are tokens."""
    model, x = make(device, 26)
    firsts = [[1] * 5, [1, 0, 0, 0, 1], [0, 0, 1, 0, 0], [0] * 4, [1, 0, 1, 1, 0], [1], [0]]
    kept = torch.zeros(26, TOKENS, dtype=torch.bool, device=device)
    kept[:, 0] = torch.tensor([flag for own in firsts for flag in own])
    kept[1], kept[24] = True, True
    sizes, calls = [len(own) for own in firsts], []
    pairs = zip(x.split(sizes), kept.split(sizes), strict=True)
    batches = [{"x": own, "kept": flags} for own, flags in pairs][::order]

    def loss(batch):
        calls.append(batch)
        return LOSSES[name](model(batch["x"]), batch)

    with path():
        result = sketched(model, loss, *batches)
    assert len(calls) == len(batches)
    whole = {key: torch.cat([each[key] for each in batches]) for key in ("x", "kept")}
    assert_rows_close(result, expected_sketch(model, one_at_a_time(model, loss, whole)))


@pytest.mark.parametrize("samples", [1, 4])
def test_a_loss_for_each_token_beside_flat_targets(device, samples):
    model, x = make(device, samples)
    targets = x[..., 0].cos()

    def loss(batch):
        return mse_loss(per_token(model(batch[0])).flatten(), batch[1], reduction="none")

    alone = map(loss, zip(x.split(1), targets, strict=True))
    expected = expected_sketch(model, gradients_of(model, alone))
    with path():
        assert_rows_close(sketched(model, loss, (x, targets.flatten())), expected)


@pytest.mark.filterwarnings("ignore:.*slow path")
@pytest.mark.parametrize("is_sorted", [False, True])
def test_as_many_losses_as_rows_by_chance(device, tmp_path, is_sorted):
    model, x = make(device, 4)
    kept = torch.tensor([[1, 1, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0]], device=device).bool()

    def loss(batch):
        losses = per_token(model(batch["x"]))
        return losses.sum(1).sort().values if is_sorted else losses[batch["kept"]]

    batch = {"x": x, "kept": kept}
    expected = expected_sketch(model, one_at_a_time(model, loss, batch))
    assert_rows_close(sketched(model, loss, batch), expected)
    dataset = [{"x": own, "kept": flags} for own, flags in zip(x, kept, strict=True)]
    for size in (1, 3, 4):
        with make_sketcher(model) as sketcher:
            store = sketch_to_store(sketcher, dataset, loss, tmp_path / str(size), batch_size=size)
        assert_rows_close(store[:], expected, torch.float32)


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
    for size in (1, 2):  # one loss for two rows might be a sum, but a store knows better
        with make_sketcher(model) as sketcher:
            options = {"batch_size": size, "collate_fn": as_rows}
            store = sketch_to_store(sketcher, pairs, of_rows, tmp_path / str(size), **options)
        assert_rows_close(store[:], expected, torch.float32)


@pytest.mark.filterwarnings("ignore:.*slow path")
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


@pytest.mark.parametrize("name", ["masked", "some tokens", "two terms"])
def test_on_the_slow_path(device, name):
    model, x = make(device, 5)
    batch = {"x": x, "kept": x[..., 0] > 0}
    batch["kept"][:, 0] = torch.tensor([1, 0, 1, 1, 0])

    def loss(batch):
        return LOSSES[name](model(batch["x"]).sigmoid() ** model.b.bias, batch)

    expected = expected_sketch(model, one_at_a_time(model, loss, batch))
    with path("b.bias"):
        assert_rows_close(sketched(model, loss, batch, batch), expected.repeat(2, 1))
