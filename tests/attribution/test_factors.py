"""A sketcher's factors multiply the parameters' gradients."""

import pickle

import pytest
import torch
from torch import nn
from truth import METHODS, LearntPower, expected_layers, expected_sketch, one_at_a_time

from sjlt.attribution import GradientSketcher, scores, sketch_dataset, sketch_to_store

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
        ([1.0, 2.0], TypeError, "dict by parameter name"),
    ],
)
def test_bad_factors(factors, error, message):
    with pytest.raises(error, match=message):
        sketcher_of(network("cpu")[0], factors=factors)
