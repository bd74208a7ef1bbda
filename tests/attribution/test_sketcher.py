"""The gradient sketcher against gradients that are computed one sample at a time."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from reference import Matrix, splitmix64
from support import concatenated, normal
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils.checkpoint import checkpoint

import sjlt
from sjlt.attribution import GradientSketcher

K, SEED, BATCH = 12, 3, 4
METHODS = ["exact", "grass", "factgrass"]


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
    return getattr(output, "logits", output).sin().sum()


def one_at_a_time(model, x):
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    weights = list(trainable.values())
    samples = [
        torch.autograd.grad(loss(model(each[None])), weights, materialize_grads=True) for each in x
    ]
    return dict(zip(trainable, map(torch.stack, zip(*samples, strict=True)), strict=True))


def sketch(model, x, **options):
    with GradientSketcher(model, K, 2, seed=SEED, **options) as sketcher:
        loss(model(x)).backward()
        return sketcher.collect()


def projected(x, seed, offset=0):
    return Matrix.seeded(x.shape[1], K, 2, seed, offset).project(x).value


def masked(gradients, seed):
    whole = concatenated(gradients).cpu()
    return projected(whole[:, sjlt.GraSSProjection(whole.shape[1], K, seed=seed).mask.cpu()], seed)


def factored(layer, gradients, seed):
    weight, *bias = (each.cpu() for each in gradients)
    weight = weight.mT if type(layer).__name__ == "Conv1D" else weight
    masks = sjlt.FactGraSSProjection(*weight.shape[:0:-1], K, bias=bool(bias), seed=seed).cpu()
    whole = torch.cat([weight, *(each[..., None] for each in bias)], 2)
    return projected(whole[:, masks.output_mask][:, :, masks.input_mask].flatten(1), seed)


def expected_layers(model, x, method):
    layers = {}
    for name, gradient in one_at_a_time(model, x).items():
        layers.setdefault(name.rpartition(".")[0], []).append(gradient)
    expected, offset = {}, 0
    for number, (name, gradients) in enumerate(layers.items()):
        seed = int(splitmix64(SEED, 5 + number)[0])
        if method == "exact":
            expected[name] = projected(concatenated(gradients), SEED, offset)
            offset += concatenated(gradients).shape[1]
        elif method == "factgrass" and gradients[0].dim() == 3 and name != "6":  # a 2-D LayerNorm
            expected[name] = factored(model.get_submodule(name), gradients, seed)
        else:
            expected[name] = masked(gradients, seed)
    return expected


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("maker", [language, vision, gpt2])
def test_each_method_follows_its_definition(device, maker, method, monkeypatch):
    model, x = build(maker, device)
    expected = expected_layers(model, x, method)
    per_layer = sketch(model, x, method=method, per_layer=True)
    torch.testing.assert_close(per_layer, expected, check_device=False)
    whole = (
        masked(one_at_a_time(model, x).values(), SEED)
        if method == "grass"
        else sum(expected.values())
    )
    torch.testing.assert_close(sketch(model, x, method=method).cpu(), whole)


def test_exact_equals_projecting_vmap_of_grad(device):
    model, x = build(vision, device)
    per_sample = vmap(
        grad(lambda weights, one: loss(functional_call(model, weights, one[None]))), (None, 0)
    )
    with GradientSketcher(model, K, seed=0):  # which stays out of the way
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
    with GradientSketcher(model, K, seed=0):
        output = checkpoint(model, normal(2, 3), use_reentrant=False)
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
            total = loss(model(x).float())
        total.backward()
        result = sketcher.collect()
    assert result.dtype == torch.float32
    # A gradient passes through some tens of roundings.
    eps = torch.finfo(torch.float32 if precision == "float32" else torch.bfloat16).eps
    assert (result - expected).norm() <= 16 * eps * expected.norm()


def test_the_model_is_left_as_it_was(device):
    model, x = build(vision, device)
    twin = copy.deepcopy(model)
    loss(twin(x)).backward()
    sketch(model, x)
    torch.testing.assert_close(
        [p.grad for p in model.parameters()], [p.grad for p in twin.parameters()]
    )
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert not any(each._backward_hooks for each in model.parameters())


def test_rescaling_and_mask_size():
    model, x = nn.Linear(16, 16, bias=False), normal(2, 16)
    for method in METHODS[1:]:
        plain, scaled = (sketch(model, x, method=method, mask_size=16, rescale=on) for on in (0, 1))
        torch.testing.assert_close(scaled, 4 * plain)
    torch.testing.assert_close(sketch(model, x, method="grass", mask_size=10**6), sketch(model, x))


def test_passes_add_up_until_they_are_collected():
    model, x = build(language, torch.device("cpu"))
    with GradientSketcher(model, K, 2, seed=SEED) as sketcher:
        with torch.no_grad():
            model(x[:3])
        with pytest.raises(RuntimeError, match="nothing to collect"):
            sketcher.collect()
        for _ in range(2):
            loss(model(x)).backward()
        twice = sketcher.collect()
        loss(model.forward(x[:1])).backward()
        torch.testing.assert_close(2 * sketcher.collect(), twice[:1])
        loss(model(x)).backward()
        with pytest.raises(RuntimeError, match="a batch of 2 followed one of 4"):
            loss(model(x[:2])).backward()


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layer, self.ids, self.call = nn.Linear(3, 3), nn.Embedding(3, 3), forward

    def forward(self, x):
        return self.call(self, x)


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (nn.Sequential(nn.Linear(3, 3), nn.PReLU()), ValueError, "1.weight, a parameter of PReLU"),
        (nn.MultiheadAttention(3, 1), ValueError, "in_proj_weight, a parameter of Multihead"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), ValueError, "cannot sketch bias"),
        (nn.Linear(3, 3).requires_grad_(False), ValueError, "all are frozen"),
        (nn.Sequential(nn.BatchNorm1d(3)), RuntimeError, r"0 normalises over the batch"),
        (
            Custom(lambda m, x: m.layer(x) @ m.layer.weight),
            RuntimeError,
            "layer.weight, which is used",
        ),
        (Custom(lambda m, x: m.layer(x + m.layer.bias)), RuntimeError, "layer.bias, which is used"),
        (Custom(lambda m, x: m.layer(x.repeat(2, 1))), RuntimeError, r"batch size, 3, .* \[6, 3\]"),
        (
            Custom(lambda m, x: x + m.layer(x[:1]).double()[0]),
            RuntimeError,
            "goes into SelectBackward",
        ),
        (Custom(lambda m, x: m.ids(torch.arange(2))[None]), RuntimeError, "ids: all samples share"),
        (Custom(lambda m, x: x + m.ids(torch.arange(3))), RuntimeError, "ids of ids are positions"),
    ],
    ids=range(11),
)
def test_nothing_is_left_out_in_silence(model, error, message):
    with pytest.raises(error, match=message):
        sketch(model, normal(3, 3))


def test_a_parameter_used_only_in_the_loss_or_unfrozen_later():
    model = Custom(lambda m, x: m.layer(x))
    model.layer.bias.requires_grad_(False)
    with GradientSketcher(model, K, seed=0) as sketcher:
        (model(normal(2, 3)) @ model.ids.weight).sum().backward()
        with pytest.raises(RuntimeError, match=r"ids\.weight, which is used"):
            sketcher.collect()
        model.layer.bias.requires_grad_()
        loss(model(normal(2, 3))).backward()
        with pytest.raises(RuntimeError, match=r"layer\.bias was replaced, frozen or unfrozen"):
            sketcher.collect()


@pytest.mark.parametrize("name", ["words.weight", "block.1.bias", "lora.0.weight"])
@pytest.mark.parametrize("reentrant", [None, True])
def test_a_sketched_parameter_that_the_loss_uses_too(device, name, reentrant):
    model, x = build(language, device, reentrant=reentrant)
    with GradientSketcher(model, K, seed=0) as sketcher:
        (loss(model(x)) + model.get_parameter(name)[-1].sum()).backward()
        with pytest.raises(RuntimeError, match=f"{name}, which is used"):
            sketcher.collect()


def test_other_backward_passes_and_hooks():
    model, x = build(vision, torch.device("cpu"))
    expected = sketch(model, x)
    model[-1].weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    with GradientSketcher(model, K, 2, seed=SEED) as sketcher:
        torch.autograd.grad(loss(model(x.requires_grad_())), x)
        torch.autograd.grad(loss(model(x)), list(model.parameters()))
        torch.testing.assert_close(sketcher.collect(), expected)
        with pytest.raises(RuntimeError, match="create_graph=True"):
            torch.autograd.grad(loss(model(x)), x, create_graph=True)


def test_copies_of_the_model_are_not_sketched():
    model = nn.Linear(3, 3)
    with GradientSketcher(model, K, seed=0) as sketcher:
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            for batch in (2, 3):
                loss(twin(normal(batch, 3))).backward()
        with pytest.raises(RuntimeError, match="nothing to collect"):
            sketcher.collect()
