"""next_token_losses against each text by itself."""

import re

import families
import pytest
import torch
from support import normal
from torch import nn
from truth import (
    assert_rows_close,
    collected,
    expected_sketch,
    gradients_of,
    one_at_a_time,
    path,
    sketched,
)

from sjlt._core.cross_entropy import SjltCrossEntropy
from sjlt.attribution import next_token_losses

# Each row has (start, stop) for its texts. The rest is padding.
PADDED = [[(0, 7)], [(0, 4)], [(3, 7)], [(2, 3)], []]
PACKED = [[(0, 3), (3, 4), (4, 7)], [(0, 7)], [(1, 3), (3, 5)]]


def marks(rows, device):
    mask = torch.zeros(len(rows), 7, dtype=torch.int64)
    positions = torch.ones_like(mask)
    for number, texts in enumerate(rows):
        for start, stop in texts:
            mask[number, start:stop], positions[number, start:stop] = 1, torch.arange(stop - start)
    return mask.to(device), positions.to(device)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("kind", ["plain", "padded", "padded, with positions", "packed"])
def test_each_texts_loss(device, dtype, kind, reduction):
    rows = {"plain": [[(0, 7)]] * 3, "packed": PACKED}.get(kind, PADDED)
    mask, positions = marks(rows, device)
    options = {"attention_mask": mask} if kind != "plain" else {}
    options |= {"position_ids": positions} if kind not in ("plain", "padded") else {}
    logits = normal(len(rows), 7, 9, dtype=dtype, device=device)
    labels = torch.randint(9, mask.shape, device=device)
    labels[0, 2] = labels[1, 1] = -100
    logs, expected = logits.double().log_softmax(2), []
    for row, texts in enumerate(rows):
        for start, stop in texts or [(0, 0)]:
            counted = [t for t in range(start + 1, stop) if labels[row, t] >= 0]
            total = -sum(float(logs[row, t - 1, labels[row, t]]) for t in counted)
            expected.append(total / max(len(counted), 1) if reduction == "mean" else total)
    wanted = torch.tensor(expected, dtype=torch.promote_types(dtype, torch.float32))
    for given in (labels, labels.cpu().int()):
        result = next_token_losses(logits, given, reduction=reduction, **options)
        torch.testing.assert_close(result.cpu(), wanted)
    torch.compiler.reset()
    # The number of packed texts depends on the data, which older compilers cannot keep in a graph.
    is_whole = "position_ids" not in options
    compiled = torch.compile(next_token_losses, fullgraph=is_whole, backend="aot_eager")
    result = compiled(logits, labels, reduction=reduction, **options)
    torch.testing.assert_close(result.cpu(), wanted)


