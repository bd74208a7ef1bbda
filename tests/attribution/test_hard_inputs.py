"""Batches, losses and set-ups that are not what the engine would like them to be."""

import collections
import contextlib
import dataclasses
import enum
import functools
import gc
import random
import threading
import types
import warnings
import weakref

import families
import numpy
import pytest
import torch
from support import needs_cuda, normal, peak_bytes
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils import checkpoint as checkpointing
from torch.utils import data
from torch.utils.checkpoint import checkpoint
from truth import (
    METHODS,
    LearntPower,
    assert_rows_close,
    collected,
    entry_by_entry,
    expected_sketch,
    gradients_of,
    make_sketcher,
    needs,
    one_at_a_time,
    path,
    sketched,
    unchecked_path,
)

from sjlt._core.tokens import SketchSum
from sjlt.attribution import GradientSketcher, _torch_private, sketch_dataset
from sjlt.attribution._capture import sources
from sjlt.attribution._methods import sketches
from sjlt.attribution._sketching import replay

# Each known fault is mended at its cause, so the results must be right without the audit.
with_and_without_audit = pytest.mark.parametrize("audit", ["always", "never"])
both_ways = pytest.mark.parametrize("way", [sketched, collected])


def network(device="cpu", dtype=torch.float64, width=4):
    layers = nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)
    return nn.Sequential(*layers).to(device, dtype)


def rows(device, *shape, dtype=torch.float64):
    return normal(*shape, dtype=dtype, device=device)


def summed(y):
    return y.sin().flatten(1).sum(1)


def tower(device, layers, width):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers)]
    return nn.Sequential(*blocks).to(device, torch.float64)


@needs_cuda
@both_ways
@with_and_without_audit
@pytest.mark.parametrize("moves_rows", [False, True])
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")], ids="-".join)
def test_towers_on_two_devices(devices, moves_rows, audit, way):
    model = nn.ModuleList(tower(device, 40, 16) for device in devices)

    def loss(x):
        x = x.flip(0) if moves_rows else x
        first, second = (model[n](x.to(device)).cpu() for n, device in enumerate(devices))
        return summed((first * second).flip(0) if moves_rows else first * second)

    x = rows("cpu", 5, 3, 16)
    gradients = one_at_a_time(model, loss, x)
    for method in ("exact", "factgrass"):
        with path():
            result = way(model, loss, x, x, x, method=method, audit=audit)
        assert_rows_close(result, expected_sketch(model, gradients, method).repeat(3, 1))


@needs_cuda
@both_ways
def test_a_weight_that_is_moved_to_another_device_for_each_call(way):
    model, x = network(), rows("cuda", 3, 4)

    def loss(x):
        return summed(functional.linear(x, model[0].weight.to("cuda"), model[0].bias.cuda()))

    gradients = one_at_a_time(model, loss, x)
    for method in METHODS:
        assert_rows_close(
            way(model, loss, x, method=method), expected_sketch(model, gradients, method)
        )


@needs_cuda
def test_a_model_that_moves_after_the_sketcher_is_made():
    model, x = network(), rows("cpu", 3, 4)
    expected = expected_sketch(model, one_at_a_time(model, lambda x: summed(model(x)), x), "grass")
    sketcher = make_sketcher(model, method="grass")
    model.cuda()
    result = sketch_dataset(sketcher, [x.cuda()], lambda x: summed(model(x)), progress=False)
    assert_rows_close(result, expected)


