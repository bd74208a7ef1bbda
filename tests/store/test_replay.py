"""A second run tells a change, however few rows it moves or however little, from rounding."""

import dataclasses

import numpy as np
import pytest
import torch
from jobs import contents
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from sjlt.attribution import GradientSketcher, sketch_to_store
from sjlt.attribution._store import writer
from sjlt.attribution._store.manifest import Manifest

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = 2000


class Texts:
    """A model of texts, of which 2% are longer than `max_length`."""

    def __init__(self, path, device, dtype=torch.float32, long_rows=slice(7, None, 50)):
        torch.manual_seed(0)
        self.path = path
        self.device = device
        layers = nn.Embedding(20, 16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 20)
        self.model = nn.Sequential(*layers).to(device, dtype)
        self.lengths = torch.randint(4, 9, (ROWS,))
        self.lengths[long_rows] = 12
        self.texts = [torch.randint(1, 20, (length,)) for length in self.lengths]
        self.max_length = 8
        self.factor = 1.0
        self.smoothing = 0.0
        self.is_random = False
        self.rounds_otherwise = False
        self.sketched = 0

    def loss(self, ids):
        ids = ids[:, : self.max_length].to(self.device)
        self.sketched += len(ids)
        x = self.model[0](ids[:, :-1])
        if self.rounds_otherwise:
            x = x * 3 / 3 * 7 / 7
        logits = self.model[1:](x).float()
        if self.is_random:
            logits = logits + torch.randn(len(ids), 1, 20, device=self.device)
        options = {"ignore_index": 0, "reduction": "none", "label_smoothing": self.smoothing}
        return self.factor * cross_entropy(logits.transpose(1, 2), ids[:, 1:], **options).sum(1)

    def run(self, batch_size=50, **options):
        return sketch_to_store(
            GradientSketcher(self.model, 64, seed=0),
            self.texts,
            self.loss,
            self.path,
            batch_size=batch_size,
            collate_fn=lambda texts: pad_sequence(texts, batch_first=True),
            progress=False,
            **options,
        )

    def check_refused(self, message, **options):
        before = contents(self.path)
        with pytest.raises(ValueError, match=f"{message}.* the loss, collate_fn"):
            self.run(**options)
        assert contents(self.path) == before


def as_if_from_another_device(path):
    dataclasses.replace(Manifest.read(path), device="another kind").write(path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("long_rows", [slice(7, None, 50), slice(1203, 1243)], ids=str)
@pytest.mark.parametrize("by_length", [False, True])
def test_a_change_to_few_rows(tmp_path, device, dtype, long_rows, by_length):
    job = Texts(tmp_path, device, dtype, long_rows)
    options = {"lengths": job.lengths, "batch_size": 100} if by_length else {"batch_size": 100}
    job.run(**options)
    job.max_length = 9
    job.check_refused("differs? by", **options)


@pytest.mark.parametrize("by_length", [False, True])
def test_a_change_to_few_rows_of_a_random_loss(tmp_path, device, by_length):
    job = Texts(tmp_path, device)
    job.is_random = True
    options = {"lengths": job.lengths} if by_length else {}
    job.run(**options)
    job.sketched = 0
    job.run(batch_size=20, **options)
    assert job.sketched <= 300 + 50 + 20
    job.max_length = 9
    job.check_refused("differs? by", **options)


@pytest.mark.parametrize(
    ("dtype", "change"),
    [(torch.float32, 0.001), (torch.bfloat16, 0.015), (torch.float16, 0.015)],
    ids=str,
)
def test_a_small_steady_shift(tmp_path, device, dtype, change):
    job = Texts(tmp_path, device, dtype)
    job.run(batch_size=200)
    job.rounds_otherwise = True
    job.sketched = 0
    job.run(batch_size=37)
    assert job.sketched == 300
    job.factor += change
    job.check_refused("all shift by")
    job.factor = 1
    job.smoothing = change
    job.check_refused("all shift by")


def test_a_common_term_is_a_shift(tmp_path, device):
    job = Texts(tmp_path, device, torch.bfloat16)
    job.run(batch_size=200)
    plain = job.loss
    job.loss = lambda ids: (
        plain(ids) + 0.15 * job.model[1](ids.new_zeros(len(ids), 16).to(job.model[1].bias)).sum(1)
    )
    job.check_refused("all shift by")


def test_rounding_on_another_device_is_no_change(tmp_path, device):
    """In 16 bits, some ReLUs then decide otherwise, which moves their rows a long way."""
    job = Texts(tmp_path, device, torch.bfloat16)
    job.model[2] = nn.ReLU()
    job.run(batch_size=200)
    as_if_from_another_device(tmp_path)
    job.rounds_otherwise = True
    job.run()
    job.factor = 1.03
    job.check_refused("all shift by")
    job.factor = 1
    job.max_length = 12
    job.check_refused("differs by")


def test_copies_of_one_sample_that_round_otherwise(tmp_path):
    job = Texts(tmp_path, "cpu", torch.bfloat16)
    job.texts = job.texts[:1] * 100
    job.run()
    job.factor = 1.02  # as far as rounding may move one row
    assert len(job.run()) == 100


def test_a_store_from_two_kinds_of_device_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 2**17)
    job = Texts(tmp_path, "cpu")
    job.run(batch_size=200)
    as_if_from_another_device(tmp_path)
    job.run()
    assert Manifest.read(tmp_path).device == "another kind"
    max(tmp_path.glob("0*.safetensors")).unlink()
    job.run(batch_size=200)
    assert Manifest.read(tmp_path).device == "another kind and cpu"


