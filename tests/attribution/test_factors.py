"""A sketcher's factors multiply the parameters' gradients."""

import pickle

import pytest
import torch
from torch import nn
from truth import METHODS, LearntPower, expected_layers, expected_sketch, one_at_a_time, path

from sjlt.attribution import GradientSketcher, scores, sketch_dataset, sketch_to_store
from sjlt.attribution._explain import explain

FACTORS = {"0.weight": 3.0, "1.weight": 0.01, "1.bias": 50.0, "3.bias": 0.5}


def network(device, dtype=torch.float64, middle=nn.Tanh):
    layers = nn.Embedding(100, 6), nn.Linear(6, 5), middle(), nn.Linear(5, 3)
    model = nn.Sequential(*layers).to(device, dtype)
    return model, lambda ids: model(ids).square().sum((1, 2))


def texts(device):
    return torch.randint(100, (5, 4), device=device)


def sketcher_of(model, **options):
    return GradientSketcher(model, 12, 2, seed=3, **options)


@pytest.mark.filterwarnings("ignore:taking the slow path")
@pytest.mark.parametrize("middle", [nn.Tanh, LearntPower])
@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_the_sketch_is_that_of_the_scaled_gradient(device, method, per_layer, middle):
    model, loss = network(device, middle=middle)
    ids = texts(device)
    gradients = one_at_a_time(model, loss, ids)
    scaled = {name: each * FACTORS.get(name, 1) for name, each in gradients.items()}
    options = {"method": method, "per_layer": per_layer}
    sketcher = sketcher_of(model, factors=FACTORS, **options)
    found = sketch_dataset(sketcher, [ids], loss, progress=False)
    expected = (expected_layers if per_layer else expected_sketch)(model, scaled, method)
    torch.testing.assert_close(found, expected)


def with_sides(device, words, width):
    """A tied table, and matrices with and without a bias. A side of over 512 shrinks."""
    table = nn.Embedding(words, width)
    layers = nn.Linear(width, 7), nn.Tanh(), nn.Linear(7, width, bias=False)
    model = nn.Sequential(table, *layers, nn.Linear(width, words, bias=False))
    model[4].weight = table.weight
    model.to(device, torch.float64)
    factors = {
        name: tuple(0.1 + 5 * torch.rand(size, dtype=torch.float64) for size in parameter.shape)
        for name, parameter in model.named_parameters()
        if parameter.dim() == 2
    }
    return model, lambda ids: model(ids).sin().sum((1, 2)), factors | {"1.bias": 3.0}


@pytest.mark.parametrize("way", ["plain", "slow", "compiled", "recorded", "explained"])
@pytest.mark.parametrize(("words", "width"), [(30, 6), (2100, 6), (30, 2100), (600, 520)])
def test_a_factor_for_each_row_and_column(device, words, width, way):
    model, loss, factors = with_sides(device, words, width)
    ids = torch.randint(words, (3, 4), device=device)
    scaled = {
        name: each * (torch.outer(*factors[name]) if each.dim() == 3 else factors[name])
        for name, each in one_at_a_time(model, loss, ids).items()
    }
    expected = expected_sketch(model, scaled, "twosided")
    sketcher = sketcher_of(model, method="twosided", factors=factors)
    if way == "explained":
        direction = torch.randn(12, dtype=torch.float64)
        score = explain(sketcher, direction, ids[:1], loss).score
        assert score == pytest.approx(float(expected[0] @ direction))
        return
    if way == "recorded":
        sketcher.record(loss, ids).sum().backward()
        torch.testing.assert_close(sketcher.collect().cpu(), expected)
        return
    if way == "slow":
        model[1].weight.register_hook(lambda gradient: gradient)
    if way == "compiled":
        torch.compiler.reset()
        loss = torch.compile(loss, backend="aot_eager")
    with path("1.weight" if way == "slow" else None):
        torch.testing.assert_close(
            sketch_dataset(sketcher, [ids, ids], loss, progress=False)[3:], expected
        )


