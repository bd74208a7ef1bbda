"""A second run never returns or mixes stale rows, and queries must match the store."""

import copy
import dataclasses
import datetime
import os
import random
import shutil
import threading
import types
import warnings
from pathlib import Path

import jobs
import numpy as np
import pytest
import torch
from jobs import contents
from torch import nn
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pack_sequence, pad_sequence

import sjlt
from sjlt.attribution import GradientSketcher, scores, sketch_dataset, sketch_to_store
from sjlt.attribution._job.digests import digest_of
from sjlt.attribution._store import writer


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1000)


class Job:
    def __init__(self, path, device="cpu", samples=90):
        self.path, self.device, self.seen = path, device, []
        self.model = nn.Sequential(nn.Linear(5, 9), nn.ReLU(), nn.Linear(9, 3)).to(device)
        self.x, self.labels = torch.randn(samples, 5), torch.randint(3, (samples,))
        self.augment = self.noise = lambda x: x
        self.smoothing = 0.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return {"x": self.augment(self.x[row]), "label": self.labels[row]}

    def loss(self, batch):
        x, labels = batch["x"].to(self.device), batch["label"].to(self.device)
        self.seen.append(len(x))
        logits = self.model(self.noise(x))
        return cross_entropy(logits, labels, reduction="none", label_smoothing=self.smoothing)

    def sketcher(self, **options):
        return GradientSketcher(self.model, 16, **{"seed": 0} | options)

    def run(self, **options):
        options = {"batch_size": 20, "progress": False} | options
        return sketch_to_store(self.sketcher(), self, self.loss, self.path, **options)

    def lose_a_shard(self):
        max(self.path.glob("0*.safetensors")).unlink()


CHANGES = {
    "label": (lambda job: job.labels[37].add_(1).remainder_(3), "sample 37 is not"),
    "order": (lambda job: [x.copy_(x.flip(0)) for x in (job.x, job.labels)], "sample 0 is not"),
    "loss": (lambda job: setattr(job, "smoothing", 0.05), "the loss"),
    "activation": (lambda job: job.model.__setitem__(1, nn.GELU()), "the model's code"),
}
OWN = np.random.default_rng(0)
NOISES = {
    "none": lambda x: x,
    "torch": lambda x: x + torch.randn_like(x),
    "numpy": lambda x: x * np.random.rand(),
    "python": lambda x: -x if random.random() < 0.5 else x,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("is_complete", "bits", "noise"),
    [(True, None, "none"), (False, 1, "none"), (False, None, "torch")],
)
def test_a_change_is_refused(tmp_path, device, change, is_complete, bits, noise):
    job, (apply, message) = Job(tmp_path, device), CHANGES[change]
    job.augment = job.noise = NOISES[noise]
    job.run(bits=bits)
    if not is_complete:
        job.lose_a_shard()
    before = contents(tmp_path)
    apply(job)
    with pytest.raises(ValueError, match=message):
        job.run(bits=bits)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("place", ["augment", "noise"])
@pytest.mark.parametrize("noise", ["torch", "numpy", "python"])
def test_random_samples_and_losses_resume(tmp_path, device, place, noise):
    job = Job(tmp_path, device)
    job.x[:], job.labels[:] = job.x[0].clone(), 0
    setattr(job, place, NOISES[noise])
    rows = job.run()[:]
    assert len(rows[::20].unique(dim=0)) > 1 or noise == "python"
    job.lose_a_shard()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        torch.testing.assert_close(job.run()[:], rows)
        job.lose_a_shard()
        torch.testing.assert_close(job.run(batch_size=3)[:80], rows[:80])


def test_the_noise_follows_the_users_seed_and_leaves_it_running(tmp_path):
    job, rows, draws = Job(tmp_path), [], []
    job.augment = NOISES["torch"]
    for number, seed in enumerate([1, 1, 2]):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        job.path = tmp_path / str(number)
        rows.append(job.run(num_workers=number % 2)[:])
        draws.append((random.random(), np.random.rand()))
    assert torch.equal(rows[0], rows[1]) and not torch.equal(rows[0], rows[2])
    assert draws[2] == (random.Random(2).random(), np.random.RandomState(2).rand())


