"""Models whose rows are not simply their samples, and losses that do more than add them up."""

import dataclasses
import warnings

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
    expected_sketch,
    gradients_of,
    make_sketcher,
    one_at_a_time,
    path,
    sketched,
)

from sjlt.attribution import sketch_dataset
from sjlt.attribution._capture import rules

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
    "an activation as a weight": (
        lambda m, x: torch.stack(
            [functional.linear(y, y * m.a.bias.sin()[0], m.a.bias) for y in x]
        ),
        "a.bias",
    ),
    "shared keys": (lambda m, x: x @ m.words(ids(x)), "words.weight"),
    "both layouts": (
        lambda m, x: attend(m.a(m.a(x).transpose(0, 1)).transpose(0, 1)),
        "a.weight",
    ),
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
        for loss in (losses, lambda x: losses(x).sum()):
            with path(slow) if samples == N or not slow else unchecked_path():
                assert_rows_close(sketched(model, loss, x, method=method), expected)
        if not slow:
            assert_rows_close(collected(model, losses, x, method=method), expected)
    if slow and samples == N:
        with pytest.raises(RuntimeError, match=f"{slow}.*sketch_dataset"):
            collected(model, losses, x)


def unchecked_path():
    return warnings.catch_warnings(action="ignore")


@pytest.mark.parametrize("name", FAST)
def test_outputs_never_change(name):
    model, _ = build(FAST[name])
    for x in (cube(samples=1), cube()):
        plain = model(x)
        with make_sketcher(model):
            torch.testing.assert_close(model(x), plain, rtol=0, atol=0)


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
    if pooled:  # only then does the model show which dimension holds the samples
        assert_rows_close(collected(model, losses, batch), expected)


@pytest.mark.filterwarnings("ignore:.*slow path", "ignore:enable_nested_tensor")
@pytest.mark.parametrize("shape", [(7, 3), (4, 4), (5, 1)])
@pytest.mark.parametrize("summed", [False, True])
def test_a_transformer_whose_batches_have_the_tokens_first(device, shape, summed):
    model = nn.Transformer(6, 2, 1, 1, 8).to(device, torch.float64).eval()
    x = normal(*shape, 6, dtype=torch.float64, device=device)

    def loss(x):
        losses = model(x, x.cos()).sin().sum((0, 2))
        return losses.sum() if summed else losses

    expected = expected_sketch(model, gradients_of(model, map(loss, x.split(1, 1))))
    assert_rows_close(sketched(model, loss, x), expected)


def test_a_sum_that_fits_two_readings_is_settled_by_splitting():
    model, losses = build(lambda m, x: m.a(x.transpose(0, 1)))
    x = cube()
    expected = expected_sketch(model, one_at_a_time(model, losses, x))
    with path("a.weight"):
        assert_rows_close(sketched(model, lambda x: losses(x).sum(), x), expected)
    with pytest.raises(RuntimeError, match=r"a\.weight"):
        collected(model, losses, x)


@dataclasses.dataclass
class Graphs:
    nodes: torch.Tensor
    owners: torch.Tensor


def graphs(sizes, device):
    owners = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return Graphs(normal(len(owners), N, dtype=torch.float64, device=device), owners.to(device))


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("by_product", [False, True])
def test_graphs_that_stop_having_one_size(device, summed, by_product):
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
    with path("a.weight"):
        loss = (lambda batch: losses(batch).sum()) if summed else losses
        assert_rows_close(sketched(model, loss, *batches), expected)
    with make_sketcher(model) as sketcher:
        losses(batches[0]).sum().backward()
        assert_rows_close(sketcher.collect(), expected[:3])
        losses(batches[1]).sum().backward()
        with pytest.raises(RuntimeError, match=r"a\.weight"):
            sketcher.collect()


def test_samples_that_the_model_sorts():
    def sort(m, x):
        order = x[:, 0, 0].argsort()
        return m.a(x[order])[order.argsort()]

    model, losses = build(sort)
    x = cube()
    ordered = x[x[:, 0, 0].argsort()]
    batches = ordered, ordered.flip(0)
    expected = expected_sketch(model, one_at_a_time(model, losses, torch.cat(batches)))
    with path("a.weight"):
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


def test_a_later_use_outside_the_model_is_an_error_when_riding(device):
    model, losses = build(lambda m, x: m.a(m.a(x)), device)
    with make_sketcher(model) as sketcher:
        for _ in range(2):
            (losses(cube(device)) + losses(cube(device))).sum().backward()
            sketcher.collect()
        for calls in (1, 2):
            total = sum(losses(cube(device)).sum() for _ in range(calls))
            (total + model.a.weight[:, 1].sum() + model.vector.sum()).backward()
            with pytest.raises(RuntimeError, match=r"vector, a\.weight, which are used"):
                sketcher.collect()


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
    assert_rows_close(sketched(model, lambda x: losses(x).sum(), x), expected)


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
    with path("a.weight"):
        assert_rows_close(sketched(model, penalised, x), expected)


INTERACTIONS = {
    "centred": lambda m, x: m.b(m.a(x) - m.a(x).mean(0)),
    "functional batch norm": lambda m, x: functional.batch_norm(
        m.a(x).tanh(), None, None, m.vector, training=True
    ),
    "contrastive": lambda m, x: (m.a(x).sum(1) @ m.b(x).sum(1).T).logsumexp(1),
    "after a slow operation": lambda m, x: m.b((x @ m.vector - (x @ m.vector).mean(0)).cumsum(1)),
}


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("name", INTERACTIONS)
def test_samples_that_interact(device, name, summed):
    model, losses = build(
        lambda m, x: attend(INTERACTIONS[name](m, attend(x)).view(len(x), -1, 1)), device
    )
    loss = (lambda x: losses(x).sum()) if summed else losses
    with pytest.raises(RuntimeError, match="no gradients of their own"):
        sketched(model, loss, cube(device, 3))


