"""Explanations, against one plain backward pass for each position of each layer, in float64."""

import copy
import functools
import html.parser
import math
import re

import families
import pytest
import torch
from families import SIZES, WIDTH, WORDS, build, causal, hugging_face, squashed
from reference import Matrix
from test_rules import LAYERS
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from truth import SEED, C, K, LearntPower, make_sketcher, stream

from sjlt.attribution import Explanation, next_token_losses, sketch_dataset
from sjlt.attribution._explain import explain
from sjlt.attribution._explaining import shares

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")

TOKENS = 7
CHANNELS_FIRST = (nn.modules.conv._ConvNd, nn.BatchNorm2d, nn.GroupNorm, nn.PReLU)


def a_direction():
    return torch.randn(K, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def explained(model, loss, batch, scale=1.0, **options):
    options.setdefault("method", "twosided")
    return explain(make_sketcher(model, **options), a_direction() * scale, batch, loss)


def pulled_back(model, method="twosided", factors=None):
    """By parameter, the tensor whose inner product with its gradient is its term of the score."""
    found, offset = {}, 0
    trainable = [item for item in model.named_parameters() if item[1].requires_grad]
    for number, (name, parameter) in enumerate(trainable):
        shape = list(parameter.shape)
        is_shrunk = method == "twosided" and len(shape) == 2
        sizes = [min(n, max(512, n // 8)) for n in shape] if is_shrunk else shape
        matrix = Matrix.seeded(math.prod(sizes), K, C, SEED, offset)
        values = matrix.transpose(a_direction()[None]).value.reshape(sizes)
        for dim in range(len(shape)):
            if sizes[dim] != shape[dim]:
                side = Matrix.seeded(shape[dim], sizes[dim], 1, stream(SEED, 5 + 2 * number + dim))
                values = side.transpose(values, dim).value
        found[parameter] = values.to(parameter.device) * (factors or {}).get(name, 1)
        offset += parameter.numel()
    return found


def score_of(output, delta, parameters, directions):
    gradients = torch.autograd.grad(output, parameters, delta, retain_graph=True, allow_unused=True)
    pairs = zip(parameters, gradients, strict=True)
    return sum(float((directions[each] * grad).sum()) for each, grad in pairs if grad is not None)


def calls_of(model, loss, batch, names):
    """For each call of these modules: its name, its arguments, and the gradient of its output."""
    calls = []

    def note(name, module, args, kwargs, output):
        is_tuple = isinstance(output, tuple)
        first = output[0] if is_tuple else output
        calls.append((name, args, kwargs, first))
        return output if is_tuple else output.clone()  # as the model may change it in place

    modules = {name: model.get_submodule(name) for name in names}
    hooks = [
        module.register_forward_hook(functools.partial(note, name), with_kwargs=True)
        for name, module in modules.items()
    ]
    total = loss(batch).sum()
    for hook in hooks:
        hook.remove()
    deltas = torch.autograd.grad(total, [call[3] for call in calls], allow_unused=True)
    return [(*call[:3], d) for call, d in zip(calls, deltas, strict=True) if d is not None]


def position_by_position(model, loss, batch, directions, names=None):
    """By module, the flattened shares of its output's positions, for all parameters under it."""
    if names is None:
        names = [name for name, module in model.named_modules() if is_layer(module)]
    expected = {}
    for name, args, kwargs, delta in calls_of(model, loss, batch, names):
        module = model.get_submodule(name)
        output = module(*map(as_leaf, args), **kwargs)
        output = output[0] if isinstance(output, tuple) else output
        parameters = [each for each in module.parameters() if each.requires_grad]
        shape = list(output.shape)
        shape[1 if isinstance(module, CHANNELS_FIRST) else -1] = 1
        numbers = torch.arange(math.prod(shape), device=output.device)
        masks = [(numbers == number).view(shape) for number in numbers]
        found = [score_of(output, delta * mask, parameters, directions) for mask in masks]
        expected[name] = expected.get(name, 0) + torch.tensor(found, dtype=torch.float64)
    return expected


def as_leaf(value):
    """PyTorch's CPU group norm crashes if a channels-last input needs no gradient."""
    if not torch.is_tensor(value):
        return value
    return value.detach().contiguous()


def is_layer(module):
    has_own = any(each.requires_grad for each in module.parameters(recurse=False))
    return has_own and all(not list(child.parameters()) for child in module.children())


def assert_close(result, expected, size, dtype=torch.float64):
    """A share passes through some tens of roundings. `size` is that of the largest."""
    factor = 16 if dtype.itemsize == 2 else 1024
    error = (torch.as_tensor(result, dtype=torch.float64) - expected).abs().max()
    assert size > 0
    assert error <= factor * torch.finfo(dtype).eps * size


def assert_shares(layers, expected, dtype=torch.float64):
    size = max(each.abs().max() for each in expected.values())
    for name, each in expected.items():
        if layers[name].dim() == 0:
            each = each.sum()
        assert layers[name].numel() == each.numel(), name
        assert_close(layers[name].flatten(), each, size, dtype)


def assert_score(explanation, model, loss, batch, directions, dtype=torch.float64):
    expected = score_of(loss(batch).sum(), None, list(directions), directions)
    size = sum(each.abs().sum() for each in explanation.layers.values())
    assert_close(explanation.score, expected, size, dtype)
    assert_close(sum(each.sum() for each in explanation.layers.values()), explanation.score, size)


def checked(model, loss, batch, names=None, dtype=torch.float64, **options):
    explanation = explained(model, loss, batch, **options)
    directions = pulled_back(model, **options)
    assert_score(explanation, model, loss, batch, directions, dtype)
    expected = position_by_position(model, loss, batch, directions, names)
    assert_shares(explanation.layers, expected, dtype)
    return explanation


def family(maker, device, dtype=torch.float64):
    model, loss, batch = build(maker, device, dtype)
    return model, loss, batch(1, TOKENS)


def shapes_of(explanation):
    return {name: tuple(each.shape) for name, each in explanation.layers.items()}


def llama_eager():
    options = {"num_key_value_heads": 1, "attn_implementation": "eager"}
    return causal(hugging_face("LlamaForCausalLM", "LlamaConfig", **SIZES, **options))


# Hugging Face computes their norms in float32, whatever the model's dtype.
IN_FLOAT32 = [families.llama, llama_eager, families.gemma, families.lora]


@pytest.mark.parametrize(
    "maker", [families.gpt2, families.opt, families.bert, families.whisper, *IN_FLOAT32]
)
def test_texts(maker, device):
    model, loss, batch = family(maker, device)
    dtype = torch.float32 if maker in IN_FLOAT32 else torch.float64
    explanation = checked(model, loss, batch, dtype=dtype)
    if maker is families.whisper:
        assert explanation.positions(like="proj_out").shape == (TOKENS,)
        assert explanation.positions(like="model.encoder.layers").shape == (5,)
        return
    pooled = {name for name, shape in shapes_of(explanation).items() if shape != (TOKENS,)}
    assert pooled == ({"bert.pooler.dense", "classifier"} if maker is families.bert else set())
    total = sum(each for name, each in explanation.layers.items() if name not in pooled)
    assert_close(explanation.positions(), total, total.abs().max())


def test_norms_of_heads_count_for_their_tokens(device):
    sizes = SIZES | {"num_attention_heads": TOKENS, "num_key_value_heads": TOKENS, "head_dim": 4}
    model, loss, batch = family(
        lambda: causal(hugging_face("Qwen3ForCausalLM", "Qwen3Config", **sizes)), device
    )
    name = "model.layers.0.self_attn.q_norm"
    expected = position_by_position(model, loss, batch, pulled_back(model), [name])[name]
    explanation = explained(model, loss, batch)
    assert_shares(explanation.layers, {name: expected.view(TOKENS, -1).sum(1)}, torch.float32)
    assert explanation.positions().shape == (TOKENS,)


@pytest.mark.parametrize("maker", [families.t5, families.t5_eager])
@pytest.mark.parametrize("targets", [TOKENS, 4])
@pytest.mark.parametrize("shares_module", [False, True])
def test_encoder_and_decoder(maker, targets, shares_module, device):
    model, _, batch = family(maker, device)

    def loss(batch):
        ids = batch["input_ids"][:, :targets] if targets < TOKENS else batch["input_ids"]
        return squashed(model(**batch, decoder_input_ids=ids).logits)

    expected = position_by_position(model, loss, batch, pulled_back(model))
    if shares_module:
        model.encoder.embed_tokens = model.decoder.embed_tokens = model.shared
    explanation = explained(model, loss, batch)
    assert_shares(explanation.layers, expected, torch.float32)
    biases = {name for name in expected if "relative" in name}
    assert {name for name, shape in shapes_of(explanation).items() if not shape} == biases
    of_source = {name for name in expected if re.match(r"encoder|.*EncDecAttention\.[kv]", name)}
    for like, names in ("encoder", of_source), ("lm_head", expected.keys() - of_source):
        total = sum(expected[name] for name in names - biases)
        assert_close(explanation.positions(like=like), total, total.abs().max(), torch.float32)
    for prefix in "", "decoder":
        with pytest.raises(ValueError, match="different positions") as caught:
            explanation.positions(prefix)
        listed = re.findall(r"'([\w.]+)'", str(caught.value).partition("\n")[2])
        assert ("encoder" in listed) == (prefix == "")
        assert {len(explanation.positions(each)) for each in listed} == {TOKENS, targets}


def test_an_adapter_of_an_encoder_and_a_decoder(device):
    model, loss, batch = family(families.t5, device)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith((".q.weight", ".v.weight")))
    explanation = checked(model, loss, batch, dtype=torch.float32)
    assert explanation.positions("encoder").shape == (TOKENS,)
    with pytest.raises(ValueError, match="different positions"):
        explanation.positions()


@pytest.mark.parametrize("maker", [families.transformer, families.transformer_tokens_first])
def test_pytorchs_transformer(maker, device):
    model, loss, batch = family(maker, device)
    names = [name for name, _ in model.named_modules() if re.search("linear|norm", name)]
    explanation = checked(model, loss, batch, names)
    assert set(shapes_of(explanation).values()) == {(TOKENS,)}
    attention = "decoder.layers.0.multihead_attn"
    assert torch.equal(
        explanation.positions("decoder", like="encoder"), explanation.layers[f"{attention}#2"]
    )


def mixtral(implementation):
    options = {"num_key_value_heads": 1, "num_local_experts": 5}
    options |= {"intermediate_size": 16, "experts_implementation": implementation}
    return causal(hugging_face("MixtralForCausalLM", "MixtralConfig", **SIZES | options))


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_stacked_experts(implementation, device):
    model, loss, batch = family(lambda: mixtral(implementation), device, torch.float32)
    explanation = explained(model, loss, batch)
    model.double().set_experts_implementation("eager")
    names = [name for name, module in model.named_modules() if is_layer(module)]
    names = [name for name in names if not name.endswith("gate")]  # it has several outputs
    expected = position_by_position(model, loss, batch, pulled_back(model), names)
    assert "model.layers.0.mlp.experts" in expected
    assert_shares(explanation.layers, expected, torch.float32)
    assert set(shapes_of(explanation).values()) == {(TOKENS,)}
    assert explanation.positions().shape == (TOKENS,)


class Experts(nn.ModuleList):
    """They get 4, 1, 0 and 2 tokens."""

    ROUTES = 3, 0, 0, 1, 0, 3, 0

    def __init__(self, dispatch):
        expert = nn.Sequential(nn.Linear(WIDTH, 5), nn.LayerNorm(5), nn.Linear(5, WIDTH))
        super().__init__(copy.deepcopy(expert) for _ in range(4))
        self.dispatch = dispatch

    def forward(self, x):
        routes = torch.tensor(self.ROUTES, device=x.device)
        rows = x.reshape(-1, WIDTH)
        if self.dispatch == "sort":
            order = routes.argsort()
            parts = rows.index_select(0, order).split(routes.bincount().tolist())
            outputs = torch.cat([expert(part) for expert, part in zip(self, parts, strict=True)])
            return outputs[order.argsort()].view_as(x)
        result = torch.zeros_like(x if self.dispatch == "mask" else rows)
        for number, expert in enumerate(self):
            is_its = routes == number
            if self.dispatch == "mask":
                result[is_its[None]] += expert(x[is_its[None]])
            else:
                (tokens,) = torch.where(is_its)
                result.index_add_(0, tokens, expert(rows[None, tokens].reshape(-1, WIDTH)))
        return result.view_as(x)


def prepared(model, device, *shape):
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    x = torch.randn(shape or (1, TOKENS, WIDTH), dtype=torch.float64, device=device)
    return model.to(device, torch.float64).eval(), lambda x: squashed(model(x)), x


@pytest.mark.parametrize("dispatch", ["indices", "mask", "sort"])
@pytest.mark.parametrize("wrapper", ["none", "checkpoint", "reentrant"])
def test_a_loop_over_experts(dispatch, wrapper, device):
    layers = nn.Linear(WIDTH, WIDTH), Experts(dispatch), nn.Linear(WIDTH, 3)
    model, loss, x = prepared(nn.Sequential(*layers), device)
    expected = position_by_position(model, loss, x, pulled_back(model), ["0", "1", "2"])

    def checkpointed(x):
        hidden = checkpoint(model[1], model[0](x), use_reentrant=wrapper == "reentrant")
        return squashed(model[2](hidden))

    explanation = explained(model, loss if wrapper == "none" else checkpointed, x)
    assert_shares({name: explanation.positions(name) for name in expected}, expected)
    assert explanation.positions("1.1").nonzero().tolist() == [[3]]
    assert explanation.positions().shape == (TOKENS,)


ONE_HOT_PRODUCTS = {
    "matmul": lambda mask, x: mask @ x,
    "einsum": lambda mask, x: torch.einsum("btw,st->bsw", x, mask),
}


@pytest.mark.parametrize("product", ONE_HOT_PRODUCTS)
@pytest.mark.parametrize("source", ["input", "convolution", "linear"])
def test_as_many_one_hot_slots_as_tokens(device, product, source):
    layers = {"expert": nn.Linear(WIDTH, WIDTH), "head": nn.Linear(WIDTH, 3)}
    layers |= {"convolution": nn.Conv1d(WIDTH, WIDTH, 1), "linear": nn.Linear(WIDTH, WIDTH)}
    model, _, x = prepared(nn.ModuleDict(layers), device)
    mask = torch.eye(TOKENS, dtype=torch.float64, device=device).roll(2, 0)

    def loss(x, has_slots=True):
        if source == "convolution":
            x = model.convolution(x.mT).mT
        elif source == "linear":
            x = model.linear(x)
        if not has_slots:
            return squashed(model.head(x + model.expert(x)))
        take = ONE_HOT_PRODUCTS[product]
        return squashed(model.head(x + take(mask.T, model.expert(take(mask, x)))))

    plain = functools.partial(loss, has_slots=False)
    expected = position_by_position(model, plain, x, pulled_back(model), ["expert", "head"])
    explanation = explained(model, loss, x)
    found = {name: explanation.positions(name, like="head") for name in expected}
    assert_shares(found, expected)


def test_one_hot_tokens_times_a_table_of_as_many_rows(device):
    model = nn.Sequential(nn.Linear(WIDTH, 3))
    model.register_buffer("table", torch.randn(TOKENS, WIDTH))
    model, _, _ = prepared(model, device)
    tokens = torch.eye(TOKENS, dtype=torch.float64, device=device)[None, [3, 3, 0, 6, 1, 1, 2]]
    explanation = checked(model, lambda x: squashed(model(x @ model.table)), tokens)
    assert shapes_of(explanation) == {"0": (TOKENS,)}


def test_rows_that_cannot_be_traced_have_no_positions(device):
    model, _, x = prepared(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)), device)

    def loss(x):
        slots = x.new_zeros(TOKENS, WIDTH)
        slots.index_add_(0, torch.arange(TOKENS, device=device).roll(2), model[0](x)[0])
        return squashed(model[1](slots)[None])

    assert shapes_of(checked(model, loss, x)) == {"0": (TOKENS,), "1": ()}


ADDS = {
    "index_add": lambda buffer, places, rows: buffer.index_add_(0, places, rows),
    "index_put": lambda buffer, places, rows: buffer.index_put((places,), rows, accumulate=True),
    "scatter_add": lambda buffer, places, rows: buffer.scatter_add(
        dim=0, index=places[:, None].expand_as(rows), src=rows
    ),
}


@pytest.mark.parametrize("add", ADDS)
@pytest.mark.parametrize("moved", [None, 0, 1])
def test_a_buffer_holds_the_tokens_only_if_each_goes_back(device, add, moved):
    model, _, x = prepared(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)), device)

    def loss(x):
        rows, buffer = model[0](x)[0], x.new_zeros(TOKENS, WIDTH)
        for number, tokens in enumerate(torch.arange(TOKENS, device=device).flip(0).chunk(2)):
            places = tokens.roll(1) if number == moved else tokens
            buffer = ADDS[add](buffer, places, rows[tokens])
        return squashed(model[1](buffer)[None])

    expected = {"0": (TOKENS,), "1": (TOKENS,) if moved is None else ()}
    assert shapes_of(checked(model, loss, x)) == expected


