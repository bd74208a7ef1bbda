"""The audit catches faults that nothing else would, raises no false alarm, and comes rarely."""

import contextlib
import functools
import warnings

import families
import pytest
import test_adam
import test_hard_models
import test_rules
import torch
from support import normal, peak_bytes
from torch import nn
from torch.nn import functional
from truth import (
    METHODS,
    assert_rows_close,
    collected,
    entry_by_entry,
    expected_sketch,
    make_sketcher,
    path,
    rounding,
    sketched,
)

from sjlt._core.tokens import SketchSum
from sjlt.attribution import GradientSketcher, sketch_dataset, sketch_to_store
from sjlt.attribution._capture import rules
from sjlt.attribution._engine import graph, layouts, owners
from sjlt.attribution._methods import sketches
from sjlt.attribution._methods.gradients import Dense, Outer
from sjlt.attribution._sketching import audit

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

ALARM = "plain autograd"


class Net(nn.Module):
    def __init__(self, moves_rows=False):
        super().__init__()
        self.words, self.conv = nn.Embedding(9, 6, padding_idx=0), nn.Conv1d(5, 5, 3, padding=1)
        self.norm, self.hidden, self.head = nn.LayerNorm(6), nn.Linear(6, 6), nn.Linear(6, 4)
        self.moves_rows = moves_rows

    def forward(self, ids):
        x = self.norm(self.conv(self.words(ids)))
        x = self.hidden(x.flip(0)).flip(0) if self.moves_rows else self.hidden(x)
        return self.head(x.tanh()).sin().sum((1, 2))


def make(device="cpu", dtype=torch.float64, moves_rows=False, samples=6):
    ids = torch.randint(9, (samples, 5), device=device)
    ids[:, :2] = 0
    return Net(moves_rows).to(device, dtype), ids


def changed(owner, name, change):
    """A fault that changes a function's result."""

    def plant(monkeypatch):
        right = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: change(right(*args), *args))

    return plant


def rolled_outer(gradient, *_):
    return Outer(gradient.rows.roll(1, 0), gradient.columns.roll(1, 0))


def trusting_flips(monkeypatch):
    def kind_of(name):
        return "flat" if name == "FlipBackward0" else layouts.kind_of(name)

    monkeypatch.setattr(graph, "kind_of", kind_of)


def trusting_everything(monkeypatch):
    monkeypatch.setattr(graph, "kind_of", lambda name: "flat")


def shifted_owners(monkeypatch):
    right = owners.grouped

    def grouped(found, *rest):
        return right(found.where(found < 0, (found + 1) % 6), *rest)

    monkeypatch.setattr(owners, "grouped", grouped)


def dropping_a_term(monkeypatch):
    class Forgetful(SketchSum):
        def __init__(self, max_bytes, is_simple):
            super().__init__(max_bytes, is_simple)
            self.forgets = not is_simple  # the slow path and the fast one are hit alike

        def add_projection(self, *term):
            if not self.forgets:
                super().add_projection(*term)
            self.forgets = False

    monkeypatch.setattr(sketches, "SketchSum", Forgetful)


def changed_sums(change):
    class Changed(SketchSum):
        def result(self):
            total = super().result()
            return change(total) if total is not None and len(total) > 1 else total

    return lambda monkeypatch: monkeypatch.setattr(sketches, "SketchSum", Changed)


one_row_twice = changed_sums(lambda total: torch.cat([total[:-1], 2 * total[-1:]]))


# How to plant it, whether the model moves rows, and a layer that the message must name.
FAULTS = {
    "a rule's factor": (
        changed(rules.Linear, "of_weight", lambda g, *_: Outer(g.rows * 1.5, g.columns)),
        False,
        "head.weight",
    ),
    "a rule's samples": (changed(rules.Linear, "of_weight", rolled_outer), False, "head.weight"),
    "a bias's sign": (
        changed(rules.Rule, "of_bias", lambda g, *_: Dense(-g.values)),
        False,
        "head.bias",
    ),
    "a norm without its input": (
        changed(rules.FeatureNorm, "of_weight", lambda _, rule, use: rule.of_bias(use)),
        False,
        "norm.weight",
    ),
    "an embedding's ids": (
        changed(rules.Embedding, "of_weight", lambda g, *_: g._replace(ids=(g.ids + 1) % 9)),
        False,
        "words.weight",
    ),
    "a convolution's input": (
        changed(rules.Convolution, "of_weight", lambda g, *_: g._replace(x=g.x.flip(-1))),
        False,
        "conv.weight",
    ),
    "one layout": (trusting_flips, True, "hidden.weight"),
    "all layouts": (trusting_everything, True, "hidden.weight"),
    "the owners": (shifted_owners, True, "hidden.weight"),
    "a sum's term": (dropping_a_term, False, "the sum over the layers"),
    "a sum's row": (one_row_twice, False, "the sum over the layers"),
}


