"""optimizer=, against Adam's formula in float64 on one plain backward pass for each sample."""

import copy
import pickle

import pytest
import torch
from torch import nn
from truth import (
    assert_rows_close,
    collected,
    expected_layers,
    expected_sketch,
    make_sketcher,
    needs,
    one_at_a_time,
    path,
    sketched,
)

from sjlt.attribution import next_token_losses, sketch_dataset
from sjlt.attribution._methods import sketches


class Net(nn.Module):
    """The step is not linear, so parameters with several uses, or none, are the hard ones."""

    def __init__(self, is_slow=False):
        super().__init__()
        self.words, self.head = nn.Embedding(70, 24), nn.Linear(24, 70, bias=False)
        self.twice, self.norm, self.conv = nn.Linear(24, 24), nn.LayerNorm(24), nn.Conv1d(3, 3, 1)
        self.idle, self.never = nn.Linear(24, 24), nn.Linear(2, 2)
        self.head.weight, self.uses_idle = self.words.weight, True
        self.power = nn.Parameter(torch.tensor(1.5)) if is_slow else None

    def forward(self, ids):
        x = self.norm(self.twice(self.conv(self.twice(self.words(ids)).tanh())))
        x = self.idle(x) if self.uses_idle else x
        x = x if self.power is None else x.sigmoid() ** self.power
        return (self.head(x) / 8).sin().sum((1, 2))


def warmed_up(device, dtype=torch.float64, kind=torch.optim.Adam, is_slow=False):
    model, ids = Net(is_slow).to(device, dtype), torch.randint(70, (5, 3), device=device)
    ids[0, 1] = ids[0, 0]
    first, *rest = model.parameters()
    groups = [{"params": rest}, {"params": [first], "betas": (0.6, 0.8), "eps": 1e-2}]
    optimizer = kind(groups, eps=1e-4, weight_decay=0.1)
    for batch in torch.randint(70, (3, 8, 3), device=device):
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    model.uses_idle = False
    return model, optimizer, ids


def true_steps(model, optimizer, loss, batch):
    """`loss` takes a model, which is a copy in float64, and a batch."""
    wide, steps = copy.deepcopy(model).double(), {}
    groups = {each: group for group in optimizer.param_groups for each in group["params"]}
    for name, g in one_at_a_time(wide, lambda own: loss(wide, own), batch).items():
        parameter = model.get_parameter(name)
        (beta1, beta2), eps = groups[parameter]["betas"], groups[parameter]["eps"]
        state = optimizer.state.get(parameter, {})
        m, v = (state.get(key, g.new_zeros(())).cpu().double() for key in ("exp_avg", "exp_avg_sq"))
        steps[name] = (beta1 * m + (1 - beta1) * g) / (
            (beta2 * v + (1 - beta2) * g**2).sqrt() + eps
        )
    return steps


