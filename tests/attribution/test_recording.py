"""record and collect in training loops."""

import copy
import gc
import weakref

import families
import pytest
import torch
from support import normal
from torch import nn
from torch.utils.data import DataLoader
from truth import (
    assert_rows_close,
    entry_by_entry,
    expected_sketch,
    gradients_of,
    make_sketcher,
    needs,
    sketched,
)


class Net(nn.Module):
    def __init__(self, sorts):
        super().__init__()
        self.a, self.b, self.places = nn.Linear(4, 4), nn.Linear(4, 2), nn.Embedding(3, 4)
        self.sorts = sorts

    def forward(self, x):
        order = x[:, 0, 0].argsort() if self.sorts else slice(None)
        self.hidden = self.a(x[order] + self.places(torch.arange(3, device=x.device))).tanh()
        losses = self.b(self.hidden).sin().sum((1, 2))
        return losses[order.argsort()] if self.sorts else losses


def make(device="cpu", sorts=False, dtype=torch.float64):
    model, x = Net(sorts).to(device, dtype), normal(5, 3, 4, dtype=dtype, device=device)
    return model, x, expected_sketch(model, entry_by_entry(model, model, x))


def gradients(model):
    found = [each.grad for each in model.parameters()]
    model.zero_grad()
    return found


def by_buffer(losses, model):
    """The sum forgets that its terms were recorded."""
    total = torch.zeros_like(losses.detach())
    total[:] = losses
    total.sum().backward()


def in_place(losses, model):
    losses /= 3
    total = losses.sum()
    total += 1
    total.backward()


def twice(losses, model):
    losses[:2].sum().backward(retain_graph=True)
    losses[2:].sum().backward()


def steps(n, like):
    return torch.arange(n).to(like)


BACKWARDS = {
    "mean": lambda losses, m: losses.mean().backward(),
    "weights": lambda losses, m: losses.backward(steps(5, losses) - 1.5),
    "a zero weight": lambda losses, m: (losses * steps(5, losses)).sum().backward(),
    "extreme weights": lambda losses, m: (losses * 1e-70 ** steps(5, losses)).sum().backward(),
    "not linear": lambda losses, m: torch.autograd.backward([losses.logsumexp(0)]),
    "weight decay": lambda losses, m: (losses.mean() + m.a.weight.square().sum()).backward(),
    "a term on an activation": lambda losses, m: (losses.mean() + m.hidden.std()).backward(),
    "some inputs": lambda losses, m: losses.sum().backward(inputs=[m.b.bias]),
    "the largest": lambda losses, m: losses.topk(2).values.mean().backward(),
    "by a buffer": by_buffer,
    "in place": in_place,
    "twice": twice,
}


@pytest.mark.parametrize("sorts", [False, True])
@pytest.mark.parametrize("name", BACKWARDS)
def test_the_backward_pass_changes_no_sketch_and_the_sketcher_no_gradient(device, name, sorts):
    model, x, expected = make(device, sorts)
    BACKWARDS[name](model(x), model)
    plain = gradients(model)
    with make_sketcher(model) as sketcher:
        BACKWARDS[name](sketcher.record(model, x), model)
        assert_rows_close(sketcher.collect(), expected)
    torch.testing.assert_close(gradients(model), plain, rtol=0, atol=1e-14 * (device.type != "cpu"))


@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_grad(create_graph):
    model, x, expected = make()
    with make_sketcher(model) as sketcher:
        total = sketcher.record(model, x.requires_grad_()).sum()
        (gradient,) = torch.autograd.grad(total, x, create_graph=create_graph)
        if create_graph:
            (total + gradient.square().sum()).backward()
        assert_rows_close(sketcher.collect(), expected)


@pytest.mark.parametrize("sorts", [False, True])
def test_accumulation_keeps_the_order_of_recording(device, sorts):
    model, x, expected = make(device, sorts)
    with make_sketcher(model) as sketcher:
        first, second, third = (sketcher.record(model, own) for own in x.split(2))
        model(x).sum().backward()  # not watched
        (third.sum() / 3).backward()
        torch.cat([second, first]).mean().backward()
        assert_rows_close(sketcher.collect(), expected)


@pytest.mark.parametrize("sorts", [False, True])
@pytest.mark.parametrize("scale", [2.0**10, 2.0**28])
def test_a_grad_scaler_also_as_it_overflows(device, sorts, scale):
    model, x, expected = make(device, sorts, torch.float32)
    scaler = torch.amp.GradScaler(device.type, scale)
    with make_sketcher(model) as sketcher:
        with torch.autocast(device.type, torch.float16):
            losses = sketcher.record(model, x)
        scaler.scale(losses.mean()).backward()
        assert_rows_close(sketcher.collect(), expected, torch.float16)
    assert model.b.weight.grad.isfinite().all() == (scale < 2**16)


