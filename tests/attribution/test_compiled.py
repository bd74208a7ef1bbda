"""Sketching under torch.compile."""

import families
import pytest
import torch
from families import build
from support import needs_cuda
from truth import (
    METHODS,
    LearntPower,
    assert_rows_close,
    collected,
    expected_sketch,
    make_sketcher,
    one_at_a_time,
    path,
    sketched,
)

from sjlt.attribution import sketch_dataset


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compile_whole(model, backend="aot_eager"):
    model.compile(fullgraph=True, backend=backend)


@pytest.mark.parametrize(
    "maker",
    [families.llama, families.gpt2, families.t5, families.vit, families.checkpointed],
    ids=lambda maker: maker.__name__,
)
def test_one_graph_on_the_fast_path(device, maker):
    model, losses, make_batch = build(maker, device)
    batch = make_batch(5, 5)
    expected = expected_sketch(model, one_at_a_time(model, losses, batch), "twosided")
    with make_sketcher(model, method="twosided") as sketcher, path():
        compile_whole(model)
        for _ in range(2):
            result = sketch_dataset(sketcher, [batch, batch], losses, progress=False)
            assert_rows_close(result, expected.repeat(2, 1), torch.float32)


def network(device):
    layers = [torch.nn.Linear(1600, 6), torch.nn.LayerNorm(6), torch.nn.ReLU(inplace=True)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(6, 3)).to(device, torch.float64)
    batches = [torch.randn(n, 4, 1600, dtype=torch.float64, device=device) for n in (3, 3, 2, 5)]
    return model, batches


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_model_that_was_compiled_and_run_before(device, backend):
    model, batches = network(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)

    def losses(x):
        return compiled(x).sin().sum((1, 2))

    batches = batches[:2] if backend == "inductor" and device.type == "cpu" else batches
    gradients = one_at_a_time(model, lambda x: model(x).sin(), torch.cat(batches))
    losses(batches[0]).sum().backward()
    for method in METHODS if backend == "aot_eager" else ["twosided"]:
        if method == "factgrass":  # the compiler allows only eight versions of a function
            torch.compiler.reset()
        with path():
            result = sketched(
                compiled if method == "exact" else model, losses, *batches, method=method
            )
        assert_rows_close(result, expected_sketch(model, gradients, method))


def test_a_loss_inside_the_compiled_code(device):
    model, batches = network(device)
    loss = torch.compile(lambda x: model(x).sin().sum((1, 2)), fullgraph=True, backend="aot_eager")
    expected = expected_sketch(model, one_at_a_time(model, lambda x: model(x).sin(), batches[0]))
    with path():
        assert_rows_close(sketched(model, loss, *[batches[0]] * 3), expected.repeat(3, 1))


def test_layers_share_their_compiled_code_and_so_do_sketchers(device):
    layers = [torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(12)]
    model = torch.nn.Sequential(*layers).to(device, torch.float64)
    x = torch.randn(3, 4, dtype=torch.float64, device=device)

    def losses(x):
        return model(x).sum(1)

    expected = expected_sketch(model, one_at_a_time(model, losses, x))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in layers:
        layer.forward = torch.compile(layer.forward, fullgraph=True, backend=backend)
    for _ in range(3):
        assert_rows_close(sketched(model, losses, x), expected)
    assert len(graphs) == 2  # the first layer's input needs no gradient


def test_the_slow_path(device):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), LearntPower()).to(device, torch.float64)
    x = torch.randn(3, 4, dtype=torch.float64, device=device)
    expected = expected_sketch(model, one_at_a_time(model, model, x))
    compiled = torch.compile(model, backend="aot_eager")
    with path("1.weight"):
        assert_rows_close(sketched(model, lambda x: compiled(x).sum(1), x), expected)


@pytest.mark.parametrize("is_warm", [False, True])
def test_recording(device, is_warm):
    model, losses, make_batch = build(families.gpt2, device)
    batch = make_batch(3, 5)
    expected = expected_sketch(model, one_at_a_time(model, losses, batch))
    model.compile(backend="aot_eager")
    if is_warm:
        losses(batch).sum().backward()
    assert_rows_close(collected(model, losses, batch), expected, torch.float32)


@needs_cuda
def test_cuda_graphs_do_not_skip_the_taps():
    model, batches = network(torch.device("cuda"))
    compiled = torch.compile(model, mode="reduce-overhead")
    batches = [batches[0] * scale for scale in range(1, 6)]
    gradients = one_at_a_time(model, lambda x: model(x).sin(), torch.cat(batches))
    result = sketched(model, lambda x: compiled(x).sin().sum((1, 2)), *batches)
    assert_rows_close(result, expected_sketch(model, gradients))
