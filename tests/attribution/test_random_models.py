"""Small models made of steps that move rows, each fed a run of batches that differ.

The first batch is always the tame one: in order, unpadded, of one class, and with the gates closed.
"""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from truth import (
    METHODS,
    assert_rows_close,
    entry_by_entry,
    expected_sketch,
    make_sketcher,
    path,
    sketched,
    unchecked_path,
)

WIDTH = 3


def masking(f, g, h, batch):
    out = torch.zeros_like(h)
    out[batch["real"]] = f(h[batch["real"]])
    return out


def sorting(f, g, h, batch):
    order, out = batch["keys"].argsort(), torch.empty_like(h)
    out[order] = f(h[order])
    return out


def packing(f, g, h, batch):
    texts = [own[real] for own, real in zip(h, batch["real"], strict=True)]
    return h.masked_scatter(batch["real"][..., None], f(torch.cat(texts)[None]))


def pairing(f, g, h, batch):
    chosen, rejected = f(torch.cat([h, h.cos()])).chunk(2)
    return chosen * rejected


def routing(f, g, h, batch):
    rows, out = h.flatten(0, 1), torch.zeros_like(h).flatten(0, 1)
    for number, expert in enumerate((f, g)):
        own = (batch["experts"].flatten() == number).nonzero()[:, 0]
        out = out.index_add(0, own, expert(rows[own]))
    return out.view_as(h)


def repeating(f, g, h, batch):
    """As with a varying number of images."""
    owners = torch.repeat_interleave(batch["counts"])
    return h.index_add(0, owners, f(h[owners]))


def tokens_first(f, g, h, batch):
    return f(h.transpose(0, 1).flatten(0, 1)).view(-1, len(h), WIDTH).cumsum(0).transpose(0, 1)


def plain(f, g, h, batch):
    return g((f(h) @ h.mT).softmax(-1) @ h)


def gate(f, g, h, batch):
    """Once it opens, samples interact."""
    return h + (f(h).roll(1, 0) + 1 + batch["gate"]).relu()


STEPS = [masking, sorting, packing, pairing, routing, repeating, tokens_first, plain, gate]


class Model(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.first = steps, nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH, number % 2), nn.RMSNorm(WIDTH, 1.0), nn.Tanh())
            for number in range(3)
        )

    def forward(self, batch):
        h = self.first(batch["x"])
        for step, layer, reentrant in self.steps:

            def run(h, step=step, layer=layer):
                return h + step(self.layers[layer], self.layers[layer - 1], h, batch)

            h = run(h) if reentrant is None else checkpoint(run, h, use_reentrant=reentrant)
        return h.sin().sum((1, 2))


def make_batch(samples, tokens, is_tame, device):
    lengths = torch.randint(tokens if is_tame else 1, tokens + 1, (samples, 1))
    batch = {
        "x": torch.randn(samples, tokens, WIDTH, dtype=torch.float64),
        "real": torch.arange(tokens) < lengths,
        "keys": torch.arange(samples) if is_tame else torch.randperm(samples),
        "experts": torch.randint(1 if is_tame else 2, (samples, tokens)),
        "counts": torch.randint(int(is_tame), 3 - is_tame, (samples,)),
        "gate": torch.tensor(-9.0 if is_tame else 0.0),
    }
    return {name: each.to(device) for name, each in batch.items()}


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    steps=st.lists(
        st.tuples(
            st.sampled_from(STEPS), st.integers(0, 2), st.sampled_from([None, None, False, True])
        ),
        min_size=1,
        max_size=3,
    ),
    shapes=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4)), min_size=1, max_size=2),
    method=st.sampled_from(METHODS[:2]),
    seed=st.integers(0, 999),
)
def test_every_row_of_every_batch(device, steps, shapes, method, seed):
    torch.manual_seed(seed)
    model = Model(steps).to(device, torch.float64)
    shapes = [shapes[0], *shapes]
    batches = [make_batch(*shape, number == 0, device) for number, shape in enumerate(shapes)]
    expected = expected_sketch(model, entry_by_entry(model, model, *batches), method)
    has_gate = any(step is gate for step, *_ in steps)
    with unchecked_path() if has_gate else path():
        assert_rows_close(sketched(model, model, *batches, method=method), expected)

    with make_sketcher(model, method=method) as sketcher:
        for batch, own in zip(batches, expected.split([n for n, _ in shapes]), strict=True):
            (sketcher.record(model, batch) * batch["x"][:, 0, 0]).sum().backward()
            if has_gate and batch["gate"] == 0 and len(own) > 1:
                with pytest.raises(RuntimeError, match="share rows"):
                    sketcher.collect()
            else:
                assert_rows_close(sketcher.collect(), own)
