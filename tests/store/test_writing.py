"""Writing a store and resuming it, in one process."""

import json
import weakref
from pathlib import Path

import jobs
import numpy as np
import pytest
import safetensors.torch
import torch
from jobs import contents, expected, linear, rows_on_disk, run
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.data import IterableDataset

from sjlt.attribution import GradientSketcher, SketchStore, sketch_dataset, sketch_to_store
from sjlt.attribution._store import checksums, writer


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 6 * jobs.K * 4)


def interrupt(path, at_row=12, **options):
    def seen(rows):
        if at_row in rows:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(path, seen=seen, **options)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_each_row_is_the_sketch_of_its_sample(tmp_path, device, stored):
    folder = tmp_path / "new" / "sketches [é]"
    run(str(folder), batch_size=np.int32(3), model=linear(device), dtype=stored)
    store = SketchStore(folder)
    assert len(store) == 23
    torch.testing.assert_close(store[:], expected(23).to(stored), rtol=0, atol=0)
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 1
    loaded = [safetensors.torch.load_file(each)["sketches"] for each in shards]
    assert torch.equal(torch.cat(loaded)[:, 0], store[:])


@pytest.mark.parametrize(
    "lengths", [None, [n % 5 + 2 for n in range(23)]], ids=["in order", "sorted"]
)
def test_batches_that_are_not_copied(tmp_path, device, lengths, monkeypatch):
    monkeypatch.setattr(writer, "MIN_KEPT_BYTES", 0)
    for size in (3, 23):
        store = run(tmp_path / str(size), batch_size=size, model=linear(device), lengths=lengths)
        assert torch.equal(store[:], expected(23))


@pytest.mark.parametrize("only_the_last", [False, True])
def test_a_loss_that_writes_to_a_batch_that_it_is_moving(tmp_path, device, only_the_last):
    model = linear(device)
    last = jobs.inputs(23)[-1]

    def loss(batch):
        if device.type == "cuda":
            torch.cuda._sleep(10**7)  # so that a move from pinned memory comes after the write
        x = batch.to(device, non_blocking=True, copy=True)
        if not only_the_last or batch[-1].equal(last):
            batch.numpy()[:] = 0  # which no version counts
        return model(x)[:, 0]

    sketcher = GradientSketcher(model, jobs.K, seed=jobs.SEED)
    store = sketch_to_store(sketcher, jobs.inputs(23), loss, tmp_path, batch_size=3, progress=False)
    assert torch.equal(store[:], expected(23))


@pytest.mark.parametrize("method", ["twosided", "factgrass"])
def test_per_layer(tmp_path, device, method):
    model, x = (
        nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).to(device),
        torch.randn(7, 3),
    )

    def loss(batch):
        return model(batch.to(device))[:, 0]

    with GradientSketcher(model, 8, seed=-1, method=method, per_layer=True) as sketcher:
        store = sketch_to_store(sketcher, x, loss, tmp_path, batch_size=2, progress=False)
        in_memory = sketch_dataset(sketcher, x.split(2), loss, progress=False)
    torch.testing.assert_close(store[:], in_memory)
    torch.testing.assert_close(store[-1], {name: each[6] for name, each in in_memory.items()})


def test_indexing(tmp_path):
    store, rows = run(tmp_path), expected(23)
    slices = [slice(4, 16), slice(-3, None), slice(20, 99), slice(9, 2), slice(1, None, 7)]
    for index in [0, -1, np.int64(5), torch.tensor(7), *slices, [22, 0, 0], np.array([[1], [-2]])]:
        assert torch.equal(store[index], rows[index])
    assert torch.equal(store[::-1], rows.flip(0))
    assert torch.equal(torch.stack(list(store)), rows)
    store[:].zero_()
    assert torch.equal(store[:], rows)
    for index in (23, -24, [0, 23]):
        with pytest.raises(IndexError, match="has 23 rows"):
            store[index]
    mask = torch.arange(23) % 3 == 1
    for index in (mask, mask.numpy(), mask.tolist(), mask & False):
        assert torch.equal(store[index], rows[index])
    with pytest.raises(IndexError, match=r"has 23 rows, but the mask is \[22\]"):
        store[mask[1:]]
    for index in (1.0, (0, 1), "a", None):
        with pytest.raises(TypeError, match="index must be an integer"):
            store[index]


def test_a_hugging_face_data_set_with_workers(tmp_path):
    datasets = pytest.importorskip("datasets")
    dataset, model = datasets.Dataset.from_dict({"x": jobs.inputs(23).tolist()}), linear()
    with GradientSketcher(model, jobs.K, seed=jobs.SEED) as sketcher:
        store = sketch_to_store(
            sketcher,
            dataset,
            lambda x: model(x)[:, 0],
            tmp_path,
            batch_size=4,
            collate_fn=lambda rows: torch.tensor([row["x"] for row in rows]),
            num_workers=1,
        )
    assert torch.equal(store[:], expected(23))