@pytest.mark.parametrize("place", ["sample", "collate_fn", "loss"])
def test_jobs_with_one_seed_and_other_data_get_other_noise(tmp_path, place):
    model = jobs.linear()

    def noisy(x, own_place):
        return x + torch.rand(x.shape) if own_place == place else x

    class Noisy(list):
        def __getitem__(self, row):
            return noisy(super().__getitem__(row), "sample")

    def noise_of(name, x):
        torch.manual_seed(0)
        store = sketch_to_store(
            GradientSketcher(model, jobs.WIDTH, seed=0),
            Noisy(x),
            lambda batch: model(noisy(batch, "loss"))[:, 0],
            tmp_path / name,
            batch_size=4,
            collate_fn=lambda samples: noisy(torch.stack(samples), "collate_fn"),
        )
        return store[:] - sjlt.project(x, jobs.WIDTH, seed=0)

    copies = jobs.inputs(1).repeat(12, 1)
    other_end = torch.cat([copies[:-1], -copies[-1:]])
    first = noise_of("first", copies)
    assert torch.equal(noise_of("again", copies), first)
    noises = torch.cat([first, noise_of("second", -copies), noise_of("third", other_end)])
    assert torch.pdist(noises).min() > 1e-3


@pytest.mark.parametrize("place", ["augment", "noise"])
def test_noise_from_a_generator_of_its_own(tmp_path, place):
    job = Job(tmp_path)
    noises = {
        "augment": lambda x: -x if OWN.random() < 0.3 else x,
        "noise": lambda x: x * OWN.random(),
    }
    setattr(job, place, noises[place])
    job.run()
    job.lose_a_shard()
    with pytest.warns(UserWarning, match="may go unnoticed") as caught:
        assert len(job.run()) == 90
    assert len(caught) == 1
    CHANGES["label"][0](job)
    with pytest.raises(ValueError, match="sample 37 is not"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        job.run()


@pytest.mark.parametrize("place", ["augment", "noise"])
@pytest.mark.parametrize("change", ["activation", "scale"])
def test_a_change_shows_through_noise_from_a_generator_of_its_own(tmp_path, device, place, change):
    job, generator = Job(tmp_path, device, samples=120), torch.Generator().manual_seed(0)
    setattr(job, place, lambda x: x + 0.1 * torch.randn(x.shape, generator=generator).to(x))
    job.run(batch_size=5)
    with pytest.warns(UserWarning, match="may go unnoticed"):
        job.run()
    before, loss = contents(tmp_path), job.loss
    if change == "scale":
        job.loss = lambda batch: 1.5 * loss(batch)
    else:
        job.model[1] = nn.GELU()
    with (
        warnings.catch_warnings(),
        pytest.raises(ValueError, match=r"of 24 batches .* more than their noise"),
    ):
        warnings.simplefilter("ignore")
        job.run()
    assert contents(tmp_path) == before


def test_a_finished_store_takes_few_passes(tmp_path):
    job = Job(tmp_path, samples=2000)
    job.run(batch_size=500)
    job.seen.clear()
    job.run(batch_size=500)
    assert job.seen == [300]


def test_a_changed_loss_shows_in_format_1(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "store_format1" / "whole", tmp_path / "a")
    model, before = jobs.linear(), contents(path)
    sketcher = GradientSketcher(model, jobs.K, seed=jobs.SEED)

    def resume(loss):
        with pytest.warns(UserWarning, match="has no digests"):
            return sketch_to_store(sketcher, jobs.inputs(23), loss, path, batch_size=4)

    with pytest.raises(ValueError, match="the loss"):
        resume(lambda x: 2 * model(x)[:, 0])
    assert len(resume(lambda x: model(x + torch.randn_like(x) * 9)[:, 0])) == 23
    assert contents(path) == before


def test_a_job_that_wrote_nothing_leaves_its_folder_free(tmp_path):
    with pytest.raises(ZeroDivisionError):
        jobs.run(tmp_path, seen=lambda rows: 1 / 0, sketching={"seed": 1})
    assert torch.equal(jobs.run(tmp_path)[:], jobs.expected(23))


def test_a_sample_that_cannot_be_digested(tmp_path):
    model, data = jobs.linear(), [(x, threading.Lock()) for x in jobs.inputs(9)]
    sketcher = GradientSketcher(model, 4, seed=0)

    def run():
        options = {"batch_size": 2, "collate_fn": lambda own: torch.stack([x for x, _ in own])}
        sketch_to_store(sketcher, data, lambda x: model(x)[:, 0], tmp_path, **options)

    for _ in range(2):
        with pytest.warns(UserWarning, match="cannot be digested.*lock") as caught:
            run()
        assert len(caught) == 1


@dataclasses.dataclass
class Example:
    value: object


class Slotted:
    __slots__ = ["value"]

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "make",
    [
        lambda n: n,
        lambda n: "é\ud800" * n,
        lambda n: bytes(n),
        lambda n: [0] * 99 + [n],
        lambda n: {"a": {"b": [None, float(n)]}, 3: 4},
        lambda n: torch.eye(3).T[n],
        lambda n: torch.tensor(n).bfloat16(),
        lambda n: torch.ones(n, 2 // n, requires_grad=True),
        lambda n: (torch.eye(3) * n).to_sparse(),
        lambda n: np.float32(n),
        lambda n: np.array(["a", n], object),
        lambda n: {"a", "b", str(n)},
        lambda n: Path(str(n)),
        lambda n: datetime.date(2020, n, 1),
        lambda n: Example([Example(torch.tensor([n]))]),
        lambda n: Slotted(n),
        lambda n: types.SimpleNamespace(a=np.arange(n)),
        lambda n: pytest.importorskip("PIL.Image").new("RGB", (2, 2), n),
        lambda n: pytest.importorskip("pandas").Series({"a": "text", "b": n}),
    ],
)
def test_a_digest_follows_the_value(make):
    first, again, other = (digest_of(make(n)) for n in (1, 1, 2))
    assert first == again != other
    assert first[1] == ""


def by_length(samples):
    return sorted(samples, key=len, reverse=True)


def padded(samples):
    return torch.stack([pad(each, (0, 6 - len(each))) for each in samples])


def packed(samples):
    return torch.cat(samples)[None], torch.cat([torch.arange(len(x)) for x in samples])[None]


def unpacked(batch):
    starts = (batch[1][0] == 0).nonzero()[1:, 0]
    return padded(batch[0][0].tensor_split(starts))


def with_offsets(samples):
    return torch.cat(samples), torch.tensor([0, *map(len, samples[:-1])]).cumsum(0)


def noisy(samples):
    return padded(samples), torch.rand(len(samples)) < 0.5, torch.arange(len(samples))


# A collate_fn that keeps the order, and a function from its batch to padded rows.
COLLATORS = {
    "padded": (padded, lambda x: x),
    "tokens first": (lambda x: {"x": pad_sequence(x)}, lambda x: padded(x["x"].T)),
    "list": (list, padded),
    "packed": (packed, unpacked),
    "offsets": (with_offsets, lambda x: padded(x[0].tensor_split(x[1][1:]))),
    "noisy": (noisy, lambda x: x[0]),
    "object": (lambda x: Example(padded(x).numpy()), lambda x: torch.tensor(x.value)),
}


@pytest.mark.parametrize("name", COLLATORS)
@pytest.mark.parametrize(
    "reorder", [None, by_length, lambda x: x[::-1]], ids=["kept", "sorted", "reversed"]
)
def test_a_collate_fn_that_reorders(tmp_path, name, reorder):
    """The first batch has equal lengths, and the second is sorted already."""
    lengths = [3, 3, 3, 3, 5, 4, 2, 1, 2, 6, 3, 5, 2, 2]
    data = [x[:length] for x, length in zip(jobs.inputs(14), lengths, strict=True)]
    (collate, restore), model = COLLATORS[name], jobs.linear()

    def run():
        return sketch_to_store(
            GradientSketcher(model, jobs.K, seed=jobs.SEED),
            data,
            lambda batch: model(restore(batch))[:, 0],
            tmp_path,
            batch_size=4,
            collate_fn=lambda samples: collate((reorder or list)(samples)),
        )

    if reorder:
        with pytest.raises(ValueError, match="collate_fn must keep the order"):
            run()
        assert set(jobs.rows_on_disk(tmp_path)) <= set(range(8) if reorder is by_length else ())
    else:
        wanted = jobs.Matrix.seeded(6, jobs.K, 1, jobs.SEED).project(padded(data)).value.float()
        assert torch.equal(run()[:], wanted)


@pytest.mark.parametrize(
    ("name", "calls_per_batch"), [("padded", 2), ("packed", 3), ("offsets", 3)]
)
def test_checking_the_order_takes_few_calls(tmp_path, name, calls_per_batch):
    data = [x[: 1 + row % 6] for row, x in enumerate(jobs.inputs(64))]
    collate, restore = COLLATORS[name]
    model = jobs.linear()
    calls = []

    def counted(samples):
        if not jobs.is_checking():
            calls.append(len(samples))
        return collate(samples)

    def loss(batch):
        return model(restore(batch))[:, 0]

    sketcher = GradientSketcher(model, jobs.K, seed=jobs.SEED)
    sketch_to_store(sketcher, data, loss, tmp_path, batch_size=16, collate_fn=counted)
    assert len(calls) <= 4 * calls_per_batch


@pytest.mark.parametrize(
    "order",
    [(1, 2, 3, 0), (0, 2, 1, 3), (1, 0, 2, 3), None],
    ids=["rotated", "middle swapped", "first swapped", "sorted with ties"],
)
def test_a_packing_collate_fn_that_moves_few_samples(tmp_path, order):
    data = [torch.randn(length) for length in (3, 2, 3, 2)]
    model = jobs.linear()

    def collate(samples):
        if order is None or len(samples) < 4:
            return packed(by_length(samples))
        return packed([samples[row] for row in order])

    def loss(batch):
        return model(unpacked(batch))[:, 0]

    sketcher = GradientSketcher(model, jobs.K, seed=jobs.SEED)
    with pytest.raises(ValueError, match="collate_fn must keep the order"):
        sketch_to_store(sketcher, data, loss, tmp_path, batch_size=4, collate_fn=collate)


def mixed(samples):
    x, partners = padded(samples), torch.randperm(len(samples))
    assert len(samples) % 2 == 0
    return 0.7 * x + 0.3 * x.flip(0), x[:, 0], x[partners, 0], x.flip(0)


def masked(samples):
    return padded(samples) * (torch.rand(len(samples), 6) < 0.8)


@pytest.mark.parametrize(
    ("collate", "is_refused"),
    [
        (mixed, False),
        (masked, False),
        (lambda x: (pack_sequence(x, enforce_sorted=False), padded(x)[:, 0]), False),
        (lambda x: masked(by_length(x)), True),
        (lambda x: pack_sequence(by_length(x)), True),
        (lambda x: padded(by_length(x)).repeat(2, 1), True),
        (lambda x: (padded(by_length(x)), [len(each) for each in x]), True),
    ],
)
def test_collators_that_mix_mask_or_interleave(tmp_path, collate, is_refused):
    data, model = [torch.randn(n) for n in (2, 6, 3, 5, 2, 4) * 3], jobs.linear()
    data[-1] = torch.randn(1)

    def run():
        job = data, lambda _: model(torch.ones(18, 6))[:, 0], tmp_path
        sketcher = GradientSketcher(model, 4, seed=0)
        return sketch_to_store(sketcher, *job, batch_size=18, collate_fn=collate)

    if is_refused:
        with pytest.raises(ValueError, match="collate_fn must keep the order"):
            run()
    else:
        assert len(run()) == len(run()) == 18


@pytest.mark.parametrize(("first_moved", "workers"), [(40, 0), (360, 0), (360, 1)])
def test_rows_before_a_refused_batch_are_all_checked_or_refused(tmp_path, first_moved, workers):
    model, data = jobs.linear(), list(enumerate(torch.randn(400, jobs.WIDTH)))

    def run(key):
        def collate(samples):
            return torch.stack([x for _, x in sorted(samples, key=key)])

        job = GradientSketcher(model, 4, seed=0), data, lambda x: model(x)[:, 0], tmp_path
        return sketch_to_store(*job, batch_size=20, collate_fn=collate, num_workers=workers)

    with pytest.raises(ValueError, match="must keep the order"):
        run(lambda sample: sample[0] >= first_moved and -sample[0])
    if first_moved < 300:
        assert len(run(lambda sample: 0)) == 400
    else:
        with pytest.raises(ValueError, match="its rows may be wrong"):
            run(lambda sample: 0)


def test_a_collate_fn_may_change_its_samples(tmp_path):
    model, data = (
        jobs.linear(),
        [{"x": x[:5].tolist(), "scale": torch.ones(())} for x in jobs.inputs(9)],
    )

    def collate(samples):
        for each in samples:
            each["x"].append(0.0), each["scale"].mul_(2)
        return samples

    def loss(batch):
        return model(torch.stack([torch.tensor(x["x"]) * x["scale"] for x in batch]))[:, 0]

    sketcher = GradientSketcher(model, 4, seed=0)
    wanted = sketch_dataset(sketcher, [collate(copy.deepcopy(data))], loss)
    for _ in range(2):
        store = sketch_to_store(sketcher, data, loss, tmp_path, batch_size=4, collate_fn=collate)
        assert torch.equal(store[:], wanted)


def test_a_data_set_that_pads_each_batch(tmp_path):
    class Padding(Job):
        def __getitems__(self, rows):
            self.seen.append(-len(rows))
            return [{**self[row], "mask": torch.ones(rows[-1])} for row in rows]

    job = Padding(tmp_path)
    rows = job.run()[:]
    assert -20 in job.seen
    job.lose_a_shard()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        torch.testing.assert_close(job.run(batch_size=7)[:], rows)
    job.smoothing = 0.05
    with pytest.raises(ValueError, match="the loss"):
        job.run()


def test_with_workers_the_main_process_reads_nothing(tmp_path):
    job, main = Job(tmp_path), os.getpid()

    def augment(x):
        assert os.getpid() != main
        return x * OWN.random()

    job.augment = augment
    job.run(num_workers=2)
    job.lose_a_shard()
    with pytest.warns(UserWarning, match="it or to the loss"):
        assert len(job.run(num_workers=2)) == 90


def test_queries_from_another_layer_or_other_buffers(tmp_path):
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6, affine=False), nn.Linear(6, 6)).eval()
    x, wrapper = jobs.inputs(5), nn.ModuleDict({"inner": model})

    def job(module, layer):
        model.requires_grad_(False)[layer].requires_grad_()
        return GradientSketcher(module, 8, seed=0), x, lambda x: model(x).square().sum(1)

    def search(module, layer):
        sketcher, x, loss = job(module, layer)
        return store.search(sketch_dataset(sketcher, [x], loss), 1)[1][:, 0].tolist()

    store = sketch_to_store(*job(model, 0), tmp_path, batch_size=5)
    assert search(wrapper, 0) == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="the trainable parameters differ"):
        search(model, 2)
    model[1].running_mean += 1
    with pytest.raises(ValueError, match=r"the weights differ in inner\.1\.running_mean"):
        search(wrapper, 0)


