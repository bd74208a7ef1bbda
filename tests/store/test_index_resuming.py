"""Each stage of an index survives an exception, a kill and a full disk, on one process or many."""

import errno
import functools
import itertools
import os
import shutil
import signal
from unittest import mock

import jobs
import pytest
import torch
from indices import SAMPLES, all_files, build, losses, network, opened, samples
from test_ranks import Net, of_all_ranks, on_ranks, sharded, texts
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from sjlt.attribution import Index
from sjlt.attribution._index import stage
from sjlt.attribution._index.folder import Folder
from sjlt.attribution._scoring import spectrum_file, spectrum_fit

QUERIES = samples(5, seed=3)
FINISHED = {"index.json", "factors.safetensors", "curvature.safetensors", "store"}


@functools.cache
def expected_scores(folder):
    return build(folder / "uninterrupted", is_sampled=True).scores(QUERIES)


def check_finished(index, tmp_path_factory):
    torch.testing.assert_close(
        index.scores(QUERIES), expected_scores(tmp_path_factory.getbasetemp())
    )
    assert {each.name for each in index.path.glob("[!.]*")} == FINISHED
    assert not list(index.path.rglob("*.partial"))


class Counted:
    """A loss that counts the samples of each stage, and may fail in one."""

    def __init__(self, model, fails_in=None, after=0):
        self.model = model
        self.seen = {"Balancing": 0, "Fitting H": 0}
        self._title = None
        self._failure = fails_in, after

    def __call__(self, batch, sample=False):
        if self._title is not None:
            if self._failure[0] == self._title and self.seen[self._title] >= self._failure[1]:
                raise KeyboardInterrupt
            self.seen[self._title] += len(batch[0])
        return losses(self.model, batch, sample)

    def build(self, path, **options):
        run = stage.Stage.run

        def noting_title(this, title, *arguments):
            self._title = title
            run(this, title, *arguments)
            self._title = None

        with mock.patch.object(stage.Stage, "run", noting_title):
            return build(path, self.model, loss=self, **{"is_sampled": True, **options})


@pytest.mark.parametrize(("title", "total"), [("Balancing", SAMPLES), ("Fitting H", 100)])
@pytest.mark.parametrize("k", [None, 5000])
def test_an_interrupted_stage_goes_on_where_it_stopped(
    tmp_path, device, monkeypatch, title, total, k
):
    monkeypatch.setattr("sjlt.attribution._index.defaults.directions", lambda k: 4)
    monkeypatch.setattr(spectrum_fit, "MIN_NEW_ROWS", 10)
    with pytest.raises(KeyboardInterrupt):
        Counted(network(device), title, after=24).build(tmp_path / "index", proj_dim=k)
    with pytest.raises(ValueError, match=r"incomplete.*Index\.build again"):
        opened(tmp_path / "index")
    loss = Counted(network(device))
    index = loss.build(tmp_path / "index", proj_dim=k)
    assert loss.seen[title] == total - 24
    whole = Counted(network(device)).build(tmp_path / "whole", proj_dim=k)
    torch.testing.assert_close(index.scores(QUERIES), whole.scores(QUERIES), rtol=1e-3, atol=1e-3)