def test_workers_keep_the_order(tmp_path):
    assert torch.equal(run(tmp_path, num_workers=2)[:], expected(23))


def test_no_batch_is_kept(tmp_path, monkeypatch):
    add, pieces, alive = writer.Writer.add, [], []

    def watched(self, window, rows, sketches, records):
        pieces.append(weakref.ref(sketches.untyped_storage()))
        alive.append(sum(each() is not None for each in pieces))
        add(self, window, rows, sketches, records)

    monkeypatch.setattr(writer.Writer, "add", watched)
    run(tmp_path, samples=60)
    assert len(alive) == 20
    assert 1 <= max(alive) <= 2


def test_resuming_with_another_batch_size(tmp_path, capsys):
    interrupt(tmp_path)
    assert rows_on_disk(tmp_path) == list(range(12))
    with pytest.raises(ValueError, match="incomplete, with 12 of 23 samples"):
        SketchStore(tmp_path)
    batches = []
    store = run(tmp_path, batch_size=7, seen=batches.append, progress=True)
    assert batches == [list(range(12, 19)), list(range(19, 23))]
    assert torch.equal(store[:], expected(23))
    shown = capsys.readouterr().err
    assert "12/23" in shown
    assert "23/23" in shown
    before = contents(tmp_path)
    assert len(run(tmp_path, seen=pytest.fail)) == 23
    assert contents(tmp_path) == before


def test_slow_batches_are_saved_within_a_minute(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 2**20)
    now = [0]
    monkeypatch.setattr(writer, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    run(tmp_path, batch_size=1, seen=lambda rows: now.insert(0, now[0] + 10))
    shards = json.loads((tmp_path / "manifest.json").read_text())["shards"]
    assert 1 < max(stop - start for start, stop in shards) <= 6


def test_a_lost_shard_is_made_again(tmp_path):
    run(tmp_path)
    (tmp_path / "000000000006-000000000012.safetensors").unlink()
    seen = []
    assert torch.equal(run(tmp_path, seen=seen.extend)[:], expected(23))
    assert seen == list(range(6, 12))


def nudged():
    model = linear()
    model.weight.data[0, 3] += 2**-23
    return model


@pytest.mark.parametrize("is_complete", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sketching": {"seed": 6}}, "seed is 5, not 6"),
        ({"sketching": {"proj_dim": 8, "c": 2}}, "proj_dim is 4, not 8; c is 1, not 2"),
        ({"sketching": {"method": "grass"}}, "method is 'exact', not 'grass'"),
        ({"sketching": {"per_layer": True}}, "per_layer is False, not True"),
        ({"samples": 24}, "length is 23, not 24"),
        ({"dtype": torch.float16}, "dtype is 'float32', not 'float16'"),
        ({"bits": 2}, "bits is None, not 2"),
        ({"model": nudged()}, "the weights differ in weight"),
        ({"model": nn.Linear(jobs.WIDTH, 1)}, r"parameter 1 is absent, not \['bias', \[1\]\]"),
    ],
)
def test_another_job_is_refused(tmp_path, is_complete, change, message):
    (run if is_complete else interrupt)(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(tmp_path, **change)
    assert contents(tmp_path) == before


def test_frozen_weights_buffers_and_the_optimizer_count(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(jobs.WIDTH).requires_grad_(False), linear()).eval()
    adam = torch.optim.Adam(model.parameters(), lr=0)
    model(jobs.inputs(2)).sum().backward()
    adam.step()
    job = {"model": model, "sketching": {"optimizer": adam}}
    run(tmp_path, **job)
    with pytest.raises(ValueError, match="only one has an optimizer"):
        run(tmp_path, model=model)
    for tensor, message in [
        (model[0].weight, "weights differ in 0.weight"),
        (model[0].running_mean, "weights differ in 0.running_mean"),
        (adam.state[model[1].weight]["exp_avg"], "optimizer's state differs"),
    ]:
        tensor.neg_()
        with pytest.raises(ValueError, match=message):
            run(tmp_path, **job)
        tensor.neg_()
    assert len(run(tmp_path, seen=pytest.fail, **job)) == 23


def test_checksums_see_every_change_and_no_layout(device, dtype):
    x = torch.randn(3, 200_001).to(dtype)
    same = [x.to(device), x.T.contiguous().T.to(device)]
    same.append(torch.cat([x.new_zeros(1), x.flatten()]).to(device)[1:].view_as(x))
    assert {checksums.checksum(each) for each in same} == {checksums.checksum(x)}
    last = x.clone()
    last[-1, -1] *= 2
    others = [
        x,
        -x,
        x.flip(0),
        x.roll(2, 1),
        x.view(-1),
        last,
        x[:0],
        x[0, 0],
        x[0, :9].to_sparse(),
        TwoTensor(x, x),
        TwoTensor(x, last),
    ]
    assert len({checksums.checksum(each.to(device)) for each in others}) == len(others)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("notes.txt", "holds notes.txt"),
        ("manifest.json", "manifest.json is not the manifest of a sketch store"),
        ("000000000000-000000000005.safetensors", "and no manifest.json"),
    ],
)
def test_a_folder_with_something_else_is_refused(tmp_path, name, message):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=message):
        run(tmp_path)
    with pytest.raises(ValueError, match="must be a folder"):
        run(tmp_path / name)
    assert contents(tmp_path) == {name: b"{}"}