@pytest.mark.parametrize(
    ("choose", "tokens"),
    [
        (lambda x: x[:, :-1], range(TOKENS - 1)),
        (lambda x: x.flip(1).transpose(0, 1), range(TOKENS)[::-1]),
        (lambda x: torch.cat([x[:, 4:], x[:, :2]], 1).flatten(0, 1), [4, 5, 6, 0, 1]),
        (lambda x: x[:, 0], None),
        (lambda x: x[[0], [3]], None),
        (lambda x: x.mean(1, keepdim=True), None),
    ],
)
def test_a_head_on_some_tokens(choose, tokens, device):
    model, _, x = prepared(nn.Sequential(nn.Linear(WIDTH, 5), nn.Linear(5, 3)), device)

    def loss(x):
        return model[1](choose(model[0](x))).sin().sum()[None]

    (of_rows,) = position_by_position(model, loss, x, pulled_back(model), ["1"]).values()
    expected = of_rows.sum()
    if tokens is not None:
        expected = torch.zeros(TOKENS, dtype=torch.float64)
        expected[list(tokens)] = of_rows
    result = explained(model, loss, x).layers["1"]
    assert result.shape == expected.shape
    assert_close(result, expected, expected.abs().max())


def test_a_layer_across_the_tokens_has_no_positions(device):
    model, _, x = prepared(nn.Sequential(nn.Linear(WIDTH, TOKENS), nn.Linear(TOKENS, 3)), device)
    explanation = checked(model, lambda x: squashed(model[1](model[0](x).mT)), x)
    assert shapes_of(explanation) == {"0": (TOKENS,), "1": ()}