class Delay(torch.autograd.Function):
    """Keeps its stream busy in the backward pass, so that the others run ahead."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(20_000_000)
        return gradient.clone()


@needs_cuda
@both_ways
@with_and_without_audit
@pytest.mark.parametrize("slowed", ["side", "main", None])
def test_a_tower_on_a_side_stream(slowed, audit, way):
    model = nn.ModuleList(tower("cuda", 6, 256) for _ in range(2))
    side = torch.cuda.Stream()

    def delayed(y, stream):
        if slowed is None and stream == "side":  # a hook keeps the graph plain
            y.grad_fn.register_prehook(lambda _: torch.cuda._sleep(20_000_000))
        return Delay.apply(y) if slowed == stream else y

    def loss(x):
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            second = delayed(model[1](x), "side")
        first = delayed(model[0](x), "main")
        main.wait_stream(side)
        second.record_stream(main)
        return summed(first * second)

    batches = list(rows("cuda", 3, 4, 64, 256))
    gradients = one_at_a_time(
        model, lambda x: summed(model[0](x) * model[1](x)), torch.cat(batches)
    )
    with path():
        assert_rows_close(
            way(model, loss, *batches, audit=audit), expected_sketch(model, gradients)
        )


@pytest.mark.parametrize("smallness", [8, 200, 1e5])
@pytest.mark.parametrize("pair", [(0, 1), (1, 0), (3, 30), (30, 3)])
def test_a_small_sample_that_shares_an_image_with_a_large_one(device, dtype, pair, smallness):
    if dtype == torch.float16 and smallness > 200:
        pytest.skip("its gradient would underflow")
    large, small = pair
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)]).to(device, dtype)
    images, texts = rows(device, 32, 8, dtype=dtype), rows(device, 32, 8, dtype=dtype)
    image_of_sample, scales = torch.arange(32, device=device), torch.ones(32, device=device)
    image_of_sample[small], scales[small] = large, 1 / smallness

    def loss(texts):
        return summed(model[0](images)[image_of_sample] * model[1](texts)).float() * scales

    expected = expected_sketch(model, entry_by_entry(model, loss, texts))
    with path("share rows"):
        result = sketched(model, loss, texts, audit="never")
    assert_rows_close(result[small, None], expected[small, None], dtype)
    with pytest.raises(RuntimeError, match="share rows"):
        collected(model, loss, texts, audit="never")


def test_samples_of_very_different_sizes_that_share_nothing_stay_on_the_fast_path(device, dtype):
    model, x = network(device, dtype, 8), rows(device, 16, 8, dtype=dtype)
    scales = 0.6 ** torch.arange(16.0, device=device)
    scales[5] = 0

    def loss(x):
        return summed(model(x.flip(0)).flip(0)).float() * scales

    with path():
        result = sketched(model, loss, x)
    assert_rows_close(result, expected_sketch(model, entry_by_entry(model, loss, x)), dtype)


@dataclasses.dataclass
class Fields:
    x: torch.Tensor


class Holder:
    def __init__(self, x):
        self.x = x


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


class Delegating:
    def __init__(self, x):
        self.fields = {"x": x}

    def __getattr__(self, name):
        return self.fields[name]


class Rows(list):
    pass


def assigned(batch):
    batch["x"] = batch["x"] / 255
    return batch["x"]


def attribute_assigned(batch):
    batch.x = batch.x / 255
    return batch.x


def by_numpy(x):
    x /= 255
    return torch.tensor(x)


# From an input to a batch, and from that to the input ÷ 255.
CHANGED_BATCHES = {
    "assigned": (lambda x: {"x": x}, assigned),
    "popped": (lambda x: {"x": x}, lambda batch: batch.pop("x") / 255),
    "nested": (lambda x: ({"inner": [x]},), lambda batch: batch[0]["inner"].pop() / 255),
    "a mapping": (lambda x: collections.UserDict(x=x), assigned),
    "a dataclass": (Fields, attribute_assigned),
    "an object": (Holder, attribute_assigned),
    "a namespace": (lambda x: types.SimpleNamespace(x=x), attribute_assigned),
    "slots": (Slotted, attribute_assigned),
    "an object with a list": (lambda x: Holder([x]), lambda batch: batch.x.pop() / 255),
    "an object that delegates": (Delegating, lambda batch: assigned(batch.fields)),
    "a subclass of list": (lambda x: Rows([x]), lambda batch: batch.pop() / 255),
    "a UserList": (lambda x: collections.UserList([x]), lambda batch: batch.pop() / 255),
    "a defaultdict": (lambda x: collections.defaultdict(int, x=x), lambda b: assigned(b) + b["y"]),
    "an OrderedDict": (lambda x: collections.OrderedDict(x=x), lambda b: b.popitem()[1] / 255),
    "in place": (lambda x: x, lambda x: x.div_(255)),
    "a view, in place": (lambda x: [x], lambda batch: batch[0][:].div_(255)),
    "by its data": (lambda x: x, lambda x: x.data.div_(255)),
    "an array": (lambda x: x.numpy(), by_numpy),
}


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("reason", ["slow", "compiled", "selective"])
@pytest.mark.parametrize("name", CHANGED_BATCHES)
def test_a_loss_that_changes_its_batch_and_runs_again(name, reason, is_large, monkeypatch):
    torch.compiler.reset()
    if is_large:
        monkeypatch.setattr(replay, "MAX_COPIED_BYTES", 0)
    (make_batch, read), model = CHANGED_BATCHES[name], network()
    inputs = 255 * rows("cpu", 4, 3, 4)
    expected = expected_sketch(
        model, one_at_a_time(model, lambda x: summed(model(x)), inputs.flatten(0, 1) / 255)
    )
    run = {
        "slow": lambda x: torch.einsum("bi,oi->bo", model[:2](x), model[2].weight) + model[2].bias,
        "compiled": torch.compile(model, backend="aot_eager"),
        "selective": lambda x: selectively(model, x),
    }[reason]
    with path("2.weight" if reason == "slow" else None):
        result = sketched(model, lambda batch: summed(run(read(batch))), *map(make_batch, inputs))
    assert_rows_close(result, expected)


def zero_the_largest(x):
    """A second call changes other entries, and a first call's change is easy to miss."""
    x.data.view(-1)[x.argmax()] = 0


