"""Samples whose sketches depend on their batch, and texts that are empty."""

import warnings

import jobs
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from sjlt.attribution import GradientSketcher, next_token_losses, sketch_dataset, sketch_to_store

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MESSAGE = "a sample alone gives another sketch than in its batch"


class Texts:
    def __init__(self, device="cpu", dtype=torch.float32, side="left"):
        transformers = pytest.importorskip("transformers")
        sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 30, "n_positions": 16}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
        self.model = transformers.GPT2LMHeadModel(config).to(device, dtype).eval()
        self.sketcher = GradientSketcher(self.model, 128, seed=0)
        self.texts = [torch.randint(1, 30, (length,)) for length in (9, 9, 9, 9, 3, 7, 12, 5)]
        self.encoding = transformers.BatchEncoding
        self.side = side
        self.has_positions = False
        self.samples_labels = False
        self.sketched = 0

    def collate(self, texts):
        ids = pad_sequence(texts, batch_first=True, padding_side=self.side)
        return self.encoding({"input_ids": ids, "attention_mask": (ids != 0).long()})

    def loss(self, batch):
        ids = batch["input_ids"].to(self.model.device)
        mask = batch["attention_mask"].to(self.model.device)
        self.sketched += len(ids)
        positions = (mask.cumsum(1) - 1).clamp(min=0) if self.has_positions else None
        logits = self.model(ids, attention_mask=mask, position_ids=positions).logits
        return next_token_losses(logits, ids, attention_mask=mask, sample=self.samples_labels)

    def to_store(self, path, **options):
        options = {"batch_size": 4, "collate_fn": self.collate, "progress": False} | options
        return sketch_to_store(self.sketcher, self.texts, self.loss, path, **options)

    def in_memory(self, path=None):
        batches = [self.collate(self.texts[:4]), self.collate(self.texts[4:])]
        return sketch_dataset(self.sketcher, batches, self.loss, progress=False)


@pytest.mark.parametrize("how", ["to_store", "in_memory"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_padding_on_the_left(tmp_path, device, dtype, how):
    job = Texts(device, dtype)
    with pytest.warns(UserWarning, match=f"{MESSAGE}.*position_ids") as caught:
        getattr(job, how)(tmp_path / "wrong")
    assert [each.filename for each in caught if MESSAGE in str(each.message)] == [__file__]

    job = Texts(device, dtype)
    job.has_positions = True
    getattr(job, how)(tmp_path / "right")
    assert 8 < job.sketched <= 8 + 3
    job = Texts(device, dtype)
    job.samples_labels = True
    getattr(job, how)(tmp_path / "random")
    getattr(Texts(device, dtype, side="right"), how)(tmp_path / "on the right")


def test_a_loss_is_tried_only_once_in_memory():
    job = Texts()
    job.has_positions = True
    job.in_memory()
    job.sketched = 0
    job.in_memory()
    assert job.sketched == 8


def test_a_data_set_that_is_padded_already(tmp_path):
    job = Texts()
    batch = job.collate(job.texts)
    job.texts = [{name: field[row] for name, field in batch.items()} for row in range(8)]
    with pytest.warns(UserWarning, match=MESSAGE):
        job.to_store(tmp_path, collate_fn=None)


def needs_several(x):
    assert len(x) > 1
    return x


OWN = np.random.default_rng(0)
# What each does to a batch, and whether that deserves the warning.
STEPS = {
    "divided by the count": (lambda x: x / len(x), True),
    "centred": (lambda x: x - x.mean(0) + 1, True),
    "needs several": (needs_several, False),
    "standardised": (lambda x: x / x.std(0), False),
    "noise": (lambda x: x + 9 * torch.randn(x.shape[::-1]).T, False),
    "a coin": (lambda x: x * (1 + (np.random.rand(len(x))[-1] < 0.5)), False),
    "own noise": (lambda x: x * OWN.uniform(1, 9), False),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("place", "workers"), [("loss", 0), ("collate_fn", 0), ("collate_fn", 1)])
@pytest.mark.filterwarnings("ignore:std")
def test_other_kinds_of_batch(tmp_path, step, place, workers):
    apply, is_warned_of = STEPS[step]
    model = jobs.linear()

    def at(own_place, x):
        return apply(x) if own_place == place else x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sketch_to_store(
            GradientSketcher(model, jobs.WIDTH, seed=0),
            jobs.inputs(8),
            lambda x: model(at("loss", x))[:, 0],
            tmp_path,
            batch_size=4,
            collate_fn=lambda samples: at("collate_fn", torch.stack(samples)),
            num_workers=workers,
        )
    assert any(MESSAGE in str(each.message) for each in caught) == is_warned_of


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("options", ["lengths", "one at a time"])
def test_an_empty_text_gets_a_row_of_zeros(tmp_path, device, options, bits):
    job = Texts(device, side="right")
    wanted = job.to_store(tmp_path / "full")[:]
    job.texts[5] = job.texts[5][:0]
    wanted[5] = 0
    lengths = list(map(len, job.texts))
    options = {"lengths": lengths} if options == "lengths" else {"batch_size": 1}
    for _ in range(2):
        rows = job.to_store(tmp_path / "store", bits=bits, **options)[:]
        assert not rows[5].any()
    assert (rows - wanted).norm() <= (0.2 if bits else 5e-3) * wanted.norm()


def test_a_text_of_one_token_is_padded_if_it_must_be(tmp_path, device):
    job = Texts(device, side="right")
    job.texts[5] = job.texts[5][:1]

    def loss(batch):
        ids = batch["input_ids"].to(device)
        logits = job.model(ids[:, :-1]).logits
        return (logits[:, 0].logsumexp(1) * ids[:, 0]).float()

    job.loss = loss
    wanted = job.in_memory()
    for _ in range(2):
        rows = job.to_store(tmp_path, lengths=list(map(len, job.texts)))[:]
        assert ((rows - wanted).norm(dim=1) <= 5e-3 * wanted.norm(dim=1)).all()


def test_an_empty_text_that_the_loss_tokenises(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    texts = ["a", "", "bc", ""]

    def loss(batch):
        return model(torch.tensor([[float(ord(text[0]))] for text in batch]))[:, 0]

    sketcher = GradientSketcher(model, 1, seed=0)
    options = {"batch_size": 1, "lengths": list(map(len, texts))}
    store = sketch_to_store(sketcher, texts, loss, tmp_path, **options)
    assert store[:][:, 0].abs().tolist() == [97, 0, 98, 0]


def test_a_length_of_zero_hides_no_error(tmp_path):
    with pytest.raises(ZeroDivisionError):
        jobs.run(tmp_path, seen=lambda rows: 1 / 0, lengths=[0] * 23)