def test_positions_that_are_looked_up_in_a_buffer(device):
    model, _, _ = prepared(nn.Sequential(nn.Embedding(WORDS, 4), nn.Linear(4, 3)), device)
    waves = torch.randn(20, 4, dtype=torch.float64, device=device)

    def loss(ids):
        places = torch.arange(TOKENS, device=device)
        return squashed(model[1](waves[places] + model[0](ids)))

    explanation = checked(model, loss, torch.randint(WORDS, (1, TOKENS), device=device))
    assert explanation.positions().shape == (TOKENS,)


def test_a_causal_convolution_counts_for_its_tokens(device):
    model = nn.Sequential(nn.Linear(WIDTH, 4), nn.Conv1d(4, 4, 3, padding=2), nn.Linear(4, 3))
    model, _, x = prepared(model, device)

    def loss(x, length=TOKENS):
        return squashed(model[2](model[1](model[0](x).mT)[..., :length].mT))

    expected = position_by_position(model, loss, x, pulled_back(model))
    explanation = explained(model, loss, x)
    assert_shares(explanation.layers, {name: each[:TOKENS] for name, each in expected.items()})
    assert explanation.positions().shape == (TOKENS,)
    uncut = checked(model, functools.partial(loss, length=None), x)
    assert uncut.layers["1"].shape == (TOKENS + 2,)