def test_the_range_of_float16(tmp_path):
    rows = torch.ones(6, 4)
    rows[4, 2] = -7e4
    with pytest.raises(OverflowError, match=r"sample 4 reaches 7e\+04, but float16 ends at"):
        jobs.store_of(tmp_path / "large", rows, torch.float16)
    assert 4 not in rows_on_disk(tmp_path / "large")
    rows[4, 2] = 65_510  # rounds to the largest number
    assert jobs.store_of(tmp_path / "edge", rows, torch.float16)[4][2] == 65_504
    rows[3] = 1e-7
    with pytest.raises(OverflowError, match=r"sample 3 underflows: .* float16 would lose 19%"):
        jobs.store_of(tmp_path / "small", rows, torch.float16)
    assert 3 not in rows_on_disk(tmp_path / "small")
    rows[3] = 1e-5  # which keeps two digits
    rows[2] = 0
    assert torch.equal(jobs.store_of(tmp_path / "kept", rows, torch.float16)[:], rows.half())


def test_a_row_that_is_tiny_but_for_one_number(tmp_path):
    rows = torch.full((2, 4096), 2.9e-8)
    rows[:, 0] = torch.tensor([1, 7e-5])
    with pytest.raises(OverflowError, match="sample 1 underflows"):
        jobs.store_of(tmp_path, rows, torch.float16)


def test_a_vanishing_gradient_stops_no_wider_store(tmp_path):
    with pytest.warns(UserWarning, match="sample 0 is so small that bfloat16 loses"):
        assert len(jobs.store_of(tmp_path, torch.full((1, 4), 1e-42), torch.bfloat16)) == 1


def test_one_layer_that_is_too_small_for_float16(tmp_path):
    rows = {"a": torch.ones(3, 4), "b": torch.zeros(3, 4)}
    rows["b"][2] = 1e-8
    with pytest.raises(OverflowError, match="sample 2 underflows in the layer 'b'"):
        jobs.store_of(tmp_path, rows, torch.float16)


def test_an_infinite_gradient_does_not_stop_a_float16_store(tmp_path):
    rows = torch.ones(3, 4)
    rows[1, 2] = torch.inf
    with pytest.warns(UserWarning, match="sample 1 holds a NaN or an infinity"):
        store = jobs.store_of(tmp_path, rows, torch.float16)
    assert store[:].isfinite().all(1).tolist() == [True, False, True]


class Stream(IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(jobs.inputs(3))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dataset": iter([])}, TypeError, "must have a length"),
        ({"dataset": Stream()}, TypeError, "but is a Stream"),
        ({"dataset": []}, ValueError, "length of dataset must be at least 1"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"num_workers": -1}, ValueError, "num_workers must be at least 0"),
        ({"dtype": torch.float64}, TypeError, "but is torch.float64"),
        ({"bits": 8}, ValueError, "bits must be 1, 2, 4 or None"),
        ({"bits": 1, "dtype": torch.float16}, ValueError, "bits or dtype"),
        ({"max_tokens": 9}, ValueError, "max_tokens needs lengths"),
        ({"lengths": [1, 2]}, ValueError, r"must be 5 integers.* but is \[2\]"),
        ({"lengths": [1.5] * 5}, ValueError, "of float64"),
        ({"lengths": [1, -2, 3, 4, 5]}, ValueError, "that of sample 1"),
        ({"lengths": [1, 2, 9, 4, 5], "max_tokens": 8}, ValueError, "sample 2 has 9"),
        ({"path": "s3://bucket/x"}, ValueError, "is a URL"),
        ({"path": Path("gs://bucket/x")}, ValueError, "is a URL"),
        ({"sketcher": None}, TypeError, "must be a GradientSketcher"),
        (
            {"collate_fn": lambda x: torch.stack(x[1:])},
            ValueError,
            "must give 3 sketches, but gave 2",
        ),
    ],
)
def test_bad_arguments(tmp_path, change, error, message):
    model = linear()
    job = {
        "dataset": jobs.inputs(5),
        "loss": lambda x: model(x)[:, 0],
        "path": tmp_path,
        "batch_size": 3,
    }
    with GradientSketcher(model, 4, seed=0) as sketcher, pytest.raises(error, match=message):
        sketch_to_store(**{"sketcher": sketcher, **job, **change})
    assert not rows_on_disk(tmp_path)