def test_other_factors_of_rows_are_noticed():
    model, loss, factors = with_sides("cpu", 30, 6)
    ids = torch.randint(30, (3, 4))

    def sketches():
        sketcher = sketcher_of(model, method="twosided", factors=factors)
        return sketch_dataset(sketcher, [ids], loss, progress=False)

    first = sketches()
    assert scores(sketches(), first).shape == (3, 3)
    rows, _ = factors["3.weight"]
    rows[rows.argmin()] *= 1.001
    with pytest.raises(ValueError, match="factors"):
        scores(sketches(), first)


def test_record_and_a_pickle_keep_the_factors(device):
    model, loss = network(device)
    ids = texts(device)
    sketcher = sketcher_of(model, factors=FACTORS)
    expected = sketch_dataset(sketcher, [ids], loss, progress=False)
    copied_model, copy = pickle.loads(pickle.dumps((model, sketcher)))
    copy.record(lambda x: copied_model(x).square().sum((1, 2)), ids).mean().backward()
    torch.testing.assert_close(copy.collect().cpu(), expected)


def test_adams_steps_are_scaled(device):
    model, loss = network(device)
    ids = texts(device)
    adam = torch.optim.Adam(model.parameters())
    loss(ids).sum().backward()
    adam.step()
    options = {"optimizer": adam, "per_layer": True}
    plain = sketch_dataset(sketcher_of(model, **options), [ids], loss, progress=False)
    sketcher = sketcher_of(model, factors={"1.weight": 7, "1.bias": 7}, **options)
    found = sketch_dataset(sketcher, [ids], loss, progress=False)
    torch.testing.assert_close(found, plain | {"1": 7 * plain["1"]})


def test_a_large_factor_does_not_overflow_in_float16(device):
    model, loss = network(device, torch.float16)
    ids = texts(device)
    plain = sketch_dataset(sketcher_of(model), [ids], loss, progress=False)
    factors = {name: 2.0**30 for name, _ in model.named_parameters()}
    found = sketch_dataset(sketcher_of(model, factors=factors), [ids], loss, progress=False)
    torch.testing.assert_close(found / 2**30, plain)


@pytest.mark.parametrize("has_factors_first", [False, True])
def test_sketches_with_other_factors_are_not_mixed(tmp_path, has_factors_first):
    model, loss = network("cpu", torch.float32)
    ids = texts("cpu")
    sketchers = [sketcher_of(model), sketcher_of(model, factors=FACTORS)]
    first, second = reversed(sketchers) if has_factors_first else sketchers
    store = sketch_to_store(first, ids, loss, tmp_path, batch_size=2, progress=False)
    with pytest.raises(ValueError, match="factors differ"):
        sketch_to_store(second, ids, loss, tmp_path, batch_size=2, progress=False)
    with pytest.raises(ValueError, match="factors differ"):
        scores(sketch_dataset(second, [ids], loss, progress=False), store)
    assert scores(sketch_dataset(first, [ids], loss, progress=False), store).shape == (5, 5)


@pytest.mark.parametrize(
    ("factors", "error", "message"),
    [
        ({"1": 2.0}, ValueError, "'1', which is no trainable"),
        ({"1.bias": 0.0}, ValueError, "positive and finite.*1.bias"),
        ({"1.bias": float("nan")}, ValueError, "positive and finite"),
        ({"1.weight": (torch.ones(6), torch.ones(5))}, ValueError, r"shapes \[\[6\], \[5\]\]"),
        ({"1.bias": [1.0] * 5}, ValueError, "each row of a matrix"),
        ({"1.weight": (torch.ones(5), torch.zeros(6))}, ValueError, "not all of 1.weight's"),
        ({"1.weight": (torch.ones(5), torch.ones(6))}, ValueError, "must be 'twosided'"),
        ([1.0, 2.0], TypeError, "dict by parameter name"),
    ],
)
def test_bad_factors(factors, error, message):
    with pytest.raises(error, match=message):
        sketcher_of(network("cpu")[0], factors=factors)