def test_a_pooled_source_is_not_aligned_with_its_target(device):
    model, _, x = prepared(nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 4)), device)

    def loss(pair):
        summary = model[0](pair[0]).mean(1, keepdim=True)
        return squashed(model[1](pair[1]) + summary.expand(1, TOKENS, 4))

    with pytest.raises(ValueError, match="different positions"):
        checked(model, loss, (x, x.cos())).positions()


def test_rows_of_different_tokens_that_meet(device):
    model = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 3))
    model, _, x = prepared(model, device)

    def recurrent(hidden):
        states = [hidden[:, 0]]
        for token in range(1, TOKENS):
            states.append((states[-1] + hidden[:, token]).tanh())
        return torch.stack(states, 1)

    def loss(x, mix):
        return squashed(model[1](mix(model[0](x))))

    for mix in recurrent, lambda hidden: hidden.flip(1) + hidden:
        assert checked(model, functools.partial(loss, mix=mix), x).positions().shape == (TOKENS,)


def test_a_text_of_one_token(device):
    model, _, batch = build(families.gpt2, device)
    explanation = checked(model, lambda batch: squashed(model(**batch).logits), batch(1, 1))
    assert explanation.positions().shape == (1,)


def test_a_layer_that_is_called_twice(device):
    model, _, x = prepared(nn.Sequential(nn.Linear(WIDTH, WIDTH)), device)
    explanation = checked(model, lambda x: squashed(model(model(x).tanh())), x)
    assert shapes_of(explanation) == {"0": (TOKENS,)}

    def two_towers(pair):
        return squashed(model(pair[0]).mean(1) * model(pair[1]).mean(1))

    pair = x, x.cos()
    explanation = explained(model, two_towers, pair)
    assert shapes_of(explanation) == {"0#1": (TOKENS,), "0#2": (TOKENS,)}
    expected = position_by_position(model, two_towers, pair, pulled_back(model))
    assert_shares({"0": explanation.positions("0#1") + explanation.positions("0#2")}, expected)
    with pytest.raises(ValueError, match=r"'0#1'\n.*'0#2'"):
        explanation.positions()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_convolutions(memory_format, device):
    model = nn.Sequential(
        nn.Conv2d(3, 4, (3, 2), stride=(2, 1), padding=(1, 0)),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 6, 2, padding="same", groups=2),
        nn.GroupNorm(2, 6),
        nn.ConvTranspose2d(6, 2, 2, stride=2, padding=1, output_padding=(1, 0), dilation=2),
        nn.PReLU(2),
        nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"),
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(3, 3, 1),
        nn.PReLU(),
        nn.Flatten(),
        nn.Linear(3, 2),
    )
    model, loss, x = prepared(model, device, 1, 3, 5, 5)
    model.to(memory_format=memory_format)
    explanation = checked(model, loss, x.contiguous(memory_format=memory_format))
    assert list(shapes_of(explanation).values()) == [(3, 4)] * 4 + [(6, 7)] * 3 + [()] * 3