OVERWRITES = {
    "in place": lambda x: x.div_(255),
    "by its data": lambda x: x.data.div_(255),
    "by NumPy": lambda x: numpy.divide(x.numpy(), 255, out=x.numpy()),
    "one entry": zero_the_largest,
    "the same each time": lambda x: x.data.clamp_(max=1),
}


@pytest.mark.parametrize("is_array", [False, True])
@pytest.mark.parametrize("name", OVERWRITES)
def test_a_large_batch_that_is_first_overwritten_late_is_an_error(name, is_array, monkeypatch):
    monkeypatch.setattr(replay, "MAX_COPIED_BYTES", 0)
    model = network()

    def loss(batch):
        x = torch.as_tensor(batch)
        mean = x.mean(1)
        if x.abs().max() > 100:
            OVERWRITES[name](x)
        return summed(torch.einsum("bi,oi->bo", mean, model[0].weight))

    batches = [scale * torch.randn(3, 10**5, 4, dtype=torch.float64) for scale in (1, 1000)]
    with unchecked_path(), pytest.raises(RuntimeError, match=r"in place.*x = x / 255"):
        sketched(model, loss, *(each.numpy() if is_array else each for each in batches))


def test_an_array_that_is_too_large_to_copy_may_not_be_overwritten(monkeypatch):
    monkeypatch.setattr(replay, "MAX_WATCHED_BYTES", 0)
    model = network()

    def loss(array):
        array[:, 1] /= 255
        return summed(torch.einsum("bi,oi->bo", torch.tensor(array), model[0].weight))

    with unchecked_path(), pytest.raises(RuntimeError, match=r"in place.*x = x / 255"):
        sketched(model, loss, numpy.random.randn(4096, 4))