def test_sampled_labels_follow_the_prediction(device):
    probabilities, count = torch.tensor([0.7, 0.2, 0.1], device=device), 20_000
    logits = probabilities.log().expand(count, 3, 3).clone().requires_grad_()
    labels = torch.tensor([0, 2, -100]).expand(count, 3)
    next_token_losses(logits, labels, sample=True).sum().backward()
    assert not logits.grad[:, 1:].any()
    # The gradient is the prediction less the drawn label. This allows five standard errors.
    assert logits.grad[:, 0].mean(0).abs().max() < 5 * 0.5 / count**0.5
    assert logits.grad[:, 0].abs().min() > 0.09


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": torch.ones(3, 4).long()}, ValueError, r"but are \[3, 5, 7\] and \[3, 4\]"),
        ({"labels": torch.ones(3, 5)}, TypeError, "labels must be a tensor of integers"),
        ({"attention_mask": torch.ones(3, 1, 5, 5)}, ValueError, "logits and attention_mask"),
        ({"position_ids": [0, 1]}, TypeError, "position_ids must be a tensor"),
        ({"reduction": "none"}, ValueError, "but is 'none'"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        next_token_losses(**{"logits": normal(3, 5, 7), "labels": torch.ones(3, 5).long()} | change)


@pytest.mark.parametrize("way", [sketched, collected])
@pytest.mark.parametrize("maker", [families.llama, families.gemma, families.gpt2])
@pytest.mark.parametrize("rows", [PADDED[:3], [[(0, 3), (3, 5), (5, 7)]], PACKED[:2]], ids=range(3))
def test_padded_and_packed_texts_have_the_sketches_that_they_have_alone(device, maker, rows, way):
    model, alone, _ = families.build(maker, device)
    mask, positions = marks(rows, device)
    ids = torch.randint(3, families.WORDS, mask.shape, device=device)
    batch = {"position_ids": positions} | ({} if mask.all() else {"attention_mask": mask})

    def losses(batch):
        return next_token_losses(model(ids, **batch, use_cache=False).logits, ids, **batch)

    texts = [own[None, a:b] for own, spans in zip(ids, rows, strict=True) for a, b in spans]
    gradients = gradients_of(model, (alone({"input_ids": text}) for text in texts))
    with path():
        assert_rows_close(
            way(model, losses, batch), expected_sketch(model, gradients), torch.float32
        )


def test_padding_inside_a_text_changes_nothing(device):
    """As when prompts are padded on one side and answers on the other."""
    mask = torch.tensor([[0, 1, 1, 0, 0, 1, 1], [1, 1, 0, 1, 0, 0, 1], [1] * 7], device=device)
    logits, labels = normal(3, 7, 9, device=device), torch.randint(9, (3, 7), device=device)
    alone = [
        next_token_losses(row[None, real], ids[None, real])
        for row, ids, real in zip(logits, labels, mask.bool(), strict=True)
    ]
    counted, every_place = mask.cumsum(1) - 1, torch.arange(7, device=device)[None]
    for positions in (None, counted, counted.where(mask == 1, 1), every_place):
        result = next_token_losses(logits, labels, attention_mask=mask, position_ids=positions)
        torch.testing.assert_close(result, torch.cat(alone))


@pytest.mark.parametrize(
    ("positions", "real"),
    [
        ([0, 1, 2, 0, 1, 0, 0], [1, 1, 1, 1, 1, 0, 0]),
        ([0, 1, 2, 0, 1, 2, 0], [1, 1, 1, 1, 1, 1, 0]),
        ([0, 1, 2, 0, 1, 0, 1], [1, 1, 1, 1, 1, 0, 0]),
        ([1, 0, 1, 2, 0, 1, 2], [0, 1, 1, 1, 1, 1, 1]),
        ([0, 1, 2, 0, 0, 0, 1], [1, 1, 1, 0, 0, 1, 1]),
    ],
)
def test_packed_rows_with_padding_and_no_mask(positions, real):
    positions, mask, logits = torch.tensor([positions]), torch.tensor([real]), normal(1, 7, 9)
    labels = torch.randint(9, (1, 7)).where((mask == 1) & (positions > 0), -100)
    with pytest.raises(ValueError, match=r"seems to hold padding.*Pass attention_mask"):
        next_token_losses(logits, labels, position_ids=positions)
    assert len(next_token_losses(logits, labels, position_ids=positions, attention_mask=mask)) == 2


@pytest.mark.parametrize("padding", [[0, 0], [0, 1]])
def test_the_mask_that_the_error_gives_for_trl(padding):
    positions, logits = torch.tensor([[0, 1, 2, 0, 1, *padding]]), normal(1, 7, 9)
    labels = torch.tensor([[-100, 5, 3, -100, 7, -100, -100]])
    with pytest.raises(ValueError, match="TRL") as caught:
        next_token_losses(logits, labels, position_ids=positions)
    advice = re.search(r"lengths: (.*)\. If", str(caught.value))[1]
    mask = eval(advice, {"torch": torch, "labels": labels, "lengths": torch.tensor([5])})
    assert len(next_token_losses(logits, labels, position_ids=positions, attention_mask=mask)) == 2


def test_packed_texts_without_labels_inside_a_row_keep_their_places():
    positions = torch.tensor([[0, 1, 0, 0, 1, 0, 1], [0, 1, 2, 3, 4, 5, 6]])
    labels = torch.tensor([[-100, 1, -100, -100, -100, -100, 2], [-100] * 7])
    losses = next_token_losses(normal(2, 7, 9), labels, position_ids=positions)
    assert (losses > 0).tolist() == [True, False, False, True, False]


@pytest.mark.parametrize("way", [sketched, collected])
def test_packed_texts_that_attend_to_each_other(way):
    model = families.build(families.llama, "cpu")[0]
    ids, positions = torch.randint(3, families.WORDS, (1, 7)), torch.tensor([[0, 1, 2, 0, 1, 0, 1]])

    def losses(batch):
        return next_token_losses(model(batch[0]).logits, batch[0], position_ids=batch[1])

    with pytest.raises(ValueError, match=r"3 packed texts.*attend to each other.*use_cache=False"):
        way(model, losses, (ids, positions))


def test_more_logits_than_labels():
    with pytest.raises(ValueError, match=r"4 virtual tokens.*logits\[:, 4:\]"):
        next_token_losses(normal(3, 9, 7), torch.ones(3, 5).long())


@pytest.mark.parametrize("words", [9, 5001])
def test_a_seed_draws_the_labels_that_stored_jobs_have(device, dtype, words):
    logits = normal(4, 9, words, dtype=dtype, device=device)[:, 2:].requires_grad_()
    labels = torch.zeros(4, 7, dtype=torch.int64, device=device)
    labels[1, 3] = -100
    torch.manual_seed(1)
    losses = next_token_losses(logits, labels, sample=True)
    next_draw = torch.rand(1, device=device)
    torch.manual_seed(1)
    rows = logits.detach().flatten(0, 1).to(losses.dtype)
    drawn = torch.multinomial(rows.softmax(1), 1).view(4, 7).roll(1, 1)
    assert torch.rand(1, device=device).equal(next_draw)
    assert losses.equal(next_token_losses(logits, drawn.where(labels == 0, -100)))


@pytest.mark.parametrize("audit", ["never", "always"])
@pytest.mark.parametrize("kind", ["plain", "tokens first", "prompt", "autocast"])
def test_the_loss_costs_the_sketcher_no_extra_pass(device, kind, audit, monkeypatch):
    model = nn.Sequential(nn.Embedding(11, 6), nn.Tanh(), nn.Linear(6, 11)).to(device)
    ids = torch.randint(11, (5, 5), device=device)

    def losses(ids):
        if kind == "tokens first":
            return next_token_losses(model(ids.T).transpose(0, 1), ids)
        if kind == "prompt":
            return next_token_losses(model(ids)[:, 2:], ids[:, 2:], reduction="mean")
        with torch.autocast(device.type, torch.bfloat16, enabled=kind == "autocast"):
            return next_token_losses(model(ids), ids)

    expected = expected_sketch(model, one_at_a_time(model, losses, ids))
    passes = []
    backward = SjltCrossEntropy.backward

    def counted(*arguments):
        passes.append(None)
        return backward(*arguments)

    monkeypatch.setattr(SjltCrossEntropy, "backward", counted)
    with path():
        result = sketched(model, losses, ids, audit=audit)
    assert_rows_close(result, expected, torch.bfloat16 if kind == "autocast" else torch.float32)
    assert len(passes) == (1 if audit == "never" else 2)