def test_a_resnet_lists_its_stages(device):
    model, loss, _ = build(families.resnet, device)
    x = torch.randn(1, 3, 16, 12, dtype=torch.float64, device=device)
    explanation = checked(model, loss, {"pixel_values": x})
    assert explanation.layers["classifier.1"].shape == ()
    listed = r"\(8, 6\): 'resnet.embedder'\n.*\(4, 3\): 'resnet.encoder.stages.0'"
    with pytest.raises(ValueError, match=listed):
        explanation.positions()
    assert explanation.positions("resnet.encoder.stages.0").shape == (4, 3)
    with pytest.raises(ValueError, match="as an image"):
        explanation.html(["a"] * 12, "resnet.embedder")


def test_a_vision_transformer(device):
    explanation = checked(*family(families.vit, device))
    shapes = shapes_of(explanation)
    assert shapes["vit.embeddings.patch_embeddings.projection"] == (2, 2)
    assert shapes["vit.embeddings"] == shapes["classifier"] == ()
    assert explanation.positions(like="vit.layernorm").shape == (5,)


def test_convnext(device):
    model, loss, batch = family(families.convnext, device)
    names = [name for name, _ in model.named_modules() if re.search(r"wconv\d?$", name)]
    explanation = checked(model, loss, batch, names)
    assert explanation.positions("convnext.encoder.stages.0").shape == (4, 4)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_of_each_rule(name, device):
    make, shape = LAYERS[name]
    layer = make().to(device, torch.float64).eval()
    x = torch.randn(1, *shape, dtype=torch.float64, device=device)
    x = torch.randint(5, x.shape, device=device) if "embedding" in name else x
    job = layer, lambda x: squashed(layer(x)), x
    assert_score(explained(*job), *job, pulled_back(layer))