def test_what_else_a_batch_holds_is_neither_copied_nor_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "MAX_WATCHED_BYTES", 10**6)
    model, chain, seen = network(), None, []
    for _ in range(2000):
        chain = Holder(chain)
    extras = {
        "table": torch.zeros(10**7),
        "file": numpy.memmap(tmp_path / "file", "f4", "w+", shape=1000),
        "corpus": {number: [str(number)] for number in range(10**5)},
        "ragged": numpy.array([numpy.zeros(2), numpy.zeros(3)], dtype=object),
        "read-only": torch.fx.immutable_collections.immutable_dict(x=torch.ones(1)),
        "odd": [torch.ones(1, device="meta"), torch.eye(2).to_sparse(), torch.tensor(torch.nan)],
        "others": (chain, model, enum.Enum("Kind", "a").a, threading.Lock(), object()),
    }

    def loss(batch):
        assert all(batch[name] is extras[name] for name in ("table", "file", "corpus"))
        assert all(a is b for a, b in zip(batch["others"], extras["others"], strict=True))
        seen.append(weakref.ref(batch["x"]))
        return summed(selectively(model, batch["x"]))

    gc.disable()
    try:
        batches = ({"x": rows("cpu", 3, 4), **extras} for _ in range(6))
        sketch_dataset(make_sketcher(model), batches, loss, progress=False)
        assert len(seen) > 6
        assert all(each() is None for each in seen)
    finally:
        gc.enable()


def test_each_run_of_the_loss_draws_the_same_from_python_and_numpy():
    model, x = network(), rows("cpu", 3, 4)

    def loss(x):
        noise = random.random() + numpy.random.rand()
        return summed(torch.einsum("bi,oi->bo", x + noise, model[0].weight))

    def seeded(x):
        random.seed(0), numpy.random.seed(0)
        return loss(x)

    expected = expected_sketch(model, entry_by_entry(model, seeded, x))
    seeded(x)
    next_draw = random.random()
    random.seed(0), numpy.random.seed(0)
    with unchecked_path():
        assert_rows_close(sketched(model, loss, x), expected)
    assert random.random() == next_draw


@torch.library.custom_op("sjlt_tests::add", mutates_args=())
def noisy_add(x: torch.Tensor, y: float) -> torch.Tensor:
    return x + y * torch.randn_like(x)


noisy_add.register_autograd(lambda ctx, gradient: (gradient, None))

RANDOM_WEIGHTS = {
    "normal": lambda w: w * torch.normal(w, 1.0),
    "poisson": lambda w: w * torch.poisson(w.abs() + 3),
    "dirichlet": lambda w: torch.distributions.Dirichlet(w.exp()).rsample(),
    "an operator with a pure one's name": lambda w: torch.ops.sjlt_tests.add(w, 1.0).square(),
}


@with_and_without_audit
@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize("name", RANDOM_WEIGHTS)
def test_a_weight_that_is_drawn_at_random(device, name, is_weight, audit):
    model, x = network(device), rows(device, 3, 4, 4)

    def loss(x):
        torch.manual_seed(1)
        drawn = RANDOM_WEIGHTS[name](model[2].weight)
        return summed(functional.linear(model[0](x), drawn) if is_weight else model[0](x) * drawn)

    expected = expected_sketch(model, entry_by_entry(model, loss, x))
    with path("2.weight"):
        assert_rows_close(sketched(model, loss, x, audit=audit), expected)


@with_and_without_audit
@pytest.mark.parametrize("scale", [2.0**16, 2.0**34])
def test_a_mean_over_many_pixels_in_float16(device, scale, audit):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
    x = normal(4, 256 * 256, 4, device=device)

    def loss(x):
        return (model(x).float() - x.cos()).square().mean((1, 2)) / 16

    expected = expected_sketch(model, one_at_a_time(model, loss, x))
    with make_sketcher(model, audit=audit) as sketcher:
        with torch.autocast(device.type, torch.float16):
            losses = sketcher.record(loss, x)
        torch.amp.GradScaler(device.type, scale).scale(losses.mean()).backward()
        errors = (sketcher.collect().cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 4 * torch.finfo(torch.float16).eps


def test_a_tied_embedding_that_is_resized_after_the_sketcher_is_made():
    model, losses, make_batch = families.build(families.gpt2, "cpu")
    sketcher = make_sketcher(model)
    model.resize_token_embeddings(families.WORDS + 2, mean_resizing=False)
    for call in (
        lambda: sketch_dataset(sketcher, [make_batch(2, 4)], losses),
        lambda: sketcher.record(losses, make_batch(2, 4)),
    ):
        with pytest.raises(RuntimeError, match=r"wte\.weight.*make a new sketcher"):
            call()


def test_other_shapes_with_as_many_entries():
    model = nn.Linear(4, 6)
    adam = torch.optim.Adam(model.parameters())
    model(normal(1, 4)).sum().backward()
    adam.step()
    sketcher = make_sketcher(model)
    model.weight.data = model.weight.data.view(4, 6)
    with pytest.raises(RuntimeError, match=r"weight had the shape \[6, 4\], but now has \[4, 6\]"):
        sketch_dataset(sketcher, [], None)
    with pytest.raises(ValueError, match=r"state for weight has the shape \[6, 4\]"):
        make_sketcher(model, optimizer=adam)


class Given(data.Sampler):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def __len__(self):
        return len(self.items)


class Backwards(data.SequentialSampler):
    def __iter__(self):
        return reversed(range(len(self)))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(6, 4, dtype=torch.float64))