def test_one_huge_gradient_hides_no_change(tmp_path):
    x = torch.randn(200, 6)
    x[3] *= 1e6
    model = nn.Linear(6, 1)

    def run(factors):
        def loss(rows):
            return model(x[rows])[:, 0] * factors[rows]

        sketch_to_store(
            GradientSketcher(model, 8, seed=0), range(200), loss, tmp_path, batch_size=50
        )

    run(torch.ones(200))
    with pytest.raises(ValueError, match="row 77 of"):
        run(1 + (torch.arange(200) == 77))


@pytest.fixture
def several_threads(restore_threads):
    torch.set_num_threads(2)


@dataclasses.dataclass
class Clip:
    sound: object
    label: int


# Each gives the same sample, in other containers. `middle` is its mean.
FORMS = {
    "tensor": lambda x, middle, label: (x - middle, label),
    "nested": lambda x, middle, label: {"a": [Clip((x - middle).numpy(), label)]},
    "numbers": lambda x, middle, label: ((x[:9] - middle).tolist(), label, 1 + middle.item()),
    "with a NaN": lambda x, middle, label: (x - middle, label, np.array([np.nan, 1 + middle])),
}


class Centred:
    def __init__(self, form):
        self.x = 1 + torch.randn(6, 160_000)
        self.labels = list(range(6))
        self.form = form

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return row, self.form(self.x[row], self.x[row].mean(), self.labels[row])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0)])
@pytest.mark.usefixtures("several_threads")
def test_samples_that_round_otherwise_in_a_worker(tmp_path, monkeypatch, form, first, second):
    monkeypatch.setattr("sjlt.attribution._job.samples.REREAD_SAMPLES", 1)
    data = Centred(FORMS[form])
    model = nn.Linear(4, 1)
    means = torch.stack([x.mean() for x in data.x])
    torch.set_num_threads(1)
    assert not torch.equal(means, torch.stack([x.mean() for x in data.x]))
    torch.set_num_threads(2)

    def run(workers):
        return sketch_to_store(
            GradientSketcher(model, 4, seed=0),
            data,
            lambda rows: model(rows[:, None].expand(-1, 4).float())[:, 0],
            tmp_path,
            batch_size=3,
            collate_fn=lambda samples: torch.tensor([row for row, _ in samples]),
            num_workers=workers,
        )

    rows = run(first)[:]
    assert torch.equal(run(second)[:], rows)
    data.x[4, 2] += 0.5
    with pytest.raises(ValueError, match="sample 4 is not"):
        run(second)
    data.labels[2] = 0
    with pytest.raises(ValueError, match="sample 2 is not"):
        run(second)


@pytest.mark.usefixtures("several_threads")
def test_a_change_that_passes_for_rounding_shows_in_the_sketch(tmp_path):
    x = torch.cat([torch.full((5000, 1), 1e9), torch.randn(5000, 4)], 1)
    model = nn.Linear(4, 1)

    def run():
        sketcher = GradientSketcher(model, 4, seed=0)
        sketch_to_store(sketcher, x, lambda x: model(x[:, 1:])[:, 0], tmp_path, batch_size=1000)

    run()
    x[1234, 1] += 1
    with pytest.raises(ValueError, match="sample 1234 is not"):
        run()
    torch.set_num_threads(1)
    with pytest.raises(ValueError, match="row 1234 of"):
        run()