def test_a_mean_keeps_its_scale_with_one_warning_and_is_refused_on_the_slow_path(device):
    model, losses = build(FAST["flattened"], device)
    x, labels = cube(device), torch.zeros(N * N, dtype=torch.long, device=device)
    for mean, total, count in [
        (lambda x: losses(x).mean(), losses, N),
        (
            lambda x: functional.cross_entropy(model(x).flatten(0, 1), labels),
            lambda x: -model(x).log_softmax(-1)[..., 0].sum(1),
            N * N,
        ),
    ]:
        with pytest.warns(UserWarning, match="is a mean.*next_token_losses") as caught:
            result = sketched(model, mean, x, x)
        assert len(caught) == 1
        assert caught[0].filename.endswith("truth.py")
        assert_rows_close(
            result[N:] * count, expected_sketch(model, one_at_a_time(model, total, x))
        )
    model.call = SLOW["einsum"][0]
    with pytest.raises(ValueError, match="is a mean"):
        sketched(model, lambda x: losses(x).mean(), x)
    with pytest.raises(RuntimeError, match="may be a mean"):
        sketched(model, lambda x: losses(x).sum() / len(x), x)


@pytest.mark.parametrize("name", ["shared ids", "einsum"])
def test_dropout_gives_one_warning_and_the_gradients_of_the_masks_drawn(device, name):
    call, slow = CASES[name]
    model, losses = build(lambda m, x: m.dropout(call(m, x)), device)
    model.dropout, x = nn.Dropout(0.3), cube(device)

    def seeded(index):
        torch.manual_seed(1)
        return losses(x)[index]

    expected = expected_sketch(model, gradients_of(model, map(seeded, range(N))))
    torch.manual_seed(1)
    with pytest.warns(UserWarning) as caught:
        assert_rows_close(sketched(model, losses, x), expected)
    assert "dropout applies dropout" in str(caught[0].message)
    assert len(caught) == 1 + bool(slow)


def test_a_sample_with_a_nan_spoils_only_its_own_sketch(device):
    model, losses = build(FAST["tokens first"], device)
    x = cube(device)
    expected = expected_sketch(model, one_at_a_time(model, losses, x))
    x[0, 0, 0] = torch.nan
    with path():
        result = sketched(model, losses, x)
    assert result[0].isnan().any()
    assert_rows_close(result[1:], expected[1:])


def test_a_site_that_was_idle_is_proved_again_after_training():
    model, losses = build(lambda m, x: m.b(m.a(x.transpose(0, 1)).transpose(0, 1)))
    x, weight = cube(), model.b.weight.detach().clone()
    with make_sketcher(model) as sketcher:
        for scale in (0, 1):
            model.b.weight.data.copy_(weight * scale)
            result = sketch_dataset(sketcher, [x], losses, progress=False)
            assert_rows_close(result, expected_sketch(model, one_at_a_time(model, losses, x)))
            sketcher.reset()


def test_a_wrong_rule_is_caught(monkeypatch):
    right = rules.Linear.of_weight
    monkeypatch.setattr(
        rules.Linear, "of_weight", lambda self, x, *rest: right(self, 1.1 * x, *rest)
    )
    model, losses = build(FAST["flattened"])
    x = cube()
    with path("a.weight"):
        result = sketched(model, losses, x)
    assert_rows_close(result, expected_sketch(model, one_at_a_time(model, losses, x)))
    with pytest.raises(RuntimeError, match=r"a\.weight"):
        collected(model, losses, x)


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_of_no_samples(device, method):
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.RMSNorm(4), nn.Linear(4, 2)).to(device)
    x = normal(0, 2, 5, device=device)
    for loss in (lambda x: model(x).sum((1, 2)), lambda x: model(x).sum()):
        assert sketched(model, loss, x, method=method).shape == (0, K)
        assert collected(model, loss, x, method=method).shape == (0, K)


def test_a_backward_pass_that_fails_part_of_the_way(device):
    def fail(gradient):
        raise torch.OutOfMemoryError

    def call(m, x):
        hidden = m.a(x)
        if failing:
            hidden.register_hook(fail)
        return m.b(hidden)

    model, losses = build(call, device)
    x, failing = cube(device), False
    expected = expected_sketch(model, one_at_a_time(model, losses, x))
    with make_sketcher(model) as sketcher:
        losses(x).sum().backward()
        for resets in (False, True):
            sketcher.reset()
            failing = True
            with pytest.raises(torch.OutOfMemoryError):
                losses(x).sum().backward()
            failing = False
            if resets:
                sketcher.reset()
            losses(x).sum().backward()
            if resets:
                assert_rows_close(sketcher.collect(), expected)
            else:
                with pytest.raises(RuntimeError, match=r"reset\(\)"):
                    sketcher.collect()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model(device):
    model, x = nn.Sequential(nn.Linear(N, N)).to(device, torch.float64), cube(device, 3)
    expected = expected_sketch(model, one_at_a_time(model, lambda x: model(x).sin(), x))
    scripted = torch.jit.script(model)
    with path("0.weight"):
        assert_rows_close(sketched(scripted, lambda x: scripted(x).sin().sum(), x), expected)
