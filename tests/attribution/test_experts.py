"""Stacks of weights and merged adapters, as mixtures of experts have them."""

import families
import pytest
import torch
from families import WIDTH, build, causal, hugging_face, squashed
from support import normal, peak_bytes
from test_explain import (
    TOKENS,
    assert_score,
    assert_shares,
    explained,
    position_by_position,
    prepared,
    pulled_back,
    shapes_of,
)
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from truth import (
    METHODS,
    assert_rows_close,
    collected,
    entry_by_entry,
    expected_sketch,
    needs,
    path,
    rounding,
    sketched,
)

EXPERTS, RANK = 3, 2
SIZES = families.SIZES | {"intermediate_size": 8, "num_hidden_layers": 1, "num_key_value_heads": 1}
SIZES |= {"num_experts_per_tok": 2, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
MODELS = {
    "Mixtral": ("MixtralConfig", {"num_local_experts": 4}),
    "Olmoe": ("OlmoeConfig", {"num_experts": 4}),
    "Qwen3Moe": ("Qwen3MoeConfig", {"num_experts": 4, "moe_intermediate_size": 8, "head_dim": 4}),
    "GptOss": ("GptOssConfig", {"num_local_experts": 4, "head_dim": 4}),
    "Llama4": ("Llama4TextConfig", {"num_local_experts": 4, "intermediate_size_mlp": 8}),
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "whole": None,
    "all-linear": {"target_modules": "all-linear"},
    "stacks": {"target_modules": ["q_proj"], "target_parameters": STACKS},
}
CASES = [
    ("Mixtral", "eager", "all-linear"),
    ("Olmoe", "grouped_mm", "all-linear"),
    ("Qwen3Moe", "batched_mm", "all-linear"),
    ("Mixtral", "batched_mm", "whole"),
    ("GptOss", "eager", "stacks"),
    ("GptOss", "grouped_mm", "stacks"),
    ("GptOss", "batched_mm", "whole"),
    ("Llama4", None, "whole"),
    ("Llama4", None, "stacks"),
]


def mixture(name, implementation, adapter, device):
    """In float32, as a grouped product has no float64."""
    config, options = MODELS[name]
    model = hugging_face(f"{name}ForCausalLM", config, **SIZES, **options)
    if implementation:
        model.set_experts_implementation(implementation)
    if ADAPTERS[adapter]:
        peft = needs("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, **ADAPTERS[adapter]))
    return build(lambda: causal(model), device, torch.float32)


def check_every_way(model, losses, batch, dtype=torch.float64):
    gradients = entry_by_entry(model, losses, batch)
    with path():
        for method in METHODS:
            result = sketched(model, losses, batch, method=method, audit="never")
            assert_rows_close(result, expected_sketch(model, gradients, method), dtype)
        for way in (sketched, collected):  # each is audited
            assert_rows_close(way(model, losses, batch), expected_sketch(model, gradients), dtype)
        result = collected(model, losses, batch, audit="never")
        assert_rows_close(result, expected_sketch(model, gradients), dtype)

    trainable = [each for each in model.parameters() if each.requires_grad]
    adam = torch.optim.Adam(trainable, betas=(0.0, 0.0), eps=1.0)
    steps = {name: each / (each.abs() + 1) for name, each in gradients.items()}
    with pytest.warns(UserWarning, match="no step") as caught:
        result = sketched(model, losses, batch, optimizer=adam)
    assert not [each for each in caught if "slow path" in str(each.message)]
    assert_rows_close(result, expected_sketch(model, steps), dtype)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_model(device, case):
    model, losses, make_batch = mixture(*case, device)
    check_every_way(model, losses, make_batch(3, 5), rounding(device))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_models_experts_count_for_their_tokens(device, case):
    model, loss, make_batch = mixture(*case, device)
    batch = make_batch(1, TOKENS)
    explanation = explained(model, loss, batch)
    assert {shape for name, shape in shapes_of(explanation).items() if "attn" not in name} == {
        (TOKENS,)
    }
    directions = pulled_back(model)
    assert_score(explanation, model, loss, batch, directions, rounding(device))
    names = [name for name, _ in model.named_modules() if name.endswith(("mlp", "feed_forward"))]
    expected = position_by_position(model, loss, batch, directions, names)
    assert_shares({name: explanation.positions(name) for name in names}, expected, rounding(device))


class Stack(nn.Module):
    """`call` gets it and (samples, tokens, WIDTH), and returns a tensor with the same rows."""

    def __init__(self, call, is_merged=False):
        super().__init__()
        self.call = call
        self.weight = nn.Parameter(torch.empty(EXPERTS, WIDTH, 5), requires_grad=not is_merged)
        if is_merged:
            self.left = nn.Parameter(torch.empty(EXPERTS, WIDTH, RANK))
            self.right = nn.Parameter(torch.empty(EXPERTS, RANK, 5))
        else:
            self.bias = nn.Parameter(torch.empty(EXPERTS, 1, 5))

    def forward(self, x):
        return self.call(self, x)


def for_each_expert(x):
    return x.flatten(0, 1).repeat(EXPERTS, 1).view(EXPERTS, -1, WIDTH)


def summed(outputs, x):
    return outputs.tanh().sum(0).view(*x.shape[:2], -1)


def choices(x):
    """With negative ids too."""
    return x.flatten(0, 1)[:, :EXPERTS].argmax(1) - 1


def chosen(weight, x):
    return torch.bmm(x.reshape(-1, 1, WIDTH), weight[choices(x)]).view(*x.shape[:2], -1)


def chosen_first(weight, x):
    matrices = weight.mT.index_select(0, choices(x) + 1)
    return (matrices @ x.reshape(-1, WIDTH, 1)).view(*x.shape[:2], -1)


def dense(weight, x):
    return summed(for_each_expert(x).bmm(weight), x)


PRODUCTS = {
    "bmm": lambda m, x: dense(m.weight, x),
    "a bias": lambda m, x: summed(torch.baddbmm(m.bias, for_each_expert(x), m.weight), x),
    "one input for all": lambda m, x: summed(x.flatten(0, 1) @ m.weight, x),
    "samples first": lambda m, x: (x[:, None] @ m.weight).tanh().sum(1),
    "one matrix for all": lambda m, x: x @ m.weight[:1],
    "weight first": lambda m, x: summed((m.weight.mT @ for_each_expert(x).mT).mT, x),
    "einsum": lambda m, x: summed(torch.einsum("eti,eio->eto", for_each_expert(x), m.weight), x),
    "einsum, one input": lambda m, x: torch.einsum("eoi,bti->bteo", m.weight.mT, x).tanh().sum(2),
    "chosen": lambda m, x: chosen(m.weight, x),
    "chosen, weight first": lambda m, x: chosen_first(m.weight, x),
    "chosen from a computed stack": lambda m, x: chosen(m.weight.sin(), x),
    "a computed stack": lambda m, x: dense(m.weight.sin(), x),
    "checkpointed": lambda m, x: checkpoint(chosen, m.weight, x, use_reentrant=False),
}
MERGED = {
    "baddbmm": lambda m, x: dense(torch.baddbmm(m.weight, m.left, m.right, alpha=0.5), x),
    "beta": lambda m, x: dense(torch.baddbmm(m.weight, m.left, m.right, beta=0.5), x),
    "two terms": lambda m, x: chosen_first(
        m.weight + 2 * (m.left @ m.right) + m.left.cos().bmm(m.right), x
    ),
    "in place": lambda m, x: x @ (m.left[1] @ m.right[2]).mul_(3).add_(m.weight[0]),
    "divided in place": lambda m, x: dense((m.left @ m.right).div_(m.weight.exp()), x),
    "one expert": lambda m, x: functional.linear(x, (m.weight + m.left @ m.right)[1].T),
    "a frozen factor": lambda m, x: dense(m.weight + m.weight[..., :RANK] @ m.right, x),
    "a broadcast term": lambda m, x: dense(m.weight + m.left[0] @ m.right[0], x),
}


def stacked(name, device, *shape):
    stack = Stack((PRODUCTS | MERGED)[name], is_merged=name in MERGED)
    return prepared(nn.Sequential(nn.Linear(WIDTH, WIDTH), stack), device, *shape)


@pytest.mark.parametrize("name", PRODUCTS | MERGED)
def test_a_product(device, name):
    # A term that is broadcast over as many matrices as there are samples takes the slow path.
    samples = 2 if name == "a broadcast term" else EXPERTS
    check_every_way(*stacked(name, device, samples, EXPERTS, WIDTH))


@pytest.mark.parametrize("name", PRODUCTS | MERGED)
def test_a_products_rows_count_for_their_tokens(device, name):
    model, loss, x = stacked(name, device)
    expected = position_by_position(model, loss, x, pulled_back(model), ["0", "1"])
    explanation = explained(model, loss, x)
    assert explanation.positions().shape == (TOKENS,)
    assert_shares(explanation.layers, expected)


@pytest.mark.parametrize("name", ["bmm", "einsum, one input", "chosen", "in place"])
def test_a_compiled_product(device, name):
    torch.compiler.reset()
    model, losses, x = stacked(name, device, 4, 2, WIDTH)
    expected = expected_sketch(model, entry_by_entry(model, losses, x))
    with path():
        result = sketched(model, torch.compile(losses, backend="aot_eager"), x, audit="never")
    assert_rows_close(result, expected)


def test_a_stack_that_mixes_the_samples_takes_the_slow_path(device):
    def call(m, x):
        return dense(m.weight, x.mean(0, keepdim=True)) * x[..., :5]

    model, losses, x = prepared(Stack(call), device, 3, 2, WIDTH)
    with path("share rows"):
        result = sketched(model, losses, x, audit="never")
    assert_rows_close(result, expected_sketch(model, entry_by_entry(model, losses, x)))


@pytest.mark.parametrize("change", ["an earlier result", "an input", "itself as an operand"])
def test_a_change_in_place_outdates_what_relied_on_the_tensor(device, change):
    def call(m, x):
        product = m.left @ m.right
        if change == "an earlier result":
            view = product[0]
            product.mul_(2)
            return x @ view
        if change == "an input":
            product[0].mul_(2)
            return dense(product, x)
        return dense(product.add_(product.detach()).sin(), x)

    model, losses, x = prepared(Stack(call, is_merged=True), device, 3, 2, WIDTH)
    with path("left"):
        result = sketched(model, losses, x, audit="never")
    assert_rows_close(result, expected_sketch(model, entry_by_entry(model, losses, x)))


def test_an_adapter_that_is_merged_outside_autocast(device):
    def call(m, x):
        with torch.autocast(device.type, enabled=False):
            weight = torch.baddbmm(m.weight, m.left.exp(), m.right)
        return dense(weight, x)

    model, _, x = prepared(Stack(call, is_merged=True), device, 3, 2, WIDTH)
    model.float()

    def losses(x):
        with torch.autocast(device.type, torch.bfloat16):
            return model(x.float()).float().sum((1, 2))

    with path():
        result = sketched(model, losses, x, audit="never")
    expected = expected_sketch(model, entry_by_entry(model, losses, x))
    assert_rows_close(result, expected, torch.bfloat16)


def test_a_merged_weight_has_no_gradient_for_each_sample(device):
    weight = normal(2, 1024, 1024, device=device)
    factors = [normal(2, 1024, RANK, device=device), normal(2, RANK, 1024, device=device)]
    model = nn.ParameterList(factors)

    def losses(x):
        return (x @ torch.baddbmm(weight, *model)).sum((0, 2))

    def run():
        sketched(model, losses, x, audit="never")

    x = normal(8, 1024, device=device)
    run()
    assert peak_bytes(run, device) < 1.9 * weight.nbytes  # the model makes one merged weight


class Slots(nn.Module):
    """An expert with one slot fewer or more than there are tokens, or just as many."""

    def __init__(self, dispatch, slots):
        super().__init__()
        self.dispatch, self.slots = dispatch, slots
        self.expert = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        rows = x[0]
        places = torch.arange(TOKENS, device=x.device).roll(2)
        mask = functional.one_hot(places, TOKENS + 1)[:, : self.slots].to(x.dtype)
        if self.dispatch == "matmul":
            slots = mask.T @ rows
        elif self.dispatch == "einsum":
            slots = torch.einsum("ts,td->sd", mask * rows[:, :1].sigmoid(), rows)
        else:
            slots = x.new_zeros(TOKENS + 1, WIDTH)
            slots[places[:3]] = rows[:3]
            slots[places[3:]] = rows[3:]
            slots = slots[: self.slots]
        return (mask @ self.expert(slots))[None]


@pytest.mark.parametrize("dispatch", ["matmul", "einsum", "buffer"])
@pytest.mark.parametrize("slots", [TOKENS - 1, TOKENS, TOKENS + 1])
def test_slots_count_for_the_tokens_in_them(device, dispatch, slots):
    layers = nn.Linear(WIDTH, WIDTH), Slots(dispatch, slots), nn.Linear(WIDTH, 3)
    model, loss, x = prepared(nn.Sequential(*layers), device)
    expected = position_by_position(model, loss, x, pulled_back(model), ["0", "1"])
    explanation = explained(model, loss, x)
    assert_shares({name: explanation.positions(name) for name in expected}, expected)


def test_an_empty_slot_with_a_share_counts_for_no_token(device):
    model, _, x = prepared(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)), device)
    mask = torch.eye(TOKENS + 1, TOKENS, dtype=x.dtype, device=device)
    explanation = explained(model, lambda x: squashed(model[1](mask @ model[0](x))), x)
    assert shapes_of(explanation) == {"0": (TOKENS,), "1": (TOKENS,), "1.bias": ()}


@pytest.mark.parametrize("uses_einsum", [False, True])
def test_slots_that_mix_tokens_are_not_added_to_tokens(device, uses_einsum):
    model, _, x = prepared(nn.Sequential(nn.Linear(WIDTH, TOKENS), nn.Linear(WIDTH, 3)), device)

    def loss(x):
        weights = model[0](x).softmax(1)
        slots = torch.einsum("bts,btd->bsd", weights, x) if uses_einsum else weights.mT @ x
        return squashed(model[1](slots))

    with pytest.raises(ValueError, match="different positions"):
        explained(model, loss, x).positions()
