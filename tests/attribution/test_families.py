"""Common model families against one backward pass for each sample."""

import families
import pytest
import torch
from families import FAST, SLOW, build
from truth import (
    METHODS,
    assert_rows_close,
    collected,
    expected_sketch,
    make_sketcher,
    one_at_a_time,
    path,
    sketched,
    unchecked_path,
)

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")
SHAPES = {"ordinary": (3, 7), "one": (1, 7), "square": (5, 5)}
# Hugging Face computes norms and softmaxes in float32, whatever the model's dtype.
ROUNDING = torch.float32


def each(makers):
    return pytest.mark.parametrize("maker", makers, ids=lambda maker: maker.__name__)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@each([*FAST, *SLOW])
def test_every_method(device, maker, shape):
    model, losses, make_batch = build(maker, device)
    batch = make_batch(*shape)
    gradients = one_at_a_time(model, losses, batch)
    for method in METHODS:
        # With one sample, more operations have a fast path.
        is_known = shape[0] > 1 or maker in FAST
        with path(SLOW.get(maker)) if is_known else unchecked_path():
            result = sketched(model, losses, batch, method=method)
        assert_rows_close(result, expected_sketch(model, gradients, method), ROUNDING)


@each([*FAST, *SLOW])
def test_batches_of_changing_shapes(device, maker):
    model, losses, make_batch = build(maker, device)
    batches = [make_batch(*shape) for shape in [(3, 7), (5, 5), (2, 6), (1, 4), (4, 4)]]
    expected = [expected_sketch(model, one_at_a_time(model, losses, each)) for each in batches]
    with path(SLOW.get(maker)):
        assert_rows_close(sketched(model, losses, *batches), torch.cat(expected), ROUNDING)


@each(FAST)
def test_the_fast_path_has_one_pass_or_one_more_to_measure(device, maker):
    model, losses, make_batch = build(maker, device)
    calls, passes = [], []

    def loss(batch):
        calls.append(batch)
        values = losses(batch)
        values.register_hook(passes.append)
        return values

    sketched(model, loss, *[make_batch(3, n) for n in (7, 6, 3)], method="twosided")
    audits = 2
    assert len(calls) == 3
    assert len(passes) == audits + (6 if maker in families.MEASURED else 3)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@each(FAST)
def test_recording_changes_neither_outputs_nor_gradients(device, maker, shape):
    model, losses, make_batch = build(maker, device)
    batch = make_batch(*shape)
    expected = expected_sketch(model, one_at_a_time(model, losses, batch))

    def step(values):
        values.mean().backward()
        gradients = [each.grad for each in model.parameters()]
        model.zero_grad()
        return values.detach(), gradients

    plain = step(losses(batch))
    with make_sketcher(model) as sketcher:
        for _ in range(2):
            # On a GPU, atomic additions make even the plain pass differ from itself.
            exactly = {"rtol": 0, "atol": 0} if device.type == "cpu" else {}
            torch.testing.assert_close(step(sketcher.record(losses, batch)), plain, **exactly)
            assert_rows_close(sketcher.collect(), expected, ROUNDING)


@each(SLOW)
def test_recording_names_what_it_cannot_serve(device, maker):
    model, losses, make_batch = build(maker, device)
    with pytest.raises(RuntimeError, match=f"{SLOW[maker]}.*sketch_dataset"):
        collected(model, losses, make_batch(3, 7))


@pytest.mark.parametrize("precision", ["autocast", "bfloat16"])
@each([families.llama, families.gpt2, families.t5, families.vit, families.transformer])
def test_16_bits(device, maker, precision):
    dtype = torch.float32 if precision == "autocast" else torch.bfloat16
    model, losses, make_batch = build(maker, device, dtype)

    def loss(batch):
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
            return losses(batch).float()

    batch = make_batch(5, 5)
    gradients = one_at_a_time(model, loss, batch)
    for method in METHODS:
        with path(SLOW.get(maker)):
            result = sketched(model, loss, batch, method=method)
        assert result.dtype == torch.float32
        assert_rows_close(result, expected_sketch(model, gradients, method), torch.bfloat16)


def test_a_recurrent_layer_in_eval_mode(device):
    model, losses, make_batch = build(families.lstm, device)
    batch = make_batch(3, 7)
    expected = expected_sketch(model, one_at_a_time(model, losses, batch))
    model.eval()
    with path(SLOW[families.lstm]):
        assert_rows_close(sketched(model, losses, batch), expected)
    assert not model[0].training