def test_inference_mode(tmp_path):
    job = Job(tmp_path)
    with torch.inference_mode():
        store = job.run(bits=4)
        wanted = scores(store[:3], store, "influence")
    queries = store[:3].clone().requires_grad_()
    found = scores(queries, store, "influence")
    torch.testing.assert_close(found, wanted)
    assert torch.autograd.grad(found.sum(), queries)[0].any()


def test_queries_straight_from_another_sketcher(tmp_path, device):
    job = Job(tmp_path, device)
    store, batch = job.run(), {"x": job.x[:4], "label": job.labels[:4]}

    def both(**options):
        sketcher = job.sketcher(**options)
        sketcher.record(job.loss, batch).sum().backward()
        return sketch_dataset(sketcher, [batch], job.loss, progress=False), sketcher.collect()

    def check(all_queries, message):
        for queries in all_queries:
            for use in (store.search, lambda x: scores(x[1:], store), lambda x: scores(x, own[0])):
                with pytest.raises(ValueError, match=message):
                    use(queries)
            with pytest.raises(ValueError, match="For the curvature"):
                store.search(own[0], kind="influence", curvature=queries)
            store.search(queries.clone())

    own, weights = both(), copy.deepcopy(job.model.state_dict())
    check(both(seed=1), "seed is 1, not 0")
    check(both(method="twosided"), "method is 'twosided', not 'exact'")
    for each in job.model.parameters():
        each.data += 0.01
    later = both()
    job.model.load_state_dict(weights)
    check(later, r"the weights differ in .* on purpose, pass a copy: queries.clone\(\)")
    for queries in own:
        assert store.search(queries, 1)[1][:, 0].tolist() == [0, 1, 2, 3]
    assert scores(later[0], own[1]).shape == (4, 4)  # sketches from a training run meet later ones
