"""PReLU, with one slope and with one for each channel."""

import pytest
import torch
from support import normal
from torch import nn
from truth import (
    METHODS,
    assert_rows_close,
    collected,
    entry_by_entry,
    expected_sketch,
    path,
    sketched,
)

# The number of slopes, and the shape of a sample.
SHAPES = [(1, ()), (1, (1,)), (1, (4,)), (1, (4, 2, 5)), (4, (4,)), (3, (3, 3)), (4, (4, 2, 3, 2))]


class Network(nn.Module):
    """A frozen second layer has no tap, so the layout must pass through its autograd node."""

    def __init__(self, slopes, is_frozen=False):
        super().__init__()
        self.first = nn.PReLU(slopes)
        self.second = nn.PReLU(slopes).requires_grad_(not is_frozen)
        for layer in (self.first, self.second):
            nn.init.uniform_(layer.weight, -1, 1)

    def forward(self, x):
        y = self.second(self.first(x) - 1)
        return y.sin().reshape(len(x), -1).sum(1)


def check(model, loss, x, dtype=torch.float64):
    gradients = entry_by_entry(model, loss, x)
    for method in METHODS:
        expected = expected_sketch(model, gradients, method)
        for way in (sketched, collected):
            with path():
                result = way(model, loss, x, method=method)
            assert_rows_close(result, expected, dtype)


@pytest.mark.parametrize(("slopes", "shape"), SHAPES, ids=str)
def test_any_rank(device, dtype, slopes, shape):
    model = Network(slopes).to(device, dtype)
    check(model, model, normal(3, *shape, dtype=dtype, device=device), dtype)


@pytest.mark.parametrize("slopes", [1, 8])
def test_the_channels_last(device, dtype, slopes):
    model = Network(slopes).to(device, dtype)
    x = normal(3, 4, 5, 8, dtype=dtype, device=device).movedim(-1, 1)
    check(model, model, x, dtype)


@pytest.mark.parametrize("slopes", [1, 4])
def test_autocast(device, slopes):
    model = Network(slopes).to(device)
    loss = torch.autocast(device.type, torch.bfloat16)(model.forward)
    check(model, loss, normal(3, 4, 5, device=device), torch.bfloat16)


class Caller(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.layer = nn.PReLU()
        self.table = nn.Parameter(normal(1, 4, 5))
        self.call = call

    def forward(self, x):
        return self.call(self, x).sin().reshape(len(x), -1).sum(1)


CALLS = {
    "method": lambda m, x: x.prelu(m.layer.weight),
    "keywords": lambda m, x: torch.prelu(input=x, weight=m.layer.weight),
    "a slope with no dimensions": lambda m, x: torch.prelu(x, m.layer.weight[0]),
    "tokens first": lambda m, x: m.layer(x.transpose(0, 1)).transpose(0, 1),
    "rows that move": lambda m, x: m.layer(x.flip(0)).flip(0),
    "a shared input": lambda m, x: x * m.layer(m.table),
    "a shared input as long as the batch": lambda m, x: x[:, :3] * m.layer(m.table[0, :3]),
    "a constant input": lambda m, x: x * m.layer(m.table.detach()),
    "inputs with no dimensions": lambda m, x: torch.stack([m.layer(each.sum()) for each in x]),
}


@pytest.mark.parametrize("name", CALLS)
def test_other_calls(device, name):
    model = Caller(CALLS[name]).to(device, torch.float64)
    check(model, model, normal(3, 4, 5, dtype=torch.float64, device=device) - 0.5)


@pytest.mark.parametrize(("slopes", "shape"), SHAPES, ids=str)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_one_backward_pass(device, slopes, shape, is_frozen):
    model = Network(slopes, is_frozen).to(device)
    passes = []

    def loss(x):
        losses = model(x)
        losses.register_hook(passes.append)
        return losses

    sketched(model, loss, normal(3, *shape, device=device), audit="never")
    assert len(passes) == 1


@pytest.mark.parametrize(("slopes", "shape"), SHAPES, ids=str)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_compiled_model_stays_compiled(device, slopes, shape, is_frozen):
    torch.compiler.reset()
    model = Network(slopes, is_frozen).to(device, torch.float64)
    x = normal(3, *shape, dtype=torch.float64, device=device)
    expected = expected_sketch(model, entry_by_entry(model, model, x))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    graphs = []

    def loss(x):
        losses = compiled(x)
        graphs.append(losses.grad_fn.name())
        return losses

    with path():
        result = sketched(model, loss, x, x, audit="never")
    assert_rows_close(result, expected.repeat(2, 1))
    assert graphs[-1] == "CompiledFunctionBackward"