@pytest.mark.parametrize("method", ["exact", "twosided"])
def test_large_matrices_with_factors(method, device):
    model = nn.Sequential(
        nn.Embedding(600, 520, padding_idx=1),
        nn.Linear(520, 5),
        nn.utils.parametrizations.weight_norm(nn.Linear(5, 1600)),
        nn.Linear(1600, 3),  # whose input is saved shrunk
    )
    model, loss, _ = prepared(model, device)
    ids = torch.tensor([[599, 1, 7, 7]], device=device)
    names = [name for name, _ in model.named_parameters()]
    factors = {name: 1.5**number for number, name in enumerate(names)}
    explanation = checked(model, loss, ids, list("0123"), method=method, factors=factors)
    sketcher = make_sketcher(model, method=method, factors=factors)
    (sketch,) = sketch_dataset(sketcher, [ids], loss, progress=False)
    assert_close(explanation.score, sketch @ a_direction(), sketch.norm())


@pytest.mark.parametrize("scale", [1e-60, 1e60])
@pytest.mark.parametrize("is_autocast", [False, True])
def test_dtypes_and_scales(dtype, is_autocast, scale, device):
    if is_autocast and dtype.itemsize > 2:
        pytest.skip("autocast is to 16 bits")
    layers = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 600), nn.LayerNorm(600), nn.Linear(600, 3)
    model, _, _ = prepared(nn.Sequential(*layers), device)
    model.to(dtype).double()
    ids = torch.randint(WORDS, (1, TOKENS), device=device)
    weights = torch.randn(1, TOKENS, 3, device=device).to(dtype)

    def loss(ids):
        with torch.autocast(device.type, dtype, enabled=is_autocast):
            return (model(ids) * weights).sum((1, 2))

    factors = {"1.weight": 1e6, "3.weight": 1e6}
    expected = position_by_position(model, loss, ids, pulled_back(model, factors=factors))
    model.to(torch.float32 if is_autocast else dtype)
    layers = explained(model, loss, ids, scale, factors=factors).layers
    for name in expected:
        assert_shares({name: layers[name] / scale}, {name: expected[name]}, dtype)