@pytest.mark.parametrize("step_bytes", [2**28, 9000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_sketch_is_of_each_samples_step(device, dtype, step_bytes, monkeypatch):
    monkeypatch.setattr(sketches, "MAX_STEP_BYTES", step_bytes)
    model, adamw, ids = warmed_up(device, dtype, torch.optim.AdamW)
    expected = expected_sketch(model, true_steps(model, adamw, Net.forward, ids))
    before = copy.deepcopy(adamw.state_dict()["state"])
    with path():
        assert_rows_close(sketched(model, model, *ids.split(4), optimizer=adamw), expected, dtype)
    assert_rows_close(collected(model, model, ids, optimizer=adamw), expected, dtype)
    torch.testing.assert_close(adamw.state_dict()["state"], before, rtol=0, atol=0)


def test_per_layer(device):
    model, adam, ids = warmed_up(device)
    expected = expected_layers(model, true_steps(model, adam, Net.forward, ids), "exact")
    result = sketched(model, model, ids, optimizer=adam, per_layer=True)
    assert not result.pop("never").any()
    for name in ("words", "twice", "norm", "conv", "idle"):
        assert_rows_close(result[name], expected[name])


@pytest.mark.parametrize("can_split", [False, True])
def test_the_slow_paths(device, can_split):
    model, adam, ids = warmed_up(device, is_slow=True)
    expected = expected_sketch(model, true_steps(model, adam, Net.forward, ids))
    loss = model if can_split else lambda _: model(ids)
    with path("power"):
        result = sketched(model, loss, *[ids if can_split else None] * 2, optimizer=adam)
    assert_rows_close(result, expected.repeat(2, 1))


def test_lora_on_padded_texts(device):
    transformers, peft = needs("transformers"), needs("peft")
    config = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2, use_cache=False)
    lora = peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
    model.to(device, torch.float64).eval()
    ids = torch.randint(1, 30, (3, 6), device=device)
    ids[1, 3:] = 0

    def losses(own, ids):
        logits = own(ids, attention_mask=ids > 0).logits
        return next_token_losses(logits, ids.where(ids > 0, -100))

    adam = torch.optim.AdamW(model.parameters())  # it holds the frozen ones too
    losses(model, ids).sum().backward()
    adam.step()
    adam.zero_grad()
    with path():
        result = sketched(model, lambda own: losses(model, own), ids, optimizer=adam)
    assert_rows_close(result, expected_sketch(model, true_steps(model, adam, losses, ids)))


def test_the_state_is_read_when_it_is_used():
    model, adam, ids = warmed_up("cpu")
    fresh = torch.optim.Adam([{"params": each["params"]} for each in adam.param_groups], eps=1e-3)
    with make_sketcher(model, optimizer=fresh) as sketcher:
        with pytest.warns(UserWarning, match="has taken no step") as caught:
            result = sketch_dataset(sketcher, [ids], model, progress=False)
        assert [each.filename for each in caught] == [__file__]
        assert not fresh.state
        fresh.load_state_dict(adam.state_dict())
        later = sketch_dataset(sketcher, [ids], model, progress=False)
        copied, copied_model = pickle.loads(pickle.dumps((sketcher, model)))
    assert_rows_close(later, expected_sketch(model, true_steps(model, adam, Net.forward, ids)))
    assert torch.equal(sketch_dataset(copied, [ids], copied_model, progress=False), later)
    unused = torch.optim.Adam(model.parameters(), eps=1e-3)
    assert_rows_close(result, expected_sketch(model, true_steps(model, unused, Net.forward, ids)))


def test_a_recorded_step_is_that_of_the_state_at_its_backward_pass():
    model, adam, ids = warmed_up("cpu")
    steps = true_steps(model, adam, Net.forward, ids)
    with make_sketcher(model, optimizer=adam) as sketcher:
        (sketcher.record(model, ids) * torch.arange(1, 6) / -7).sum().backward()
        adam.step()
        assert_rows_close(sketcher.collect(), expected_sketch(model, steps))


def test_an_optimizer_that_accelerate_wraps():
    model, adam, ids = warmed_up("cpu")
    wrapped = needs("accelerate").Accelerator(cpu=True).prepare(adam)
    expected = expected_sketch(model, true_steps(model, adam, Net.forward, ids))
    assert_rows_close(sketched(model, model, ids, optimizer=wrapped), expected)


class AdamW8bit(torch.optim.SGD):
    __module__ = "bitsandbytes.optim.adamw"


@pytest.mark.parametrize(
    ("make", "method", "error", "message"),
    [
        (torch.optim.SGD, "exact", TypeError, "Adam or AdamW, but is SGD"),
        (AdamW8bit, "exact", TypeError, "AdamW8bit from bitsandbytes"),
        (torch.optim.Adam, "twosided", ValueError, "must be 'exact', but is 'twosided'"),
        (lambda own: torch.optim.Adam(own[:1]), "exact", ValueError, "but lacks bias"),
        (lambda own: torch.optim.Adam(own, amsgrad=True), "exact", ValueError, "amsgrad=True"),
        (lambda own: torch.optim.AdamW(own, maximize=True), "exact", ValueError, "maximize=True"),
    ],
)
def test_what_is_refused(make, method, error, message):
    model = nn.Linear(2, 2)
    with pytest.raises(error, match=message):
        make_sketcher(model, method=method, optimizer=make(list(model.parameters())))