def by_length(x):
    sampler = needs("transformers.trainer_pt_utils").LengthGroupedSampler
    return data.DataLoader(x, 2, sampler=sampler(2, lengths=[1, 5, 2, 6, 3, 4]))


REORDERING_LOADERS = {
    "by length": by_length,
    "a list": lambda x: data.DataLoader(x, 2, sampler=[1, 0, 2]),
    "a subclass": lambda x: data.DataLoader(x, 2, sampler=Backwards(x)),
    "batches": lambda x: data.DataLoader(x, batch_sampler=Given([[2, 3], [0, 1]])),
    "repeats": lambda x: data.DataLoader(x, batch_sampler=Given([[0, 0], [1, 1]])),
    "an iterator": lambda x: data.DataLoader(x, batch_sampler=iter([[0, 1]])),
    "as they finish": lambda x: data.DataLoader(x, 2, num_workers=2, in_order=False),
    "a stream on two workers": lambda x: data.DataLoader(Stream(), 2, num_workers=2),
}
ORDERED_LOADERS = {
    "a range": lambda x: data.DataLoader(x, 4, sampler=range(6)),
    "batches": lambda x: data.DataLoader(x, batch_sampler=Given([[0], [1, 2, 3], [4, 5]])),
    "whole batches": lambda x: data.DataLoader(x, None, sampler=Given(torch.arange(6).split(4))),
    "tuples": lambda x: data.DataLoader(x, batch_sampler=[(0, 1, 2), (3, 4, 5)]),
    "slices": lambda x: data.DataLoader(x, None, sampler=[slice(4), slice(4, 6)]),
    "a share": lambda x: data.DataLoader(x, 4, sampler=data.DistributedSampler(x, 1, 0, False)),
    "accelerate": lambda x: needs("accelerate").data_loader.prepare_data_loader(
        data.DataLoader(x, 3), num_processes=1, process_index=0
    ),
}


@pytest.mark.parametrize("name", REORDERING_LOADERS)
def test_a_loader_that_may_reorder(name):
    model, x = network(), rows("cpu", 6, 4)
    with pytest.raises(ValueError, match=r"shuffles.*iter\(loader\)"):
        sketch_dataset(make_sketcher(model), REORDERING_LOADERS[name](x), None)


@pytest.mark.parametrize("name", ORDERED_LOADERS)
def test_a_loader_that_keeps_the_order(name):
    model, x = network(), rows("cpu", 6, 4)
    job = make_sketcher(model), ORDERED_LOADERS[name](x), lambda x: summed(model(x))
    assert_rows_close(sketch_dataset(*job, progress=False), sketched(model, job[2], x))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_recording_in_an_evaluation(context):
    model, x = network(), rows("cpu", 3, 4)
    with make_sketcher(model) as sketcher:
        sketcher.record(lambda x: summed(model(x)), x).sum().backward()
        with context():
            losses = sketcher.record(lambda x: summed(model(x)), x[:2])
        assert type(losses) is torch.Tensor
        assert losses.equal(summed(model(x[:2])))
        assert len(sketcher.collect()) == 3


