"""Each rule, over the arguments that its operations take, and the methods that shrink matrices."""

import copy
import itertools

import families
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import normal
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from truth import (
    METHODS,
    assert_rows_close,
    collected,
    entry_by_entry,
    expected_sketch,
    one_at_a_time,
    path,
    sketched,
)

from sjlt.attribution import GradientSketcher, sketch_dataset
from sjlt.attribution._capture import rules


class Standardised(nn.Conv2d):
    def forward(self, x):
        variance, mean = torch.var_mean(self.weight, (1, 2, 3), keepdim=True)
        return functional.conv2d(x, (self.weight - mean) / variance.sqrt(), self.bias)


class Frames(nn.Conv2d):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).unflatten(0, x.shape[:2])


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        is_padding = (x[..., 0] > 0).index_fill(1, x.new_zeros(1).long(), False)
        x = x if self.batch_first else x.transpose(0, 1)
        keys = x if self.kdim == x.shape[-1] else x[..., : self.kdim]
        y, weights = super().forward(x, keys, keys, is_padding)
        return (y if self.batch_first else y.transpose(0, 1)) * weights[..., :1]


def pruned():
    return prune.random_unstructured(nn.Linear(5, 4), "weight", 0.5)


# A layer, and the shape of a sample. Embeddings take ids.
LAYERS = {
    "linear": (lambda: nn.Linear(5, 4, bias=False), (2, 6, 5)),
    "pruned": (pruned, (5,)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 4)), (5,)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (4, 9)),
    "conv2d, same": (lambda: nn.Conv2d(2, 4, (2, 3), padding="same", dilation=(3, 1)), (2, 6, 5)),
    "conv2d, patches": (lambda: nn.Conv2d(2, 4, (2, 3), stride=(2, 3)), (2, 5, 7)),
    "conv2d, 1 × 1": (lambda: nn.Conv2d(5, 4, 1, padding="valid"), (5, 2, 2)),
    "conv2d, standardised": (lambda: Standardised(2, 4, 2), (2, 4, 4)),
    "conv2d, frames": (lambda: Frames(2, 4, 2), (5, 2, 4, 4)),
    "conv3d": (lambda: nn.Conv3d(2, 2, 2, padding=1, padding_mode="reflect"), (2, 4, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (4, 2, 4)),
    "transposed, dilated": (lambda: nn.ConvTranspose1d(2, 3, 2, 1, 1, 2, dilation=3), (2, 4)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=4), (4, 5, 6)),
    "attention": (lambda: Attention(6, 2), (4, 6)),
    "attention, samples first": (lambda: Attention(6, 2, batch_first=True), (3, 6)),
    "attention, other keys": (lambda: Attention(6, 2, kdim=3, vdim=3, add_bias_kv=True), (4, 6)),
    "layer norm": (lambda: nn.LayerNorm([2, 5], bias=False), (4, 2, 5)),
    "rms norm": (lambda: nn.RMSNorm(5), (4, 5)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (4, 5)),
    "batch norm": (lambda: nn.BatchNorm1d(5), (5,)),
    "instance norm": (lambda: nn.InstanceNorm1d(4, affine=True), (4, 5)),
    "running norm": (lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True), (4, 5)),
    "prelu": (nn.PReLU, (4, 5)),
    "prelu, channels": (lambda: nn.PReLU(4), (4, 2, 5)),
    "prelu, features": (lambda: nn.PReLU(5), (5,)),
    "embedding": (lambda: nn.Embedding(100, 4, padding_idx=2), (2, 6)),
    "embedding, sparse": (lambda: nn.Embedding(5, 4, sparse=True, max_norm=9.0), (6,)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(device, name):
    make, shape = LAYERS[name]
    layer = make().to(device, torch.float64).eval()
    x = normal(3, *shape, dtype=torch.float64, device=device)
    x = torch.randint(5, x.shape, device=device) if "embedding" in name else x
    job = layer, lambda x: layer(x).sin().flatten(1).sum(1), x
    gradients = one_at_a_time(*job)
    for method in ("exact", "grass"):
        with path():
            for way in (sketched, collected):
                result = way(*job, method=method)
                assert_rows_close(result, expected_sketch(layer, gradients, method))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_convolution(device, monkeypatch, data):
    def sizes(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    torch.manual_seed(0)
    dims, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 1, 2, 3]))
    channels = [groups * data.draw(st.sampled_from([1, 1, 3])) for _ in range(2)]
    geometry = {"stride": sizes(1, 3), "padding": sizes(0, 2), "dilation": sizes(1, 2)}
    if transposed := data.draw(st.booleans()):
        geometry["output_padding"] = [each - 1 for each in geometry["stride"]]
    elif data.draw(st.booleans()):
        geometry |= {"stride": 1, "padding": "same"}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    dtype = data.draw(st.sampled_from([torch.float64, torch.bfloat16]))
    layer = kind(*channels, sizes(1, 3), groups=groups, **geometry).to(device, dtype)
    x = normal(3, *sizes(5, 6), channels[0], dtype=dtype, device=device).movedim(-1, 1)
    x = x.contiguous() if data.draw(st.booleans()) else x
    limit = data.draw(st.sampled_from([1, 3000, 2**24]))
    monkeypatch.setattr(rules, "PATCH_BYTES_ON_CPU", limit)
    monkeypatch.setattr(rules, "PATCH_BYTES_ON_GPU", limit)
    wide, method = copy.deepcopy(layer).double(), data.draw(st.sampled_from(METHODS[:2]))
    gradients = one_at_a_time(wide, lambda x: wide(x).sin(), x.double())
    with path():
        result = sketched(layer, lambda x: layer(x).sin().flatten(1).sum(1), x, method=method)
    assert_rows_close(result, expected_sketch(layer, gradients, method), dtype)