def test_the_batch_size_may_change(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        Counted(network(), "Fitting H", after=24).build(tmp_path)
    loss = Counted(network())
    assert "curvature_rows=100" in repr(loss.build(tmp_path, batch_size=5))
    assert loss.seen == {"Balancing": 0, "Fitting H": 76}


@pytest.mark.parametrize("change", ["loss", "rows", "damage"])
def test_progress_for_other_work_is_not_used(tmp_path, change):
    with pytest.raises(KeyboardInterrupt):
        Counted(network(), "Fitting H", after=24).build(tmp_path)
    if change == "damage":
        (tmp_path / "progress.safetensors").write_bytes(b"")
    loss = Counted(network())
    options = {
        "loss": {"curvature_loss": lambda batch: 1.1 * loss(batch, sample=True)},
        "rows": {"curvature_rows": 90},
        "damage": {},
    }[change]
    loss.build(tmp_path, **options)
    assert loss.seen["Fitting H"] == options.get("curvature_rows", 100)


def test_a_second_run_writes_nothing_but_another_h(tmp_path, tmp_path_factory):
    build(tmp_path, is_sampled=True)
    before = all_files(tmp_path)
    with mock.patch.object(Folder, "lock", side_effect=PermissionError):
        index = build(tmp_path, is_sampled=True)
    check_finished(index, tmp_path_factory)
    assert all_files(tmp_path) == before

    assert "curvature_rows=40" in repr(build(tmp_path))
    changed = {name.name for name, data in all_files(tmp_path).items() if before[name] != data}
    assert changed == {"index.json", "curvature.safetensors"}
    check_finished(build(tmp_path, is_sampled=True), tmp_path_factory)

    (tmp_path / "curvature.safetensors").write_bytes(b"damaged")
    check_finished(build(tmp_path, is_sampled=True), tmp_path_factory)
    shutil.rmtree(tmp_path / "store")
    with pytest.raises(ValueError, match="incomplete"):
        opened(tmp_path)
    check_finished(build(tmp_path, is_sampled=True), tmp_path_factory)


def test_another_temperature_for_a_sure_model_gives_another_h(tmp_path):
    model = network()
    model[2].bias.data[0] = 8

    def scores_at(path, temperature):
        def sampled(batch):
            logits = model(batch[0])
            labels = torch.distributions.Categorical(logits=logits / temperature).sample()
            return losses(model, (batch[0], labels))

        options = {"curvature_loss": sampled, "curvature_rows": 1024, "batch_size": 512}
        return build(path, model, **options).scores(QUERIES)

    first = scores_at(tmp_path / "index", 1)
    expected = scores_at(tmp_path / "fresh", 2)
    assert not torch.allclose(first, expected, rtol=0.1)
    assert torch.equal(scores_at(tmp_path / "index", 2), expected)


def test_an_index_keeps_its_h_if_another_cannot_be_written(tmp_path, tmp_path_factory):
    build(tmp_path, is_sampled=True)
    with mock.patch.object(spectrum_file, "write", side_effect=OSError), pytest.raises(OSError):
        build(tmp_path)
    check_finished(opened(tmp_path), tmp_path_factory)


def test_a_deleted_store_takes_its_factors_with_it(tmp_path, tmp_path_factory):
    build(tmp_path, data=samples(seed=9))
    shutil.rmtree(tmp_path / "store")
    check_finished(build(tmp_path, is_sampled=True), tmp_path_factory)


def test_a_second_run_with_other_data_or_settings_is_refused(tmp_path):
    model = network()
    build(tmp_path, model)
    before = all_files(tmp_path)
    for options, message in [
        ({"data": samples(seed=9)}, "samples or their order have changed"),
        ({"data": samples(41)}, "length"),
        ({"loss": lambda batch: 2 * losses(model, batch)}, "sketched again"),
        ({"seed": 1}, "seed"),
        ({"proj_dim": 32}, "proj_dim"),
    ]:
        with pytest.raises(ValueError, match=message):
            build(tmp_path, model, **options)
        assert all_files(tmp_path) == before


def test_factors_of_other_weights_are_measured_again(tmp_path, tmp_path_factory):
    other = network()
    other[2].weight.data *= 10
    with (
        mock.patch("sjlt.attribution._to_store._Job.write", side_effect=OSError),
        pytest.raises(OSError),
    ):
        build(tmp_path, other)
    check_finished(build(tmp_path, is_sampled=True), tmp_path_factory)


def test_two_jobs_on_one_folder(tmp_path):
    model = network()

    def loss(batch):
        if (tmp_path / "index.json").exists():
            build(tmp_path)
        return losses(model, batch)

    with pytest.raises(RuntimeError, match="another job is writing"):
        build(tmp_path, model, loss=loss)


def fail_at_a_write(path, number, dies):
    """At that sync, of all in the job. Progress is saved for each batch."""
    writes = itertools.count()
    fsync = os.fsync

    def failing(file):
        if next(writes) == number:
            if dies:
                jobs.die()
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(file)

    with (
        mock.patch.object(stage, "SAVE_SECONDS", 0),
        mock.patch.object(stage, "WORK_PER_SAVE", 0),
        mock.patch.object(os, "fsync", failing),
    ):
        build(path, is_sampled=True)


def test_a_full_disk_at_any_write(tmp_path, tmp_path_factory):
    """Each file has a sync of its own and one of its folder, and a step of three meets both."""
    for number in range(0, 78, 3):
        path = tmp_path / str(number)
        with pytest.raises(OSError, match="No space left"):
            fail_at_a_write(path, number, dies=False)
        assert not list(path.rglob("*.partial"))
        check_finished(build(path, is_sampled=True), tmp_path_factory)


def test_a_disk_with_no_room_for_the_progress(tmp_path, tmp_path_factory):
    with (
        mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=100)),
        mock.patch.object(Folder, "write_progress", side_effect=OSError),
        pytest.warns(UserWarning, match="no room to save"),
    ):
        fail_at_a_write(tmp_path, None, dies=False)
    check_finished(opened(tmp_path), tmp_path_factory)


def test_a_kill_in_each_stage(tmp_path, tmp_path_factory):
    numbers = 0, 20, 42, 46, 60, 78, 80
    calls = [(fail_at_a_write, tmp_path / str(number), number, True) for number in numbers]
    assert set(jobs.exit_codes(*calls)) == {-signal.SIGKILL}
    left = []
    for number in numbers:
        loss = Counted(network())
        check_finished(loss.build(tmp_path / str(number)), tmp_path_factory)
        left.append(tuple(loss.seen.values()))
    assert left[1][0] < SAMPLES
    assert 0 < left[4][1] < 100
    assert left[-1] == (0, 0)


def build_together(folder, fails):
    model = DistributedDataParallel(network())
    loss = Counted(model, "Fitting H" if fails and distributed.get_rank() == 1 else None, after=16)
    if fails:
        with pytest.raises((KeyboardInterrupt, RuntimeError)):
            loss.build(folder / "index")
        return
    index = loss.build(folder / "index", batch_size=8 + 3 * distributed.get_rank())
    seen = of_all_ranks(loss.seen["Fitting H"])
    assert sum(seen) == 100 - 3 * 16
    assert min(seen) >= 16
    assert all(
        torch.equal(each, index.scores(QUERIES)) for each in of_all_ranks(index.scores(QUERIES))
    )


def test_three_processes_fail_and_two_go_on(tmp_path, tmp_path_factory):
    assert on_ranks(3, build_together, tmp_path, True) == [0] * 3
    assert on_ranks(2, build_together, tmp_path, False) == [0] * 2
    check_finished(opened(tmp_path / "index"), tmp_path_factory)


def build_sharded(folder):
    ids = texts("cpu")
    found = []
    for name, prepare in (("whole", lambda model: model), ("sharded", sharded)):
        torch.manual_seed(0)
        model = prepare(Net())
        options = {"batch_size": 2, "proj_dim": 16, "progress": False}
        index = Index.build(folder / name, model, ids, model, **options)
        found.append((index.scores(ids[:3]), torch.tensor(index.explain(ids[0], ids[1]).score)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_a_sharded_model(tmp_path):
    assert on_ranks(2, build_sharded, tmp_path) == [0] * 2