@pytest.mark.parametrize("is_before_backward", [False, True])
def test_a_running_total_of_the_losses_keeps_no_sketches(is_before_backward):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))
    sketcher, x, running = GradientSketcher(model, 2**14, seed=0), normal(8, 64), 0

    def large_tensors():
        gc.collect()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # deprecated objects warn when they are looked at
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        return sum(each.numel() >= 64 * 64 for each in tensors)

    counts = []
    for step in range(12):
        total = sketcher.record(lambda x: summed(model(x)), x).mean()
        running += total if is_before_backward else 0
        total.backward()
        running += 0 if is_before_backward else total
        sketcher.collect()
        if step in (4, 11):
            counts.append(large_tensors())
    assert counts[0] == counts[1]
    assert len(getattr(running, "recordings", [])) <= 1


def added_in_place(losses):
    total = losses.new_zeros(()).detach()
    total.add_(losses.mean())
    return total


class Passing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@with_and_without_audit
@pytest.mark.parametrize("finds_hooks", [True, False], ids=["new PyTorch", "old PyTorch"])
@pytest.mark.parametrize("maker", [families.checkpointed, families.reentrant])
@pytest.mark.parametrize("total_of", [added_in_place, lambda x: Passing.apply(x).mean()])
def test_checkpoints_in_a_pass_that_starts_from_a_plain_tensor(
    device, total_of, maker, finds_hooks, audit, monkeypatch
):
    if not finds_hooks:
        if torch.__version__ >= "2.12":
            pytest.skip("it reads the variables of an older PyTorch")
        monkeypatch.setattr(_torch_private, "SHOWS_HOOKS", False)
    model, losses, make_batch = families.build(maker, device)
    batch = make_batch(3, 5)
    expected = expected_sketch(model, entry_by_entry(model, losses, batch))
    losses(batch).mean().backward()
    plain = [each.grad for each in model.parameters()]
    model.zero_grad()
    with make_sketcher(model, audit=audit) as sketcher:
        total_of(sketcher.record(losses, batch)).backward()
        assert_rows_close(sketcher.collect(), expected, torch.float32)
    torch.testing.assert_close([each.grad for each in model.parameters()], plain)


def selectively(function, x):
    saved = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(checkpointing.create_selective_checkpoint_contexts, saved)
    return checkpoint(function, x, use_reentrant=False, context_fn=contexts)


def offloading(function, x):
    """As libraries do it that free each copy once it has been used."""
    held = {}

    def pack(tensor):
        held[key := object()] = tensor.detach().cpu(), tensor.device
        return key

    def unpack(key):
        tensor, device = held.pop(key)
        return tensor.to(device)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return function(x)


@with_and_without_audit
@pytest.mark.parametrize("kind", ["plain", "moves rows", "a zero weight", "autocast", "slow"])
@pytest.mark.parametrize("wrap", [selectively, offloading])
def test_a_graph_that_allows_only_one_backward_pass(device, wrap, kind, audit):
    dtype = torch.float32 if kind == "autocast" else torch.float64
    model, x = network(device, dtype), rows(device, 4, 3, 4, dtype=dtype)
    weights = torch.tensor([1, 2, 0 if kind == "a zero weight" else 3, 4]).to(x)

    def block(x):
        if kind == "slow":
            return model(x - model[0](x).mean(0))
        return model(x.flip(0)).flip(0) if kind == "moves rows" else model(x)

    def loss(x):
        return summed(wrap(block, x + torch.rand_like(x)))

    def seeded(run):
        torch.manual_seed(1)
        with torch.autocast(device.type, torch.bfloat16, enabled=kind == "autocast"):
            return run(x)

    rounding = torch.bfloat16 if kind == "autocast" else dtype
    expected = expected_sketch(model, gradients_of(model, (seeded(loss)[n] for n in range(4))))
    with path("share rows" if kind == "slow" else None):
        result = seeded(lambda x: sketched(model, loss, x, audit=audit))
    assert_rows_close(result, expected, rounding)

    seeded(loss).backward(weights)
    plain, next_draw = [each.grad for each in model.parameters()], torch.rand(1, device=device)
    model.zero_grad()
    with make_sketcher(model, audit=audit) as sketcher:
        seeded(functools.partial(sketcher.record, loss)).backward(weights)
        assert torch.rand(1, device=device) == next_draw
        with pytest.raises(RuntimeError) if kind == "slow" else contextlib.nullcontext():
            assert_rows_close(sketcher.collect(), expected, rounding)
    torch.testing.assert_close([each.grad for each in model.parameters()], plain)