def test_batch_normalisation_with_the_channels_last(device, dtype):
    layer = nn.BatchNorm2d(8).to(device, dtype).eval()
    layer.running_mean.normal_(), layer.running_var.uniform_(0.5, 2)
    x = normal(3, 4, 5, 8, dtype=dtype, device=device).movedim(-1, 1)
    job = layer, lambda x: layer(x).sin().sum((1, 2, 3)), x
    assert_rows_close(sketched(*job), expected_sketch(layer, one_at_a_time(*job)), dtype)


@pytest.mark.parametrize("kind", ["eager", "grouped_mm"])
def test_a_mixture_of_experts(device, kind):
    sizes = families.SIZES | {"intermediate_size": 8, "num_experts": 5, "num_experts_per_tok": 2}
    model = families.hugging_face("OlmoeForCausalLM", "OlmoeConfig", **sizes, eos_token_id=1)
    model.set_experts_implementation(kind)
    model, losses, make_batch = families.build(
        lambda: families.causal(model), device, torch.float32
    )
    batch = make_batch(4, 3)
    gradients = entry_by_entry(model, losses, batch)
    for method, way in itertools.product(METHODS, (sketched, collected)):
        with path():
            result = way(model, losses, batch, method=method)
        assert_rows_close(result, expected_sketch(model, gradients, method), torch.float32)
    adam = torch.optim.Adam(model.parameters(), betas=(0.0, 0.0), eps=1.0)
    steps = {name: each / (each.abs() + 1) for name, each in gradients.items()}
    with pytest.warns(UserWarning, match="no step"):
        result = sketched(model, losses, batch, optimizer=adam)
    assert_rows_close(result, expected_sketch(model, steps), torch.float32)


def test_an_embedding_that_scales_by_frequency_ties_its_samples_together(device):
    layer = nn.Embedding(3, 4, scale_grad_by_freq=True).to(device, torch.float64)
    job = layer, lambda ids: layer(ids).sin().sum((1, 2)), torch.randint(3, (3, 6), device=device)
    with path("depends on its batch"):
        assert_rows_close(sketched(*job), expected_sketch(layer, entry_by_entry(*job)))


class Wide(nn.Module):
    """With sides that stay, that shrink to 512 and that shrink to an eighth, in every form."""

    def __init__(self, slow):
        super().__init__()
        self.words, self.up = nn.Embedding(4200, 520), nn.Linear(520, 1600)
        self.down, self.head = nn.Linear(1600, 520, bias=False), nn.Linear(520, 4200, bias=False)
        self.head.weight = self.words.weight
        self.table, self.slow = nn.Parameter(torch.randn(600, 3)), slow

    def forward(self, ids):
        x = self.down(self.up(self.words(ids)).tanh())
        x = x + x.cos() @ self.down.weight @ self.up.weight + self.table.sum(1)[:520]
        if self.slow:
            x = torch.einsum("bti,io->bto", x, self.down.weight)[..., :520]
        return self.head(x / 30)


@pytest.mark.parametrize("slow", [False, True])
def test_matrices_that_shrink(device, slow):
    model = Wide(slow).to(device, torch.float64)
    job = (
        model,
        lambda ids: model(ids).sin().sum((1, 2)),
        torch.randint(4200, (2, 3), device=device),
    )
    gradients = one_at_a_time(*job)
    for method in METHODS[1:]:
        expected = expected_sketch(model, gradients, method)
        with path("down.weight" if slow else None):
            for way in (sketched,) if slow else (sketched, collected):
                assert_rows_close(way(*job, method=method), expected)


def test_two_sided_ignores_the_masks_settings_and_is_exact_for_small_matrices():
    model, x = nn.Linear(512, 7), normal(3, 512)
    job = model, lambda x: model(x).sin().sum(1), x
    assert sketched(*job, method="twosided", mask_size=1, rescale=True).equal(sketched(*job))


def test_the_known_answers_of_the_two_sided_method(device):
    """As in docs/matrix-format.md: where one entry of a gradient lands."""
    model = nn.Sequential(nn.Linear(600, 5000), nn.Linear(5000, 3, bias=False)).to(device)
    for name, row, column, seed, position, sign in [
        ("0", 0, 0, 0, 35, 1),
        ("0", 4999, 599, 0, 78, -1),
        ("0", 1234, 77, 42, 115, -1),
        ("1", 2, 4321, 42, 122, -1),
    ]:
        layer = model.get_submodule(name)
        x = functional.one_hot(torch.tensor([column] * 2), layer.in_features).to(device).float()
        with GradientSketcher(model, 128, seed=seed, method="twosided") as sketcher:
            sketch = sketch_dataset(
                sketcher, [x], lambda x, w=layer.weight, i=row: (x @ w.T)[:, i], progress=False
            )
        assert sketch.equal(sign * functional.one_hot(torch.tensor([position] * 2), 128).float())


def test_sketches_are_copied_while_the_next_batch_runs(device):
    model = nn.Sequential(nn.Linear(1600, 600), nn.Tanh(), nn.Linear(600, 1600)).to(device)
    batches = list(normal(6, 4, 200, 1600, device=device))

    def losses(x):
        x.sum().item()  # waits for the stream, as many models do
        return model(x).sin().sum((1, 2))

    expected = torch.cat([collected(model, losses, x, method="twosided").cpu() for x in batches])
    assert_rows_close(sketched(model, losses, *batches, method="twosided"), expected, torch.float32)
