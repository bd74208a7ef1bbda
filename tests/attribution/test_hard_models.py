"""Models whose rows are not simply their samples, and losses that do more than add them up."""

import dataclasses
import pickle

import pytest
import torch
from support import normal
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from truth import (
    METHODS,
    K,
    assert_rows_close,
    collected,
    entry_by_entry,
    expected_sketch,
    gradients_of,
    make_sketcher,
    one_at_a_time,
    path,
    sketched,
    unchecked_path,
)

from sjlt.attribution import sketch_dataset

N = 4  # samples, tokens and features, so that no size tells them apart


class Model(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.a, self.b, self.words = nn.Linear(N, N), nn.Linear(N, N), nn.Embedding(9, N)
        self.vector, self.scalar = nn.Parameter(torch.randn(N)), nn.Parameter(torch.tensor(0.7))
        self.call = call

    def forward(self, *inputs):
        return self.call(self, *inputs)


def build(call, device="cpu"):
    model = Model(call).to(device, torch.float64)
    return model, lambda x: model(x).sin().reshape(len(x), -1).sum(1)


def cube(device="cpu", samples=N):
    return normal(samples, N, N, dtype=torch.float64, device=device)


def ids(x):
    return torch.arange(N, device=x.device)


def attend(x):
    return (x @ x.mT).softmax(-1) @ x


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def changed_in_place(m, x):
    positions = m.words(ids(x))
    positions[1:].mul_(3)
    return x + positions


def added_in_place(m, x):
    x = m.a(x)
    x += m.words(ids(x))
    x *= m.vector
    return x.relu_()


FAST = {
    "tokens first": lambda m, x: attend(m.a(x.transpose(0, 1)).transpose(0, 1)),
    "flattened": lambda m, x: m.b(m.a(x).flatten(0, 1)).view_as(x),
    "flattened, tokens first": lambda m, x: attend(
        m.b(m.a(x).transpose(0, 1).flatten(0, 1)).view(N, -1, N).transpose(0, 1)
    ),
    "both layouts": lambda m, x: attend(m.a(m.a(x).transpose(0, 1)).transpose(0, 1)),
    "tokens first throughout": lambda m, x: m.a(x.transpose(0, 1)).sum(0),
    "reversed samples": lambda m, x: m.b(m.a(x.flip(0)).tanh()).flip(0),
    "last tokens": lambda m, x: m.b(m.a(x)[torch.arange(len(x)), (x[:, 0, 0] > 0).long()]),
    "one sample after another": lambda m, x: torch.stack([m.b(m.a(y).tanh()) for y in x]),
    "custom function on rows": lambda m, x: m.b(Doubled.apply(m.a(x))),
    "an activation as a weight": lambda m, x: torch.stack(
        [functional.linear(y, y * m.a.bias.sin()[0], m.a.bias) for y in x]
    ),
    "a product of weights": lambda m, x: functional.linear(x, m.a.weight + m.b.weight @ m.a.weight),
    "cast like the input": lambda m, x: functional.linear(x, m.b.weight.T.type_as(m.a(x))),
    "shared ids": lambda m, x: m.a(x + m.words(ids(x))),
    "shared ids, unsqueezed": lambda m, x: x + m.words(ids(x)).unsqueeze(0),
    "shared ids, pooled": lambda m, x: x * m.words(ids(x)).mean(0),
    "shared network": lambda m, x: m.a(x) + m.b(m.words(ids(x)[None]).tanh()),
    "own ids": lambda m, x: x + m.words((x[:, 0, 0] > 0).long())[:, None],
    "indexed table": lambda m, x: m.words.weight[(x[..., 0] > 0).long() - 1] * m.a(x),
    "a column of a reused weight": lambda m, x: m.a(m.a(x)) * m.a.weight[:, 1],
    "transposed weight": lambda m, x: m.a(x) @ m.a.weight.T + x @ m.b.weight,
    "computed weight": lambda m, x: functional.linear(x, m.a.weight * m.b.weight, m.a.bias.exp()),
    "bare parameters": lambda m, x: (m.a(x) + m.vector) / m.scalar - m.vector[:, None],
    "prefix": lambda m, x: attend(torch.cat([m.vector.repeat(len(x), 1, 1), x], 1)),
    "in place": added_in_place,
    "checkpointed function": lambda m, x: checkpoint(m.a, x, use_reentrant=False) * m.vector,
}
SLOW = {
    "einsum": (lambda m, x: torch.einsum("bti,oi->bto", m.b(x), m.a.weight), "a.weight"),
    "custom function": (lambda m, x: m.a(x) * Doubled.apply(m.vector), "vector"),
    "shared, then changed": (changed_in_place, "words.weight"),
    "a parameter as an input": (lambda m, x: x @ m.a(m.b.weight), "b.weight"),
    "complex": (
        lambda m, x: (x.mul(1 + 2j) @ torch.complex(m.a.weight, m.b.weight)).abs(),
        "a.weight",
    ),
    "a learnt fill": (lambda m, x: m.a(x).masked_fill(x > 0, m.scalar), "scalar"),
    "tapped and stray": (lambda m, x: torch.einsum("bti,oi->bto", m.a(x), m.a.weight), "a.weight"),
    "shared keys": (lambda m, x: x @ m.words(ids(x)), "words.weight"),
}
CASES = {name: (call, None) for name, call in FAST.items()} | SLOW


@pytest.mark.parametrize("samples", [1, 3, N])
@pytest.mark.parametrize("name", CASES)
def test_the_truth(device, name, samples):
    call, slow = CASES[name]
    model, losses = build(call, device)
    x = cube(device, samples)
    gradients = one_at_a_time(model, losses, x)
    for method in METHODS:
        expected = expected_sketch(model, gradients, method)
        with path(slow) if samples == N or not slow else unchecked_path():
            assert_rows_close(sketched(model, losses, x, method=method), expected)
        if not slow:
            assert_rows_close(collected(model, losses, x, method=method), expected)
    if slow and (samples == N or name == "tapped and stray"):
        with pytest.raises(RuntimeError, match=f"{slow}.*sketch_dataset"):
            collected(model, losses, x)


@pytest.mark.parametrize("name", FAST)
def test_outputs_and_gradients_never_change(name):
    model, losses = build(FAST[name])

    def step(values):
        model.zero_grad()
        values.mean().backward()
        return values.detach(), [each.grad for each in model.parameters()]

    for x in (cube(samples=1), cube()):
        with make_sketcher(model) as sketcher:
            recorded = step(sketcher.record(losses, x))
        torch.testing.assert_close(recorded, step(losses(x)), rtol=0, atol=0)


@pytest.mark.parametrize("pooled", [False, True])
def test_ids_with_the_tokens_first(device, pooled):
    model, _ = build(lambda m, ids: m.a(m.words(ids)).sum(0 if pooled else -1), device)
    batch = torch.randint(9, (7, 3), device=device)

    def losses(ids):
        return model(ids).sin().sum(1 if pooled else 0)

    expected = expected_sketch(model, gradients_of(model, map(losses, batch.split(1, 1))))
    with path():
        assert_rows_close(sketched(model, losses, batch), expected)
        assert_rows_close(sketched(model, losses, batch[:, :1]), expected[:1])
    assert_rows_close(collected(model, losses, batch), expected)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("shape", [(7, 3), (4, 4), (5, 1)])
def test_a_transformer_whose_batches_have_the_tokens_first(device, shape):
    model = nn.Transformer(6, 2, 1, 1, 8).to(device, torch.float64).eval()
    x = normal(*shape, 6, dtype=torch.float64, device=device)

    def loss(x):
        return model(x, x.cos()).sin().sum((0, 2))

    expected = expected_sketch(model, gradients_of(model, map(loss, x.split(1, 1))))
    with path():
        assert_rows_close(sketched(model, loss, x), expected)


@dataclasses.dataclass
class Graphs:
    nodes: torch.Tensor
    owners: torch.Tensor


def graphs(sizes, device):
    owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return Graphs(normal(len(owners), N, dtype=torch.float64, device=device), owners.to(device))


@pytest.mark.parametrize("by_product", [False, True])
def test_graphs_that_stop_having_one_size(device, by_product):
    def pool(m, nodes, owners):
        rows, count = m.a(nodes).tanh(), int(owners.max()) + 1
        if by_product:
            return m.b(functional.one_hot(owners).T.to(rows) @ rows)
        return m.b(rows.new_zeros(count, N).index_add(0, owners, rows))

    model, _ = build(pool, device)

    def losses(batch):
        return model(batch.nodes, batch.owners).sin().sum(1)

    batches = [graphs(sizes, device) for sizes in ([4, 4, 4], [3, 5, 4], [4, 4, 4])]
    alone = (losses(batch)[index] for batch in batches for index in range(3))
    expected = expected_sketch(model, gradients_of(model, alone))
    with path():
        assert_rows_close(sketched(model, losses, *batches), expected)
    assert_rows_close(collected(model, losses, *batches), expected)


def test_samples_that_the_model_sorts():
    def sort(m, x):
        order = x[:, 0, 0].argsort()
        return m.a(x[order])[order.argsort()]

    model, losses = build(sort)
    x = cube()
    ordered = x[x[:, 0, 0].argsort()]
    batches = ordered, ordered.flip(0)
    expected = expected_sketch(model, one_at_a_time(model, losses, torch.cat(batches)))
    with path():
        assert_rows_close(sketched(model, losses, *batches), expected)


def test_shared_ids_inside_the_batch_are_not_split():
    model, _ = build(lambda m, x, shared: x @ m.words(shared))
    x, shared = cube(), torch.tensor([3, 1, 4, 1])

    def losses(batch):
        return model(*batch).sin().sum((1, 2))

    expected = expected_sketch(model, one_at_a_time(model, lambda x: losses((x, shared)), x))
    with path("words.weight"):
        assert_rows_close(sketched(model, losses, (x, shared)), expected)


@pytest.mark.parametrize("inside", ["loss", "checkpoint"])
def test_a_use_that_starts_with_the_second_batch(device, inside):
    def extra(m, x):
        return x @ m.a.weight[:, 1] if x[0, 0, 0] > 0 else x.sum(-1)

    def call(m, x):
        hidden = m.a(m.a(x)) * 0 + x + m.b(x) * (1 - torch.eye(N).to(x))
        if inside == "loss":
            return extra(m, hidden)
        return checkpoint(extra, m, hidden, use_reentrant=True)

    model, losses = build(call, device)
    batches = [cube(device).abs() * sign for sign in (-1, 1, -1)]
    expected = expected_sketch(model, one_at_a_time(model, losses, torch.cat(batches)))
    with path("a.weight"):
        assert_rows_close(sketched(model, losses, *batches), expected)


def test_a_shared_tensor_that_is_computed_without_autocast(device):
    def call(m, x):
        with torch.autocast(device.type, enabled=False):
            places = m.b(torch.arange(16.0, device=device).view(N, N) * 37.3).sin()
        return m.a(x) + places

    model, x = Model(call).to(device), cube(device, 3).float()
    loss = torch.autocast(device.type, torch.bfloat16)(lambda x: model(x).sum((1, 2)))
    expected = expected_sketch(model, entry_by_entry(model, loss, x))
    with unchecked_path():
        assert_rows_close(sketched(model, loss, x), expected, torch.bfloat16)


def test_a_model_that_keeps_a_tensor_from_an_earlier_call():
    def call(m, x):
        m.kept = getattr(m, "kept", m.words.weight[:N])
        return m.b(x) + m.kept

    (model, losses), x = build(call), cube()
    sketched(model, losses, x)
    assert b"sjlt.attribution" not in pickle.dumps(model.kept)
    model.vector.requires_grad_(False)
    with unchecked_path():
        result = sketched(model, losses, x)
    assert_rows_close(result, expected_sketch(model, entry_by_entry(model, losses, x)))


def test_a_prompt_that_vmap_cannot_repeat():
    model, losses = build(lambda m, x: m.a(x) + m.lstm(m.words(ids(x))[None])[0])
    model.lstm, x = nn.LSTM(N, N).double(), cube()
    with path("lstm.weight"):
        result = sketched(model, losses, x)
    assert_rows_close(result, expected_sketch(model, entry_by_entry(model, losses, x)))


def test_a_forward_replaced_on_the_instance(device):
    model, losses = build(lambda m, x: m.a(x), device)
    model.a.forward = lambda x: functional.linear(x.tanh(), model.a.weight, model.a.bias) ** 2
    x = cube(device)
    expected = expected_sketch(model, one_at_a_time(model, losses, x))
    assert_rows_close(sketched(model, losses, x), expected)
    assert_rows_close(collected(model, losses, x), expected)


def test_modules_that_are_called_directly(device):
    model, _ = build(FAST["shared ids"], device)
    x = cube(device, 3)

    def losses(x):
        return model.a(model.b(x) + 2 * model.words(ids(x))[None]).sin().sum((1, 2))

    expected = expected_sketch(model, one_at_a_time(model, losses, x))
    assert_rows_close(collected(model, losses, x), expected)
    assert_rows_close(sketched(model, losses, x), expected)


@pytest.mark.parametrize("of_weight", [False, True])
def test_a_loss_that_holds_a_gradient(of_weight):
    model, losses = build(lambda m, x: m.b(m.a(x).tanh()))

    def penalised(x):
        x = x.clone().requires_grad_()
        if of_weight:
            return torch.stack([penalty(losses(one), model.a.weight).sum() for one in x.split(1)])
        return penalty(losses(x), x).sum((1, 2))

    def penalty(values, leaf):
        return torch.autograd.grad(values.sum(), leaf, create_graph=True)[0].square()

    x = cube(samples=3)
    expected = expected_sketch(model, one_at_a_time(model, penalised, x))
    with path("holds a gradient"):
        assert_rows_close(sketched(model, penalised, x), expected)


INTERACTIONS = {
    "centred": lambda m, x: m.b(m.a(x) - m.a(x).mean(0)),
    "contrastive": lambda m, x: (m.a(x).sum(1) @ m.b(x).sum(1).T).logsumexp(1),
    "after a slow operation": lambda m, x: m.b((x @ m.vector - (x @ m.vector).mean(0)).cumsum(1)),
}


@pytest.mark.parametrize("name", INTERACTIONS)
def test_samples_that_interact(device, name):
    model, losses = build(
        lambda m, x: attend(INTERACTIONS[name](m, attend(x)).view(len(x), -1, 1)), device
    )
    x = cube(device, 3)
    expected = expected_sketch(model, entry_by_entry(model, losses, x))
    with path("depends on its batch"):
        assert_rows_close(sketched(model, losses, x), expected)
    with pytest.raises(RuntimeError, match="sketch_dataset"):
        collected(model, losses, x)


def test_a_random_loss_has_the_gradients_of_its_first_draw_on_the_slow_path(device):
    model, losses = build(lambda m, x: SLOW["einsum"][0](m, x + torch.randn_like(x)), device)
    x = cube(device)

    def seeded(index):
        torch.manual_seed(1)
        return losses(x)[index]

    expected = expected_sketch(model, gradients_of(model, map(seeded, range(N))))
    torch.manual_seed(1)
    with path("a.weight"):
        assert_rows_close(sketched(model, losses, x), expected)


def test_a_sample_with_a_nan_spoils_only_its_own_sketch(device):
    model, losses = build(FAST["tokens first"], device)
    x = cube(device)
    expected = expected_sketch(model, one_at_a_time(model, losses, x))
    x[0, 0, 0] = torch.nan
    with path():
        result = sketched(model, losses, x)
    assert result[0].isnan().any()
    assert_rows_close(result[1:], expected[1:])


def test_a_site_that_was_idle_is_right_after_training():
    model, losses = build(lambda m, x: m.b(m.a(x.transpose(0, 1)).transpose(0, 1)))
    x, weight = cube(), model.b.weight.detach().clone()
    with make_sketcher(model) as sketcher:
        for scale in (0, 1):
            model.b.weight.data.copy_(weight * scale)
            result = sketch_dataset(sketcher, [x], losses, progress=False)
            assert_rows_close(result, expected_sketch(model, one_at_a_time(model, losses, x)))


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_of_no_samples(device, method):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.RMSNorm(4), nn.Linear(4, 2)).to(device)
    x = normal(0, 2, 5, device=device)
    for way in (sketched, collected):
        assert way(model, lambda x: model(x).sum((1, 2)), x, method=method).shape == (0, K)


def test_a_backward_pass_that_fails_part_of_the_way(device):
    def fail(gradient):
        raise torch.OutOfMemoryError

    model, losses = build(FAST["flattened"], device)
    x = cube(device)
    expected = expected_sketch(model, one_at_a_time(model, losses, x))
    with make_sketcher(model) as sketcher:
        values = sketcher.record(losses, x)
        with model.b.weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
            values.sum().backward()
        sketcher.record(losses, x).sum().backward()
        with pytest.raises(RuntimeError, match=r"reset\(\)"):
            sketcher.collect()
        sketcher.reset()
        sketcher.record(losses, x).sum().backward()
        assert_rows_close(sketcher.collect(), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model(device):
    model, x = nn.Sequential(nn.Linear(N, N)).to(device, torch.float64), cube(device, 3)
    expected = expected_sketch(model, one_at_a_time(model, lambda x: model(x).sin(), x))
    scripted = torch.jit.script(model)
    with path("0.weight"):
        assert_rows_close(sketched(scripted, lambda x: scripted(x).sin().sum((1, 2)), x), expected)
