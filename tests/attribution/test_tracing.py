"""Owners that follow from indices and masks, with no backward pass to measure them."""

import families
import pytest
import torch
from support import normal
from test_experts import mixture
from torch import nn
from torch.nn import functional
from truth import assert_rows_close, entry_by_entry, expected_sketch, path, rounding, sketched

from sjlt.attribution import next_token_losses

WIDTH = 8
TEXTS = [[0, 0, 0, 1, 2, 2], [3, 3, 3, 3, 4, 4]]


def passes_of(model, losses, batch, dtype=torch.float64, slow=None):
    """It also checks the sketches, with no audit to fall back on."""
    expected = expected_sketch(model, entry_by_entry(model, losses, batch))
    passes = []

    def counted(batch):
        values = losses(batch)
        values.grad_fn.register_prehook(lambda gradients: passes.append(None))
        return values

    with path(slow):
        assert_rows_close(sketched(model, counted, batch, audit="never"), expected, dtype)
    return len(passes)


def layers(device, dtype=torch.float64):
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)).to(device, dtype)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_mixture_of_experts(device, implementation, is_frozen):
    model, losses, make_batch = mixture("Olmoe", implementation, "whole", device)
    model.model.layers[0].mlp.requires_grad_(not is_frozen)
    assert passes_of(model, losses, make_batch(3, 5), rounding(device)) == 1


# Which rows of 3 samples with 2 each are taken, where their results go, and the passes needed.
MOVES = {
    "back": ([5, 0, 3, 3], [5, 0, 3, 3], 1),
    "within a sample": ([5, 0, -4], [4, 1, 3], 1),
    "one row": ([2], [3], 1),
    "none": ([], [], 1),
    "to another sample": ([5, 0], [5, 2], None),
}


@pytest.mark.parametrize("name", MOVES)
def test_rows_that_are_taken_and_put_back(device, name):
    model = layers(device)
    *indices, passes = MOVES[name]
    taken, put = (torch.tensor(each, dtype=torch.int64, device=device) for each in indices)

    def losses(x):
        rows = model[0](x).flatten(0, 1)
        rows = rows.index_add(0, put, model[1](rows[taken]))
        return model[2](rows).sin().view(3, -1).sum(1)

    x = normal(3, 2, WIDTH, dtype=torch.float64, device=device)
    if passes is None:
        passes_of(model, losses, x, slow="share rows")
    else:
        assert passes_of(model, losses, x) == passes


@pytest.mark.parametrize(("taken", "slow"), [([2, 0, 3], None), ([2, 0, 2], "share rows")])
def test_rows_that_only_an_index_leads_to(device, taken, slow):
    model, taken = layers(device), torch.tensor(taken, device=device)
    samples = torch.tensor([0, 1, 2], device=device)

    def losses(_):
        rows = model[1](model[0](x).index_select(0, taken)).sin().sum(1)
        return rows.new_zeros(3).index_copy(0, samples, rows)

    x = normal(4, WIDTH, dtype=torch.float64, device=device)
    passes = passes_of(model, losses, None, slow=slow)
    assert slow or passes == 1


@pytest.mark.parametrize("sizes", [4, [1, 0, 5]])
@pytest.mark.parametrize("slow", [None, "share rows"])
def test_rows_in_pieces(device, sizes, slow):
    model = layers(device)

    def losses(x):
        rows = model[0](x).flatten(0, 1)
        pieces = [model[1](piece) for piece in rows.split(sizes)]
        rows = rows + torch.cat(pieces[::-1] if slow else pieces)
        return model[2](rows).sin().view(3, -1).sum(1)

    x = normal(3, 2, WIDTH, dtype=torch.float64, device=device)
    passes = passes_of(model, losses, x, slow=slow)
    assert slow or passes == 1


@pytest.mark.parametrize("slow", [None, "share rows"])
def test_entries_that_are_taken_from_a_row_that_mixes_them(device, slow):
    model = layers(device)
    samples = torch.tensor([0, 1, 2, 0, 1, 2], device=device)
    entries = torch.tensor([0, 2, 4, 3, 1, 5] if slow else [0, 2, 4, 1, 3, 5], device=device)
    x = normal(3, WIDTH, dtype=torch.float64, device=device)

    def losses(_):
        best = model[0](x).softmax(1).topk(2).values
        return best.new_zeros(3).index_add(0, samples, best.flatten()[entries].sin())

    passes = passes_of(model, losses, None, slow=slow)
    assert slow or passes == 1


def attending(device, change):
    """Packed texts, and whether attention has a kernel. Without one, its owners are measured."""
    model, texts = layers(device, torch.float32), torch.tensor(TEXTS, device=device)
    x = normal(*texts.shape, WIDTH, device=device)
    kinds = []

    def losses(_):
        mask = texts[:, None, :, None] == texts[:, None, None, :]
        if change == "a leak":
            mask[1, 0, 5, 0] = True
        h = model[0](x)[:, None]
        if change == "mended afterwards":
            leaky = torch.ones_like(mask)
            h = functional.scaled_dot_product_attention(h, h, h, leaky)
            leaky.copy_(mask)
        else:
            h = functional.scaled_dot_product_attention(h, h, h, mask)
        kinds.append(h.grad_fn.name())
        terms = model[1](h).sin().sum(-1).flatten()
        return terms.new_zeros(5).index_add(0, texts.flatten(), terms)

    losses(None)
    return model, losses, "Attention" in kinds[0]


def test_a_mask_that_keeps_texts_apart(device):
    model, losses, has_kernel = attending(device, None)
    passes = passes_of(model, losses, None, rounding(device))
    if has_kernel or device.type == "cpu":
        assert passes == 1


@pytest.mark.parametrize("change", ["a leak", "mended afterwards"])
def test_a_mask_that_does_not(device, change):
    model, losses, _ = attending(device, change)
    passes_of(model, losses, None, rounding(device), slow="share rows")


@pytest.mark.parametrize("are_keys_trained", [False, True])
def test_more_keys_than_queries(device, are_keys_trained):
    model, texts = layers(device, torch.float32), torch.tensor(TEXTS, device=device)
    x = normal(*texts.shape, WIDTH, device=device)
    mask = texts[:, None, :, None] == texts.repeat(1, 2)[:, None, None, :]

    def losses(_):
        keys = (model[1](x) if are_keys_trained else x).repeat(1, 2, 1)[:, None]
        h = functional.scaled_dot_product_attention(model[0](x)[:, None], keys, keys, mask)
        terms = model[2](h).sin().sum(-1).flatten()
        return terms.new_zeros(5).index_add(0, texts.flatten(), terms)

    passes_of(model, losses, None, rounding(device))


def test_packed_texts(device):
    model, _, _ = families.build(families.llama, device, torch.float32)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 0, 1, 2, 3, 4]], device=device)

    def losses(ids):
        logits = model(ids, position_ids=positions, use_cache=False).logits
        return next_token_losses(logits, ids, position_ids=positions)

    ids = torch.randint(3, families.WORDS, positions.shape, device=device)
    passes = passes_of(model, losses, ids, rounding(device))
    assert passes == 1 or device.type != "cpu"  # a GPU may have no kernel for such small heads