def test_what_has_no_position_is_not_lost(device):
    layers = nn.Linear(WIDTH, 4), LearntPower(), nn.Linear(4, 3)
    model, plain, x = prepared(nn.Sequential(*layers), device)
    directions = pulled_back(model)

    def penalty(x):
        return model[0].weight.square().sum()[None]

    def loss(x):
        return plain(x) + penalty(x)

    explanation = checked(model, loss, x)
    assert shapes_of(explanation) == {"0": (TOKENS,), "0.weight": (), "1": (), "2": (TOKENS,)}
    expected = score_of(penalty(x), None, [model[0].weight], directions)
    assert_close(explanation.layers["0.weight"], expected, abs(expected))


@pytest.mark.parametrize("maker", list(families.SLOW))
def test_models_of_the_slow_path(maker, device):
    model, loss, batch = family(maker, device)
    explanation = explained(model, loss, batch)
    assert_score(explanation, model, loss, batch, pulled_back(model), torch.float32)
    assert explanation.positions().shape == (TOKENS,)


def test_a_hook_on_a_parameter(device):
    model, loss, x = prepared(nn.Sequential(nn.Linear(WIDTH, 3)), device)
    model[0].weight.register_hook(lambda gradient: 2 * gradient)
    with pytest.warns(UserWarning, match="no positions, as there is a gradient hook"):
        explanation = explained(model, loss, x)
    assert_score(explanation, model, loss, x, pulled_back(model))
    with pytest.raises(ValueError, match="no layer has positions"):
        explanation.positions()


@pytest.mark.parametrize("maker", [families.checkpointed, families.reentrant])
def test_checkpoints(maker, device):
    model, loss, batch = family(maker, device)
    explanation = explained(model, loss, batch)
    assert explanation.positions().shape == (TOKENS,)
    model.gradient_checkpointing_disable()
    expected = position_by_position(model, loss, batch, pulled_back(model))
    assert_shares(explanation.layers, expected, torch.float32)


def test_a_selective_checkpoint_that_saves_views(device):
    model, loss, x = prepared(nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 3)), device)
    saved = [torch.ops.aten.view.default, torch.ops.aten.expand.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)

    def checkpointed(x):
        return checkpoint(loss, x, use_reentrant=False, context_fn=contexts)

    expected = position_by_position(model, loss, x, pulled_back(model))
    assert_shares(explained(model, checkpointed, x).layers, expected)