@both_ways
def test_a_loss_that_must_run_again_and_gives_other_values(way):
    model, x, generator = network(), rows("cpu", 3, 4), torch.Generator()

    def loss(x, wrap=selectively):
        return summed(wrap(model, x + torch.rand(3, 4, generator=generator)))

    def first_draw(x):
        generator.manual_seed(1)
        return loss(x)

    expected = expected_sketch(model, entry_by_entry(model, first_draw, x))
    generator.manual_seed(1)
    with pytest.warns(UserWarning, match="cannot be audited") as caught:
        assert_rows_close(way(model, loss, x, x, x)[:3], expected)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=r"only one backward pass.*default generator"):
        way(model, lambda x: loss(x.flip(0)).flip(0), x)


def test_own_passes_leave_no_trace_in_other_leaves_or_in_the_generator(device):
    model, x = network(device), rows(device, 3, 4).requires_grad_()
    temperature = rows(device, 4).requires_grad_()

    def loss(x):
        y = checkpoint(lambda x: model(x) * temperature, x, use_reentrant=True)
        y.register_hook(lambda gradient: gradient + 0 * torch.rand_like(gradient))
        return summed(y)

    def step(run):
        torch.manual_seed(1)
        temperature.grad = torch.ones_like(temperature)
        run(x).mean().backward()
        return temperature.grad, torch.rand(1, device=device)

    torch.testing.assert_close(
        step(functools.partial(make_sketcher(model).record, loss)), step(loss)
    )


def by_dual_tensors(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def with_materialised_gradients(model, x):
    x, unused = x.clone().requires_grad_(), x.clone().requires_grad_()
    options = {"create_graph": True, "materialize_grads": True}
    return sum(torch.autograd.grad(model(x).sin().sum(), [x, unused], **options))


def adversarial(model, x):
    """The gradient only chooses the input."""
    x = x.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model(x).sin().sum(), x, materialize_grads=True)
    return model(x.detach() + 0.1 * slopes)


DERIVATIVES = {
    "jacrev": lambda model, x: torch.func.vmap(torch.func.jacrev(model))(x),
    "jacrev of the batch": lambda model, x: torch.func.jacrev(lambda x: model(x).sum(0))(x).mT[0].T,
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),))[1],
    "hessian": lambda model, x: torch.vmap(torch.func.hessian(lambda x: model(x).sum()))(x),
    "dual tensors": by_dual_tensors,
    "materialize_grads": with_materialised_gradients,
    "functional": lambda model, x: torch.autograd.functional.vjp(model, x, x.cos(), True)[1],
    "adversarial": adversarial,
}


@with_and_without_audit
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_loss_that_takes_derivatives(device, name, audit):
    model, x = network(device), rows(device, 3, 4)

    def loss(x):
        return summed(DERIVATIVES[name](model, x))

    expected = expected_sketch(model, entry_by_entry(model, loss, x))
    with path() if name == "adversarial" else unchecked_path():
        assert_rows_close(sketched(model, loss, x, audit=audit), expected)


def test_a_computed_weight_is_taken_back_a_few_samples_at_a_time(device):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(1024, 1024)).to(device)
    x = normal(96, 1024, device=device)
    results = []

    def run():
        results.append(sketched(model, lambda x: summed(model(x)), x))

    run()
    assert peak_bytes(run, device) < 150e6  # all samples' gradients take 400 MB
    gradients = one_at_a_time(model, lambda x: summed(model(x)), x[-2:])
    assert_rows_close(results[0][-2:], expected_sketch(model, gradients), torch.float32)


