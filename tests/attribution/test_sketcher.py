"""The gradient sketcher against gradients that are computed one sample at a time."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from support import normal
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint
from truth import (
    METHODS,
    SEED,
    K,
    LearntPower,
    assert_rows_close,
    collected,
    expected_layers,
    expected_sketch,
    make_sketcher,
    one_at_a_time,
    path,
    sketched,
)

import sjlt
from sjlt.attribution import GradientSketcher, sketch_dataset
from sjlt.attribution._methods import plan

BATCH = 4


class ScaledRMSNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))

    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).rsqrt() * (1 + self.weight)


class Language(nn.Module):
    """With tied, reused, frozen and unused weights, LoRA, and embeddings that all samples share."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 10, padding_idx=1), nn.Embedding(6, 10)
        self.more_places = nn.Embedding(6, 10)
        self.block = nn.Sequential(
            nn.LayerNorm(10), nn.Linear(10, 10), nn.ReLU(inplace=True), ScaledRMSNorm(10)
        )
        self.frozen = nn.Linear(10, 10).requires_grad_(False)
        self.lora = nn.Sequential(nn.Linear(10, 2, bias=False), nn.Linear(2, 10, bias=False))
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(10, 20)
        self.head.weight = self.words.weight
        self.reentrant = reentrant

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=ids.device)
        x = self.words(ids) + self.places(places[None]) + self.more_places(places)
        for _ in range(2):
            if self.reentrant is None:
                x = x + self.block(x)
            else:
                x = x + checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.head(self.frozen(x) + self.lora(x))


def language(device, reentrant=None):
    return Language(reentrant), torch.randint(20, (BATCH, 6), device=device)


def vision(device):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="circular"),
        nn.BatchNorm2d(4).eval(),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(4, 4, 2, stride=2, groups=2, bias=False),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm([6, 6]),
        nn.Flatten(2),
        nn.Conv1d(4, 2, 3, stride=2, dilation=2),
        nn.Flatten(),
        nn.RMSNorm(32, eps=1e-3),
        nn.Linear(32, 9),
    )
    return model, normal(BATCH, 2, 3, 3, dtype=torch.float64, device=device)


def gpt2(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval(), torch.randint(30, (BATCH, 5), device=device)


def build(maker, device, dtype=torch.float64, **options):
    model, x = maker(device, **options)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model.to(device, dtype), x.to(dtype) if x.is_floating_point() else x


def loss(output):
    return getattr(output, "logits", output).sin().flatten(1).sum(1)


def sketch(model, x, **options):
    return collected(model, lambda x: loss(model(x)), x, **options)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("maker", [language, vision, gpt2])
@pytest.mark.parametrize("way", [collected, sketched])
def test_each_method_follows_its_definition(device, maker, method, way, monkeypatch):
    monkeypatch.setattr(plan, "MAX_FORMED_BYTES", 1000)
    model, x = build(maker, device)
    job = model, lambda x: loss(model(x)), x
    gradients = one_at_a_time(*job)
    with path():
        per_layer, whole = (way(*job, method=method, per_layer=each) for each in (True, False))
    expected = expected_layers(model, gradients, method)
    torch.testing.assert_close(per_layer, expected, check_device=False)
    torch.testing.assert_close(whole.cpu(), expected_sketch(model, gradients, method))


def test_exact_equals_projecting_vmap_of_grad(device):
    model, x = build(vision, device)
    per_sample = vmap(
        grad(lambda weights, one: loss(functional_call(model, weights, one[None]))[0]), (None, 0)
    )
    gradients = per_sample(dict(model.named_parameters()), x)
    torch.testing.assert_close(sketch(model, x), sjlt.project(gradients, K, 2, seed=SEED))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, method, reentrant):
    model, x = build(language, device)
    expected = sketch(model, x, method=method)
    model.reentrant = reentrant
    torch.testing.assert_close(sketch(model, x, method=method), expected)


def test_checkpointing_still_frees_activations():
    model, seen = nn.Sequential(nn.Tanh(), nn.Linear(3, 3), nn.Linear(3, 3)), []
    model[1].register_forward_hook(
        lambda layer, x, y: seen.append(weakref.ref(y.untyped_storage()))
    )
    with GradientSketcher(model, K, seed=0) as sketcher:
        output = sketcher.record(
            lambda x: loss(checkpoint(model, x, use_reentrant=False)), normal(2, 3)
        )
        gc.collect()
        assert output.requires_grad
        assert seen[0]() is None


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
def test_lower_precisions(device, method, precision):
    model, x = build(language, device)
    for parameter in model.parameters():
        parameter.data = (parameter.data / 2).bfloat16().double()
    model.block[2] = nn.Tanh()  # rounding would flip some of ReLU's choices
    expected = sketch(model, x, method=method)
    model.to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
    with GradientSketcher(model, K, 2, seed=SEED, method=method) as sketcher:
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
            losses = sketcher.record(lambda x: loss(model(x).float()), x)
        losses.sum().backward()
        result = sketcher.collect()
    assert result.dtype == torch.float32
    # A gradient passes through some tens of roundings.
    eps = torch.finfo(torch.float32 if precision == "float32" else torch.bfloat16).eps
    assert (result - expected).norm() <= 16 * eps * expected.norm()