def test_dropout_gives_the_gradients_of_the_masks_drawn(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1), nn.Flatten(0))
    model, x = model.to(device, torch.float64), normal(3, 4, dtype=torch.float64, device=device)

    def seeded(x):
        torch.manual_seed(1)
        return model(x)

    expected = expected_sketch(model, gradients_of(model, (seeded(x)[i] for i in range(3))))
    with make_sketcher(model) as sketcher:
        sketcher.record(seeded, x).mean().backward()
        assert_rows_close(sketcher.collect(), expected)


def test_collecting_too_early_loses_nothing():
    model, x, expected = make()
    with make_sketcher(model) as sketcher:
        model(x).sum().backward()
        with pytest.raises(RuntimeError, match=r"nothing to collect.*sketcher\.record"):
            sketcher.collect()
        losses = sketcher.record(model, x)
        with pytest.raises(RuntimeError, match="no whole backward pass"):
            sketcher.collect()
        losses.sum().backward()
        sketcher.record(model, x)
    assert_rows_close(sketcher.collect(), expected)


def test_a_retained_gradient_is_that_of_the_users_pass():
    model, x, _ = make(sorts=True)

    def losses(x):
        values = model(x)
        model.hidden.retain_grad()
        return values

    losses(x).mean().backward()
    plain = model.hidden.grad
    make_sketcher(model).record(losses, x).mean().backward()
    assert model.hidden.grad.equal(plain)


def test_no_graph_waits_for_the_garbage_collector():
    model, x, _ = make(sorts=True)
    sketcher = make_sketcher(model)
    sketcher.record(model, x).sum().backward()
    gc.disable()
    try:
        sketcher.record(model, x).sum().backward(retain_graph=True)
        hidden = weakref.ref(model.hidden.untyped_storage())
        del model.hidden
        assert hidden() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("maker", [families.gpt2, families.checkpointed, families.t5])
def test_two_sketchers_and_a_data_set_between_the_passes(device, maker):
    model, losses, make_batch = families.build(maker, device)
    batch = make_batch(3, 5)
    truth = entry_by_entry(model, losses, batch)
    with make_sketcher(model) as exact, make_sketcher(model, method="grass") as grass:
        with pytest.raises(RuntimeError, match="must not call record"):
            exact.record(lambda batch: grass.record(losses, batch), batch)
        grass.reset()
        values, others = exact.record(losses, batch), grass.record(losses, batch)
        between = sketched(model, losses, batch)
        (values + others).mean().backward()
        for result in (between, exact.collect()):
            assert_rows_close(result, expected_sketch(model, truth), torch.float32)
        assert_rows_close(grass.collect(), expected_sketch(model, truth, "grass"), torch.float32)


@pytest.mark.parametrize("maker", [families.checkpointed, families.reentrant])
def test_checkpoints_that_were_not_recorded_in_the_same_pass(device, maker):
    model, losses, make_batch = families.build(maker, device)
    batch, other = make_batch(3, 5), make_batch(2, 4)
    expected = expected_sketch(model, entry_by_entry(model, losses, batch))
    (losses(batch).mean() + losses(other).sum()).backward()
    plain = gradients(model)
    with make_sketcher(model) as sketcher:
        (sketcher.record(losses, batch).mean() + losses(other).sum()).backward()
        assert_rows_close(sketcher.collect(), expected, torch.float32)
    torch.testing.assert_close(gradients(model), plain)


def test_a_compiled_training_step():
    model, x, expected = make()
    sketcher = make_sketcher(model)
    torch.compile(lambda x: sketcher.record(model, x).mean().backward(), backend="aot_eager")(x)
    assert_rows_close(sketcher.collect(), expected)


def test_a_training_loop_with_accelerate(device):
    accelerate = needs("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=device.type == "cpu", gradient_accumulation_steps=2)
    plain = Net(sorts=False).double()
    model, data = copy.deepcopy(plain), normal(12, 3, 4, dtype=torch.float64)
    optimizer, plain_optimizer = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, plain))
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 3))
    with make_sketcher(model) as sketcher:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(sketcher.record(model, batch).mean())
                optimizer.step()
                optimizer.zero_grad()
        result = sketcher.collect()
    accelerate.state.AcceleratorState._reset_state(True)
    expected = []
    for both in data.split(6):
        expected.append(expected_sketch(plain, entry_by_entry(plain, plain, both)))
        plain(both).mean().backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
    assert_rows_close(result, torch.cat(expected))
    torch.testing.assert_close(model.cpu().state_dict(), plain.state_dict())