@pytest.mark.parametrize("is_weight", [False, True])
def test_a_chain_of_operations_that_each_use_a_weight_three_times(is_weight, monkeypatch):
    model, x, steps = nn.Linear(8, 8).double(), rows("cpu", 3, 8, 8), []
    model.weight.data /= 20
    for name in ("run", "is_fresh"):
        method = getattr(sources.Recipe, name)
        counted = functools.partialmethod(lambda *args, f=method: (steps.append(f), f(*args))[1])
        monkeypatch.setattr(sources.Recipe, name, counted)

    def loss(x):
        weight = model.weight
        for _ in range(13):
            weight = torch.addcmul(weight, weight, weight)
        return summed(functional.linear(x, weight) if is_weight else x * weight)

    with path():
        result = sketched(model, loss, x)
    assert 13 < len(steps) < 500  # there are 3¹³ paths through the chain
    assert_rows_close(result, expected_sketch(model, one_at_a_time(model, loss, x)))


def test_eval_mode_and_hugging_faces_checkpoints():
    model, losses, make_batch = families.build(families.checkpointed, "cpu")
    model.eval()
    with pytest.warns(UserWarning, match="checkpointing is off in eval mode") as caught:
        expected = sketched(model, losses, batch := make_batch(3, 5))
    (message,) = (str(each.message) for each in caught if "eval mode" in str(each.message))
    code = "\n".join(line[4:] for line in message.splitlines() if line.startswith("    "))
    exec(code, {"model": model})
    activations = []
    model.model.layers[0].mlp.register_forward_pre_hook(
        lambda _, inputs: activations.append(weakref.ref(inputs[0]))
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*eval mode")
        assert_rows_close(sketched(model, losses, batch, audit="never"), expected, torch.float32)
    assert len(activations) == 2  # it was computed again


@pytest.mark.parametrize("frozen", ["", "norm", "head"])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_norm_whose_gradient_has_another_layout_in_a_batch_of_one(frozen, norm, memory_format):
    """PyTorch's own gradient is wrong here, so the truth comes from a larger batch."""
    layers = {"stem": nn.Conv2d(3, 8, 3), "norm": norm(8, affine=True), "head": nn.Linear(8, 4)}
    model = nn.ModuleDict(layers).double().eval()
    if frozen:
        model[frozen].requires_grad_(False)
    x = torch.randn(3, 3, 6, 7, dtype=torch.float64).contiguous(memory_format=memory_format)

    def losses(x):
        return model.head(model.norm(model.stem(x)).flatten(2).mT).sin().sum((1, 2))

    expected = expected_sketch(model, entry_by_entry(model, losses, x))
    for audit in ("never", "always"):
        with path():
            assert_rows_close(sketched(model, losses, *x.split(1), audit=audit), expected)


class WaitingSum(SketchSum):
    """Terms wait in it until they are flushed, as small ones do on a GPU."""

    def __init__(self, max_bytes, is_simple):
        super().__init__(max_bytes, is_simple)
        self.waiting = []

    def add_projection(self, *term):
        self.waiting.append(term)

    def flush(self):
        while self.waiting:
            super().add_projection(*self.waiting.pop())
        super().flush()

    def result(self):
        self.flush()
        return super().result()


def test_a_hook_that_overwrites_the_gradient_which_a_parameter_shares(device, monkeypatch):
    """With one sample, autograd gives both terms of a sum the same tensor."""
    model = nn.Sequential(nn.Linear(4, 4), LearntPower())
    model.shift = nn.Parameter(normal(1, 5, 4))
    model.to(device, torch.float64)

    def loss(x):
        hidden = model[0](x)
        hidden.register_hook(lambda gradient: gradient.mul_(3))
        return model[1](hidden + model.shift).sum((1, 2))

    x = normal(1, 5, 4, dtype=torch.float64, device=device)
    if device.type == "cpu":
        monkeypatch.setattr(sketches, "SketchSum", WaitingSum)
    expected = expected_sketch(model, entry_by_entry(model, loss, x))
    assert_rows_close(sketched(model, loss, x), expected)