def test_the_model_is_left_as_it_was(device):
    model, x = build(vision, device)
    twin = copy.deepcopy(model)
    loss(twin(x)).mean().backward()
    sketch(model, x)
    sketched(model, lambda x: loss(model(x)), x)
    torch.testing.assert_close(
        [p.grad for p in model.parameters()], [p.grad for p in twin.parameters()]
    )
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    for each in model.parameters():
        assert not (each._backward_hooks or each._post_accumulate_grad_hooks or vars(each))


def test_rescaling_and_mask_size():
    model, x = nn.Linear(16, 16, bias=False), normal(2, 16)
    for method in ("grass", "factgrass"):
        plain, scaled = (sketch(model, x, method=method, mask_size=16, rescale=on) for on in (0, 1))
        torch.testing.assert_close(scaled, 4 * plain)
    torch.testing.assert_close(sketch(model, x, method="grass", mask_size=10**6), sketch(model, x))


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layer, self.ids, self.call = nn.Linear(3, 3), nn.Embedding(3, 3), forward

    def forward(self, x):
        return self.call(self, x)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (
            nn.Sequential(LearntPower(), LearntPower()),
            RuntimeError,
            "no fast path serves 0.weight, 1.weight",
        ),
        (nn.Linear(3, 3).requires_grad_(False), ValueError, "all are frozen.*is_trainable"),
        (nn.LazyLinear(3), TypeError, "weight, which is a UninitializedParameter"),
        (nn.Sequential(nn.BatchNorm1d(3)), RuntimeError, r"0 normalises over the batch"),
        (Custom(lambda m, x: m.layer(x - m.layer(x).mean(0))), RuntimeError, "share rows"),
        (nn.Linear(3, 3, device="meta"), ValueError, "weight, which is offloaded"),
    ],
    ids=range(6),
)
def test_nothing_is_left_out_in_silence(model, error, message):
    with pytest.raises(error, match=message):
        sketch(model, normal(3, 3))


def test_batch_norm_in_training_mode_is_refused_before_it_changes():
    model = nn.Sequential(nn.BatchNorm1d(3))
    with pytest.raises(RuntimeError, match="0 normalises over the batch"):
        sketched(model, lambda x: model(x).sum(1), normal(3, 3))
    assert model[0].num_batches_tracked == 0


def test_a_parameter_that_was_unfrozen_later():
    model = nn.Linear(3, 3)
    model.bias.requires_grad_(False)
    with GradientSketcher(model, K, seed=0) as sketcher:
        model.bias.requires_grad_()
        with pytest.raises(RuntimeError, match="bias was replaced, frozen or unfrozen"):
            sketcher.record(lambda x: loss(model(x)), normal(2, 3))


def test_an_interrupt_leaves_no_capture_behind():
    def interrupted(x):
        model(x)
        raise KeyboardInterrupt

    model, x = nn.Linear(3, 3), normal(3, 3)
    for way in (sketched, collected):
        with pytest.raises(KeyboardInterrupt):
            way(model, interrupted, x)
        assert not torch.overrides.has_torch_function((x,))
        assert not (vars(model.weight) or model._forward_pre_hooks)


@pytest.mark.parametrize("option", ["broadcast_buffers", "find_unused_parameters", "static_graph"])
def test_distributed_data_parallel(tmp_path, option):
    model, x = build(language, torch.device("cpu"))
    model.unused.requires_grad_(False)
    expected = expected_sketch(model, one_at_a_time(model, lambda x: loss(model(x)), x))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model, **{option: True})
        for sketched_model in (model, wrapped):
            job = sketched_model, lambda x: loss(wrapped(x)), x
            assert_rows_close(sketched(*job, x), expected.repeat(2, 1))
            assert_rows_close(collected(*job), expected)
        assert wrapped.require_backward_grad_sync
    finally:
        torch.distributed.destroy_process_group()


def test_a_copy_of_a_sketcher_serves_the_copy_of_its_model():
    model, x = nn.Linear(3, 3), normal(2, 3)
    model.sketcher = make_sketcher(model, method="factgrass")
    expected = sketch_dataset(model.sketcher, [x], lambda x: loss(model(x)), progress=False)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        result = sketch_dataset(twin.sketcher, [x], lambda x, m=twin: loss(m(x)), progress=False)
        assert result.equal(expected)