def wide_sketches(model, loss, *batches, **options):
    """Masks keep everything, and k is large enough for each layer to show."""
    sketcher = GradientSketcher(model, 64, seed=0, mask_size=10**4, **options)
    return sketch_dataset(sketcher, batches, loss, progress=False)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_by_the_audit_alone(device, dtype, name, monkeypatch):
    plant, moves_rows, culprit = FAULTS[name]
    model, ids = make(device, dtype, moves_rows)
    right = wide_sketches(model, model, ids)
    plant(monkeypatch)
    with path():
        unaudited = wide_sketches(model, model, ids, audit="never")
    assert (unaudited - right).norm() > 0.05 * right.norm()

    with pytest.warns(UserWarning, match=f"slow path.*{ALARM}.*{culprit}"):
        result = wide_sketches(model, model, ids)
    if name != "a sum's term":  # which the slow path has too
        assert_rows_close(result, right, rounding(device, dtype))
    sketcher = GradientSketcher(model, 64, seed=0)
    sketcher.record(model, ids).mean().backward()
    with pytest.raises(RuntimeError, match=f"{ALARM}.*{culprit}"):
        sketcher.collect()


@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_every_method(device, method, per_layer, monkeypatch):
    model, ids = make(device)
    right = wide_sketches(model, model, ids, method=method, per_layer=per_layer)
    FAULTS["a rule's samples"][0](monkeypatch)
    with path(ALARM):
        result = wide_sketches(model, model, ids, method=method, per_layer=per_layer)
    torch.testing.assert_close(result, right)


def test_only_the_faulty_layers_are_named(monkeypatch):
    model, ids = make()
    FAULTS["an embedding's ids"][0](monkeypatch)
    with pytest.warns(UserWarning, match=r"in the layers of words\.weight\. The sketches"):
        sketched(model, model, ids)


def test_adams_step_is_audited_on_the_gradients(device, monkeypatch):
    model, adam, ids = test_adam.warmed_up(device)
    right = sketched(model, model, ids, optimizer=adam)
    FAULTS["a rule's samples"][0](monkeypatch)
    with path(ALARM):
        assert_rows_close(sketched(model, model, ids, optimizer=adam), right)
    with pytest.raises(RuntimeError, match=ALARM):
        collected(model, model, ids, optimizer=adam)


@pytest.mark.parametrize("factor", [1, 1e-2, 1e3])
def test_one_wrong_sample_of_any_size_among_many(device, factor, monkeypatch):
    model, ids = make(device, torch.bfloat16, samples=64)
    scales = torch.ones(64, device=device)
    scales[-1] = factor
    one_row_twice(monkeypatch)
    with pytest.warns(UserWarning, match=ALARM):
        wide_sketches(model, lambda batch: model(batch[0]) * batch[1], (ids, scales))


@pytest.mark.parametrize("pair", [(0, 1), (2, 7), (5, 31)])
def test_two_samples_that_are_swapped(device, pair, monkeypatch):
    model, ids = make(device, torch.float32, samples=32)
    order = torch.arange(32, device=device)
    order[pair[0]], order[pair[1]] = pair[1], pair[0]
    changed_sums(lambda total: total[order])(monkeypatch)
    with path(ALARM):
        wide_sketches(model, model, ids)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["a rule's samples", "one layout"])
