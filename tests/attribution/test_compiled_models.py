"""Every model of the other tests, compiled."""

import families
import pytest
import test_adam
import test_hard_models
import test_random_models
import test_recording
import test_rules
import test_sketcher
import torch
from support import normal
from torch import nn
from torch.nn import functional
from truth import (
    assert_rows_close,
    entry_by_entry,
    expected_sketch,
    one_at_a_time,
    path,
    sketched,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:enable_nested_tensor"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def check(
    model, loss, batch, slow=None, dtype=torch.float64, fullgraph=False, stays_compiled=False
):
    expected = expected_sketch(model, entry_by_entry(model, loss, batch))
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=fullgraph)
    last_graph = []

    def watched(batch):
        losses = compiled(batch)
        last_graph[:] = [losses.grad_fn.name()]
        return losses

    with path(slow):
        # Only the first batch is audited, or the first two if the code runs uncompiled.
        assert_rows_close(sketched(model, watched, *[batch] * 3), expected.repeat(3, 1), dtype)
    assert not stays_compiled or last_graph == ["CompiledFunctionBackward"]


@pytest.mark.parametrize(
    "maker", [*families.FAST, *families.SLOW], ids=lambda maker: maker.__name__
)
def test_a_family(device, maker):
    model, losses, make_batch = families.build(maker, device)
    check(model, losses, make_batch(3, 5), families.SLOW.get(maker), torch.float32)


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("maker", [test_sketcher.language, test_sketcher.vision])
def test_no_false_alarm_in_16_bits_that_only_the_compiler_sees(device, maker, narrow, is_autocast):
    model, x = test_sketcher.build(maker, device, torch.float32 if is_autocast else narrow)

    def loss(x):
        with torch.autocast(device.type, narrow, enabled=is_autocast):
            return test_sketcher.loss(model(x).float() / 16)

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    with path():
        result = sketched(model, torch.compile(loss, backend=backend), x, x, method="twosided")
    assert result.isfinite().all()


def test_code_that_the_compiler_fails_on_runs_uncompiled(device):
    model, x = nn.Linear(4, 4).to(device, torch.float64), test_hard_models.cube(device, 3)

    def loss(x):
        return model(x).sin().sum((1, 2))

    def failing(graph, inputs):
        raise NotImplementedError("no such backend")

    with pytest.warns(UserWarning, match="running uncompiled, as the compiler failed"):
        result = sketched(model, torch.compile(loss, backend=failing), x)
    assert_rows_close(result, expected_sketch(model, entry_by_entry(model, loss, x)))


@pytest.mark.parametrize("name", test_hard_models.CASES)
def test_a_hard_model(device, name):
    call, slow = test_hard_models.CASES[name]
    check(*test_hard_models.build(call, device), test_hard_models.cube(device), slow)


@pytest.mark.parametrize("name", test_hard_models.INTERACTIONS)
def test_samples_that_interact(device, name):
    job = test_hard_models.build(test_hard_models.INTERACTIONS[name], device)
    check(*job, test_hard_models.cube(device, 3), "depends on its batch")


@pytest.mark.parametrize("name", test_rules.LAYERS)
def test_a_layer(device, name):
    make, shape = test_rules.LAYERS[name]
    layer = make().to(device, torch.float64).eval()
    x = normal(3, *shape, dtype=torch.float64, device=device)
    x = torch.randint(5, x.shape, device=device) if "embedding" in name else x
    check(layer, lambda x: layer(x).sin().flatten(1).sum(1), x)


@pytest.mark.parametrize("maker", [test_sketcher.language, test_sketcher.vision])
def test_tied_reused_and_frozen_weights(device, maker):
    model, x = test_sketcher.build(maker, device)
    check(model, lambda x: test_sketcher.loss(model(x)), x, fullgraph=True, stays_compiled=True)


@pytest.mark.parametrize("step", test_random_models.STEPS, ids=lambda step: step.__name__)
def test_a_step_that_moves_rows(device, step):
    model = test_random_models.Model([(step, 0, None)]).to(device, torch.float64)
    batch = test_random_models.make_batch(4, 3, False, device)
    check(model, model, batch, "share rows" if step is test_random_models.gate else None)


def test_the_models_for_adam_and_for_recording(device):
    model = test_adam.Net().to(device, torch.float64)
    check(model, model, torch.randint(70, (5, 3), device=device))
    for sorts in (False, True):
        model, x, _ = test_recording.make(device, sorts)
        check(model, model, x)


def test_matrices_that_shrink(device):
    model = test_rules.Wide(slow=False).to(device, torch.float64)
    ids = torch.randint(4200, (2, 3), device=device)

    def loss(ids):
        return model(ids).sin().sum((1, 2))

    expected = expected_sketch(model, one_at_a_time(model, loss, ids), "twosided")
    with path():
        result = sketched(model, torch.compile(loss, backend="aot_eager"), ids, method="twosided")
    assert_rows_close(result, expected)


def loop_that_reads_attributes(layers, h):
    for layer in layers:
        torch._dynamo.graph_break()
        h = layer(h)
        if h.is_cuda:
            h = h + 1
        if h.requires_grad:
            h = h.tanh()
    return h


def loop_that_reads_values(layers, h):
    for layer in layers:
        h = layer(h)
        if h.isnan().any():
            raise ValueError
        h = h.tanh() if h.abs().max() > 0 else h
    return h


def transposed_weights(layers, h):
    h = (h @ layers[0].weight.T).tanh()
    return functional.linear(h @ layers[1].weight.t(), layers[2].weight.mT)


@pytest.mark.parametrize("call", [loop_that_reads_attributes, loop_that_reads_values])
def test_a_graph_break_in_a_loop(device, call):
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)).to(device, torch.float64)
    check(layers, lambda x: call(layers, x).sin().sum((1, 2)), test_hard_models.cube(device, 3))


def test_transposed_weights(device):
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)).to(device, torch.float64)
    job = layers, lambda x: transposed_weights(layers, x).sin().sum((1, 2))
    check(*job, test_hard_models.cube(device, 3), fullgraph=True, stays_compiled=True)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("kind", ["attention", "encoder"])
def test_stock_attention(device, kind, batch_first, fullgraph):
    if kind == "attention":
        layer = nn.MultiheadAttention(4, 2, batch_first=batch_first)
    else:
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first)
    layer.to(device, torch.float64).eval()

    def loss(x):
        x = x if batch_first else x.transpose(0, 1)
        y = layer(x, x, x)[0] if kind == "attention" else layer(x)
        return y.sin().sum((1, 2) if batch_first else (0, 2))

    check(layer, loss, test_hard_models.cube(device, 3), fullgraph=fullgraph)


def test_a_loss_that_takes_a_gradient(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(device, torch.float64)

    def loss(x):
        x = x.clone().requires_grad_()
        (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slopes.square().sum((1, 2))

    x = test_hard_models.cube(device, 3)
    expected = expected_sketch(model, entry_by_entry(model, loss, x))
    with path("holds a gradient"):
        assert_rows_close(sketched(model, torch.compile(loss, backend="aot_eager"), x), expected)