def test_wrappers(device, tmp_path):
    model, loss, x = prepared(nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 3)), device)
    expected = position_by_position(model, loss, x, pulled_back(model))
    model[1] = torch.compile(model[1])
    store = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model))
        explanation = explained(wrapped, lambda x: squashed(wrapped(x)), x)
    finally:
        torch.distributed.destroy_process_group()
    assert list(explanation.layers) == ["0", "1"]
    assert_shares(explanation.layers, expected)


def test_it_leaves_what_sketching_leaves(device):
    model, _, batch = family(families.gpt2, device)
    model.lm_head.weight.grad = gradient = torch.ones_like(model.lm_head.weight)
    calls = []

    def loss(batch):
        calls.append(1)
        return next_token_losses(model(**batch).logits, batch["input_ids"], sample=True)

    sketcher = make_sketcher(model)
    torch.manual_seed(1)
    (sketch,) = sketch_dataset(sketcher, [batch], loss, progress=False)
    next_number = torch.rand(1, device=device)
    torch.manual_seed(1)
    with torch.inference_mode():
        explanation = explain(sketcher, a_direction(), batch, loss)
    assert torch.rand(1, device=device) == next_number
    assert len(calls) == 2
    assert_close(explanation.score, sketch @ a_direction(), sketch.norm())
    assert [each.grad for each in model.parameters() if each.grad is not None] == [gradient]
    assert (gradient == 1).all()
    for module in model.modules():
        assert not (module.training or module._forward_hooks or module._forward_pre_hooks)


def test_a_fault_is_loud(device, monkeypatch):
    model, loss, x = prepared(nn.Linear(WIDTH, 3), device)
    right = shares.of_bias
    monkeypatch.setattr(shares, "of_bias", lambda *args: right(*args) * 1.001)
    with pytest.raises(RuntimeError, match="more than rounding"):
        explained(model, loss, x)


def test_bad_input(device):
    model, loss, x = prepared(nn.Linear(WIDTH, 3), device)
    with pytest.raises(ValueError, match="one sample, but loss returned 2"):
        explained(model, loss, torch.cat([x, x]))
    with pytest.raises(ValueError, match="sample's gradient is not finite"):
        explained(model, loss, x * math.nan)
    with pytest.raises(ValueError, match="query's sketch is not finite"):
        explained(model, loss, x, math.inf)
    with pytest.raises(ValueError, match="only the methods"):
        explained(model, loss, x, method="grass")
    assert explained(model, loss, x, 0.0).positions().tolist() == [0] * TOKENS


def an_explanation():
    layers = {"h.1": [2.0, -1.0, 0.0, 0.5], "h.10": [1.0, -2.0, 0.0, 0.0], "head": 4.0}
    layers = {name: torch.tensor(each, dtype=torch.float64) for name, each in layers.items()}
    return Explanation(layers, {"h.1": 0, "h.10": 0, "head": 1})


def test_prefixes_are_whole_names():
    explanation = an_explanation()
    assert repr(explanation) == "<Explanation: score 4.5, 3 layers, positions [(4,)]>"
    assert explanation.positions("h.1").tolist() == [2, -1, 0, 0.5]
    assert explanation.positions("h.").tolist() == [3, -3, 0, 0.5]
    with pytest.raises(ValueError, match=r"no layer lies under 'he'.*'h', 'head'"):
        explanation.positions("he")
    with pytest.raises(ValueError, match="no layer under 'head' has positions"):
        explanation.positions("head")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_html():
    explanation = an_explanation()
    tokens = ["</div><script>alert(1)</script>", ' "&amp;"  ', "\n", "é語"]
    text = explanation.html(tokens)
    assert text._repr_html_() == text
    assert text.isascii()
    page = Page(text)
    assert page.texts == tokens
    (_, outer), *spans = page.tags
    assert "pre-wrap" in outer["style"]
    assert [tag for tag, _ in spans] == ["span"] * 4
    assert [float(span["title"]) for _, span in spans] == [3, -3, 0, 0.5]
    assert spans[0][1]["style"] != spans[1][1]["style"]
    assert float(Page(explanation.html(tokens, "h.10")).tags[1][1]["title"]) == 1
    with pytest.raises(ValueError, match="each of the 4 positions, but holds 3"):
        explanation.html(tokens[:3])
    for wrong in "abcd", [1, 2, 3, 4]:
        with pytest.raises(TypeError, match="list of strings"):
            explanation.html(wrong)