def test_a_fault_in_compiled_code(device, dtype, name, monkeypatch):
    torch.compiler.reset()
    plant, moves_rows, culprit = FAULTS[name]
    model, ids = make(device, dtype, moves_rows)
    right = wide_sketches(model, model, ids)
    plant(monkeypatch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = wide_sketches(model, torch.compile(model, backend="aot_eager"), ids)
    alarms = [str(each.message) for each in caught if ALARM in str(each.message)]
    assert [each.split(",")[0] for each in alarms] == ["running uncompiled", "taking the slow path"]
    assert all(culprit in each for each in alarms)
    assert_rows_close(result, right, rounding(device, dtype))


def test_a_small_fault_in_compiled_code_whose_loss_depends_on_the_batchs_size(device, monkeypatch):
    torch.compiler.reset()
    model, ids = make(device, torch.float32, samples=8)
    FAULTS["a bias's sign"][0](monkeypatch)
    loss = torch.compile(lambda ids: model(ids) / len(ids), backend="aot_eager")
    with pytest.warns(UserWarning, match=ALARM):
        wide_sketches(model, loss, ids)


def test_compiled_code_with_a_generator_of_its_own_is_audited_uncompiled(audited):
    torch.compiler.reset()
    model, x, generator, graphs = nn.Linear(8, 8), normal(4, 8), torch.Generator(), []
    compiled = torch.compile(lambda x, y: (model(x) - y).square().sum(1), backend="aot_eager")

    def loss(x):
        losses = compiled(x, torch.randn(x.shape, generator=generator))
        graphs.append(losses.grad_fn.name())
        return losses

    sketcher = make_sketcher(model)
    call = functools.partial(sketch_dataset, sketcher, [x], loss, progress=False)
    assert numbers_of_audits(audited, [call] * 7) == [1, 2, 4]
    assert graphs[-3:] == ["CompiledFunctionBackward"] * 3


def with_node_hook(hook):
    def call(m, x):
        hidden = m.a(x).tanh()
        hidden.grad_fn.register_prehook(lambda gradients: (hook(gradients[0]),))
        return m.b(hidden)

    return call


class Squashing(torch.Tensor):
    """An input for which `linear` means something else."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is functional.linear:
            return func(args[0].as_subclass(torch.Tensor), *args[1:]).tanh()
        return super().__torch_function__(func, types, args, kwargs)


class ClampingWeights(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is functional.linear:
            args = args[0], args[1].clamp(-0.3, 0.3), *args[2:]
        return func(*args, **kwargs or {})


def with_hook_on_product(m, x):
    y = m.a(m.b(x).flatten(0, 1))
    node = y.grad_fn
    if node.name() != "AddmmBackward0":  # a tap comes first
        node = node.next_functions[0][0]
    node.register_hook(lambda of_inputs, _: tuple(g if g is None else 2 * g for g in of_inputs))
    return y.view_as(x)


# Each is a model, and a context in which the user runs everything.
UNFORESEEN = {
    "a node's hook that moves rows": (with_node_hook(lambda g: g.roll(1, 0)), None),
    "a node's hook that clips the batch": (with_node_hook(lambda g: g / g.norm()), None),
    "a node's hook on a weight's gradient": (with_hook_on_product, None),
    "a tensor subclass": (lambda m, x: m.b(m.a(x.as_subclass(Squashing))), None),
    "a mode around the sketcher": (lambda m, x: m.b(m.a(x).tanh()), ClampingWeights),
}


@pytest.mark.parametrize("name", UNFORESEEN)
def test_a_model_that_no_list_foresees(device, name):
    call, context = UNFORESEEN[name]
    (model, loss), x = test_hard_models.build(call, device), test_hard_models.cube(device, 3)
    with (context or contextlib.nullcontext)():
        expected = expected_sketch(model, entry_by_entry(model, loss, x))
        with path():
            unaudited = sketched(model, loss, x, audit="never")
        assert (unaudited - expected).norm() > 0.01 * expected.norm()
        with path(ALARM):
            assert_rows_close(sketched(model, loss, x, x, x), expected.repeat(3, 1))
        with pytest.raises(RuntimeError, match=ALARM):
            collected(model, loss, x)


def going_wrong(first_wrong):
    """A batch is an input and its number."""
    model, _ = test_hard_models.build(None)
    wrong = with_node_hook(lambda g: g.roll(1, 0))

    def loss(batch):
        x, number = batch
        y = wrong(model, x) if number.min() >= first_wrong else model.b(model.a(x).tanh())
        return y.sin().sum((1, 2))

    return model, loss, [(test_hard_models.cube(), torch.full((4,), n)) for n in range(1, 20)]


def test_a_fault_after_unchecked_batches_is_an_error():
    model, loss, batches = going_wrong(first_wrong=6)
    expected = expected_sketch(model, entry_by_entry(model, loss, *batches))
    sketcher = make_sketcher(model)
    with pytest.raises(RuntimeError, match=rf'{ALARM} in the layers of a\.weight.*audit="always"'):
        sketch_dataset(sketcher, batches, loss, progress=False)
    with pytest.warns(UserWarning, match=ALARM):  # the sketcher has learnt
        assert_rows_close(sketch_dataset(sketcher, batches, loss, progress=False), expected)
    with path(ALARM):
        assert_rows_close(sketched(model, loss, *batches, audit="always"), expected)


def test_a_fault_after_checked_batches_is_only_slow():
    model, loss, batches = going_wrong(first_wrong=2)
    expected = expected_sketch(model, entry_by_entry(model, loss, *batches[:4]))
    with path(ALARM):
        assert_rows_close(sketched(model, loss, *batches[:4]), expected)


def test_a_store_with_unchecked_rows_is_never_finished(tmp_path):
    model, loss, batches = going_wrong(first_wrong=6)
    samples = [sample for batch in batches for sample in zip(*batch, strict=True)]

    def run(folder, **options):
        sketcher = make_sketcher(model, **options)
        return sketch_to_store(sketcher, samples, loss, folder, batch_size=4, progress=False)

    with pytest.raises(RuntimeError, match=ALARM):
        run(tmp_path / "a")
    with pytest.raises(ValueError, match=r"rows may be wrong.*DISTRUSTED\.txt"):
        run(tmp_path / "a", audit="always")
    with path(ALARM):
        store = run(tmp_path / "b", audit="always")
    expected = expected_sketch(model, entry_by_entry(model, loss, *batches))
    assert_rows_close(store[:], expected, torch.float32)


@pytest.fixture
def audited(monkeypatch):
    """Gets an item for each reference that an audit computes."""
    found, right = [], audit.Audit._sketch_of

    def sketch_of(self, reference):
        found.append(reference)
        return right(self, reference)

    monkeypatch.setattr(audit.Audit, "_sketch_of", sketch_of)
    return found


def numbers_of_audits(audited, calls):
    numbers = []
    for number, call in enumerate(calls, 1):
        audited.clear()
        call()
        if audited:
            numbers.append(number)
    return numbers


@pytest.mark.parametrize("way", ["one call each", "record"])
def test_audits_come_ever_more_rarely_also_with_a_new_lambda_for_each_query(audited, way):
    model, x = nn.Linear(3, 2), normal(4, 3)
    sketcher, calls = make_sketcher(model), []

    def query(target):
        def loss(x):
            calls.append(target)
            return (model(x) - target).square().sum(1)

        if way == "record":
            sketcher.record(loss, x).mean().backward()
        else:
            sketch_dataset(sketcher, [x], loss, progress=False)

    queries = [functools.partial(query, normal(2)) for _ in range(70)]
    assert numbers_of_audits(audited, queries) == [1, 2, 4, 16, 64]
    assert len(calls) == 70


def test_each_loss_has_its_own_audits_and_so_have_single_samples(audited):
    model, x = nn.Linear(3, 2), normal(4, 3)
    sketcher = make_sketcher(model)

    def loss(x, squares=False):
        return model(x).square().sum(1) if squares else model(x).sum(1)

    def wrapped(inner):
        return lambda x: inner(x)

    def run(loss, x=x):
        return functools.partial(sketch_dataset, sketcher, [x], loss, progress=False)

    for call in (
        run(loss, x[:1]),
        run(loss),
        run(functools.partial(loss, squares=False)),
        run(functools.partial(loss, squares=True)),
        run(wrapped(loss)),
        run(wrapped(lambda x: model(x)[:, 0])),
    ):
        assert numbers_of_audits(audited, [call] * 5) == [1, 2, 4]


def test_a_model_that_is_compiled_later_is_audited_again(audited):
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), normal(4, 3)
    model.forward = functools.partial(nn.Sequential.forward, model)
    call = functools.partial(
        sketch_dataset, make_sketcher(model), [x], lambda x: model(x).sum(1), progress=False
    )
    assert numbers_of_audits(audited, [call] * 5) == [1, 2, 4]
    model.forward = torch.compile(model.forward, backend="aot_eager")
    assert numbers_of_audits(audited, [call] * 3) == [1]


def test_compiled_code_is_audited_more_rarely(audited):
    torch.compiler.reset()
    model, x = nn.Linear(3, 2), normal(4, 3)
    loss = torch.compile(lambda x: model(x).sum(1), backend="aot_eager")
    call = functools.partial(sketch_dataset, make_sketcher(model), [x], loss, progress=False)
    assert numbers_of_audits(audited, [call] * 260) == [1, 256]


def test_a_batch_that_is_not_finite_leaves_the_audit_due(audited):
    model, x = nn.Linear(3, 2), normal(4, 3)
    sketcher = make_sketcher(model)
    calls = [
        functools.partial(
            sketch_dataset, sketcher, [batch], lambda x: model(x).sum(1), progress=False
        )
        for batch in [x * torch.nan] * 4 + [x] * 2
    ]
    assert numbers_of_audits(audited, calls) == [1, 2, 3, 4, 5]


def test_a_bad_choice_of_audit():
    with pytest.raises(ValueError, match=r"audit must be one of .* but is True"):
        make_sketcher(nn.Linear(2, 2), audit=True)


def test_the_audit_holds_no_whole_gradient(device):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))).to(device)
    x = torch.randn(2, 1024, device=device)
    run = functools.partial(sketched, model, lambda x: model(x).sum(1), x, audit="always")
    run()
    assert peak_bytes(run, device) < sum(each.nbytes for each in model.parameters()) / 2


def assert_no_alarm_and_no_trace(model, loss, batch, **options):
    """A batch gets the same sketches whether it is audited or not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*slow path")
        warnings.filterwarnings("error", f".*{ALARM}")
        first = sketched(model, loss, batch, **options)
        second = sketched(model, loss, batch, audit="never", **options)
    if next(model.parameters()).device.type == "cpu":  # a GPU's passes differ from run to run
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


PRECISIONS = ["float32", "bfloat16", "float16", "autocast bfloat16", "autocast float16"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("maker", families.FAST, ids=lambda maker: maker.__name__)
def test_no_false_alarm_on_a_family(device, maker, precision):
    is_autocast, dtype = "autocast" in precision, getattr(torch, precision.split()[-1])
    model, losses, make_batch = families.build(
        maker, device, torch.float32 if is_autocast else dtype
    )
    loss = torch.autocast(device.type, dtype)(losses) if is_autocast else losses
    assert_no_alarm_and_no_trace(model, loss, make_batch(5, 5), method="twosided")
    assert_no_alarm_and_no_trace(model, loss, make_batch(3, 7), method="factgrass", per_layer=True)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_no_false_alarm_on_the_hard_models_and_the_layers(device, dtype):
    for call in test_hard_models.FAST.values():
        model, loss = test_hard_models.build(call, device)
        x = test_hard_models.cube(device).to(dtype)
        assert_no_alarm_and_no_trace(model.to(dtype), loss, x, per_layer=True)
    for name, (make_layer, shape) in test_rules.LAYERS.items():
        layer = make_layer().to(device, dtype).eval()
        x = normal(3, *shape, dtype=dtype, device=device)
        x = torch.randint(5, x.shape, device=device) if "embedding" in name else x
        assert_no_alarm_and_no_trace(layer, lambda x, f=layer: f(x).sin().flatten(1).sum(1), x)


def cancelling_pairs(model, x):
    """The first pair's two texts are the same."""
    other = torch.cat([x[:1], x[1:].cos()])
    return functional.logsigmoid(model(x).sum((1, 2)) - model(other).flip(1).sum((1, 2)))


HARD_TO_JUDGE = {
    "terms that cancel": cancelling_pairs,
    "only terms that cancel": lambda m, x: m(x).sum((1, 2)) - m(x.flip(1)).sum((1, 2)),
    "a layer whose gradient is noise": lambda m, x: (m(x) - m(x).mean(1, True)).sin().sum((1, 2)),
    "no gradient": lambda m, x: 0 * m(x).sum((1, 2)),
    "tiny": lambda m, x: 1e-6 * m(x).float().sin().sum((1, 2)),
    "sizes far apart": lambda m, x: m(x).float().sum((1, 2)) * 0.03 ** torch.arange(len(x)).to(x),
}


@pytest.mark.parametrize("k", [1, 64])
@pytest.mark.parametrize("name", HARD_TO_JUDGE)
def test_no_false_alarm_where_rounding_is_large(device, dtype, name, k):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)).to(device, dtype)
    model[2].weight.requires_grad_(False)
    for per_layer in (False, True):
        sketcher = GradientSketcher(model, k, seed=0, per_layer=per_layer, audit="always")
        batches = [normal(samples, 300, 8, dtype=dtype, device=device) for samples in (1, 2, 7)]
        with path():
            loss = functools.partial(HARD_TO_JUDGE[name], model)
            sketch_dataset(sketcher, batches, loss, progress=False)


def test_no_false_alarm_if_the_compiler_draws_other_noise(device):
    torch.compiler.reset()
    model, x = nn.Linear(8, 8).to(device), normal(4, 8, device=device)
    loss = torch.compile(lambda x: (model(x) - torch.randn_like(x)).square().sum(1))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "running uncompiled|.*slow path")
        torch.manual_seed(1)
        result = sketched(model, loss, x, x)
    torch.manual_seed(1)
    assert result.equal(sketched(model, loss, x, x, audit="never"))
