"""Opening stores that are damaged or have been moved."""

import dataclasses
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import jobs
import pytest
import safetensors.torch
import torch
from jobs import contents, run

from sjlt.attribution import SketchStore, scores, self_scores
from sjlt.attribution._store import manifest, writer

SHARD, NEXT = "000000000005-000000000010.safetensors", "000000000010-000000000015.safetensors"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 5 * jobs.K * 4)
    run(tmp_path / "store", batch_size=5)
    return tmp_path / "store"


def from_another_store(path):
    shutil.copy(run(path.parent.parent / "other", batch_size=5).path / path.name, path)


def as_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
        (lambda path: os.truncate(path, 20), "is truncated"),
        (lambda path: os.truncate(path, 0), "is truncated"),
        (lambda path: os.truncate(path, 2000), "is too long"),
        (from_another_store, "is damaged, or belongs to another store"),
        (lambda path: shutil.copy(path.with_name(NEXT), path), ".* or to other rows"),
        (lambda path: torch.save(torch.ones(5, 1, 4), path), "is damaged"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(5)}, path), "is damaged"),
        (as_a_pipe, "must be a regular file"),
        (lambda path: (path.unlink(), path.mkdir()), "must be a regular file"),
    ],
)
def test_a_bad_shard_is_named(folder, damage, message):
    opened = SketchStore(folder)
    damage(folder / SHARD)
    for use in (SketchStore, run, lambda _: opened[7], lambda _: opened.search(torch.ones(1, 4))):
        with pytest.raises(ValueError, match=f"{SHARD} {message}"):
            use(folder)


def test_what_is_missing_is_named(folder):
    (folder / SHARD).unlink()
    with pytest.raises(FileNotFoundError, match=f"{SHARD} is missing"):
        SketchStore(folder)
    for path in (folder / "absent", folder / NEXT, folder.parent):
        with pytest.raises(FileNotFoundError, match=r"manifest\.json is missing"):
            SketchStore(path)


def test_each_field_of_the_manifest_is_checked(folder):
    path = folder / "manifest.json"
    fields = json.loads(path.read_text())
    changed = [fields | {key: value} for key in fields for value in (True, -1, 1.5, [], [1])]
    changed += [{key: fields[key] for key in fields if key != absent} for absent in fields]
    shards = [["../outside"], [[0, 5]], [[5, 10], [0, 5]], [[0, 24]], [[0, 5, 1]], [["0", "23"]]]
    changed += [fields | {"shards": each} for each in shards]
    changed += [fields | {"samples": 10**11}, fields | {"layers": ["a", "a"]}, [fields]]
    changed += [fields | {"settings": fields["settings"] | {"seed": 4}}, fields | {"format": 1}]
    texts = [json.dumps(each).encode() for each in changed]
    for text in [*texts, b"", path.read_bytes()[:-9], b"\x80\x04K\x01.", b"[" * 10**5]:
        path.write_bytes(text)
        with pytest.raises(ValueError, match=re.escape(str(path))):
            SketchStore(folder)


@pytest.mark.parametrize("factors", [[], [1.0, 2.0], [0], [-1.0], [float("inf")], ["1"], [True], 2])
def test_factors_must_fit_the_parameters(folder, factors):
    found = manifest.Manifest.read(folder)
    dataclasses.replace(found, settings=found.settings | {"factors": factors}).write(folder)
    with pytest.raises(ValueError, match="its 'factors' are not valid"):
        SketchStore(folder)


def test_a_manifest_that_cannot_be_read(folder):
    path = folder / "manifest.json"
    path.write_text(json.dumps({"kind": "sjlt sketch store", "format": 4}))
    before = contents(folder)
    for use in (SketchStore, run):
        with pytest.raises(ValueError, match=r"manifest\.json has format 4, .* install a newer"):
            use(folder)
    assert contents(folder) == before
    os.truncate(path, manifest.MAX_BYTES + 1)
    with pytest.raises(ValueError, match=r"manifest\.json must have at most"):
        SketchStore(folder)
    as_a_pipe(path)
    with pytest.raises(ValueError, match=r"manifest\.json must be a regular file"):
        SketchStore(folder)


def test_a_store_may_be_moved_linked_to_and_annotated(folder, monkeypatch):
    moved = folder.rename(folder.with_name("moved"))
    (moved / "README.md").write_text("notes")
    folder.symlink_to(moved)
    monkeypatch.chdir(folder.parent)
    store = SketchStore("store")
    monkeypatch.chdir(moved)
    assert torch.equal(store[:], jobs.expected(23))


def test_it_shows_all_settings(folder):
    shown = repr(SketchStore(folder))
    assert f"rows=23, proj_dim={jobs.K}, c=1, seed={jobs.SEED}, method='exact'" in shown
    assert "dtype='float32', bits=None, optimizer=None" in shown
    steps = SketchStore(Path(__file__).parents[1] / "store_format1" / "steps")
    assert "dtype='float16', bits=None, optimizer='Adam" in str(steps)


@pytest.mark.parametrize("options", [{}, {"bits": 2}])
def test_no_flipped_bit_changes_a_result(tmp_path, options):
    rows = run(tmp_path, 3, **options)[:]
    for path in (each for each in tmp_path.iterdir() if each.stat().st_size):
        data, caught = path.read_bytes(), 0
        for place in range(len(data)):
            path.write_bytes(
                data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :]
            )
            try:
                store = SketchStore(tmp_path)
                assert torch.equal(store[:], rows)
                assert torch.equal(store[1], rows[1])
            except ValueError as error:
                assert path.name in str(error)
                caught += 1
        # No read of rows needs the records, of 88 bytes a row.
        assert caught >= len(data) - 3 * 88
        path.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-40] + bytes(40), lambda data: data[:-1] + b"1"]
)
def test_every_kind_of_read_finds_damage(folder, device, damage):
    store, queries = SketchStore(folder), torch.ones(1, 4, device=device)
    (folder / SHARD).write_bytes(damage((folder / SHARD).read_bytes()))
    assert torch.equal(store[:5], jobs.expected(5))
    for use in (
        lambda: store[9],
        lambda: store[::3],
        lambda: store.search(queries),
        lambda: store.search(queries, rows=[2, 9]),
        lambda: scores(queries, store),
        lambda: scores(store, queries),
        lambda: scores(queries, queries, "influence", curvature=store),
        lambda: self_scores(store, device=device),
    ):
        with pytest.raises(ValueError, match=f"{SHARD} is damaged"):
            use()


def test_damaged_records_are_not_taken_for_other_samples(folder):
    data = bytearray((folder / SHARD).read_bytes())
    data[8 + int.from_bytes(data[:8], "little")] ^= 1
    (folder / SHARD).write_bytes(data)
    with pytest.raises(ValueError, match=f"{SHARD} is damaged"):
        run(folder)


def test_files_that_are_links_are_read_and_never_written(folder):
    blobs = folder.rename(folder.with_name("blobs"))
    (blobs / ".sjlt-lock").write_text("kept")
    before = contents(blobs)
    folder.mkdir()
    for name in before:
        (folder / name).symlink_to(blobs / name)
    assert torch.equal(SketchStore(folder)[:], jobs.expected(23))
    (folder / NEXT).unlink()
    assert torch.equal(run(folder)[:], jobs.expected(23))
    assert contents(blobs) == before


def test_a_system_with_no_affinity(folder, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    store = run(folder, num_workers=1)
    assert store.search(jobs.expected(23)[7], 1)[1].tolist() == [7]


def test_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    run("~/x")
    assert [each.name for each in tmp_path.iterdir()] == ["home"]
    assert len(SketchStore("~/x")) == 23
    with pytest.raises(ValueError, match="is a URL"):
        SketchStore("s3://bucket/x")


def test_a_store_is_pickled_as_its_path(folder):
    assert torch.equal(pickle.loads(pickle.dumps(SketchStore(folder)))[:], jobs.expected(23))


@pytest.mark.parametrize("form", ["one", "held", "several"])
def test_a_pickle_of_a_store_that_was_written_anew(folder, form):
    first = run(folder.with_name("first")).path
    store = SketchStore([first, folder] if form == "several" else folder)
    rows = store[:]
    pickled = pickle.dumps(store.to("cpu") if form == "held" else store)
    (folder / SHARD).unlink()
    run(folder)
    assert torch.equal(pickle.loads(pickled)[:], rows)
    shutil.rmtree(folder)
    run(folder)
    with pytest.raises(ValueError, match=f"{folder} was written anew after this store was pickled"):
        pickle.loads(pickled)


def test_a_store_that_release_0_4_pickled(monkeypatch):
    """The release wrote these bytes, for a store whose path was set to a relative one."""
    pickled = (
        b"ccopy_reg\n_reconstructor\np0\n(csjlt.attribution._scores\nSketchStore\np1\n"
        b"c__builtin__\nobject\np2\nNtp3\nRp4\n(dp5\nVpath\np6\ncpathlib\nPosixPath\np7\n"
        b"(Vwhole\np8\ntp9\nRp10\nsb."
    )
    monkeypatch.chdir(Path(__file__).parents[1] / "store_format1")
    store = pickle.loads(pickled)
    assert type(store) is SketchStore
    assert torch.equal(store[:], SketchStore("whole")[:])


@pytest.mark.parametrize("bits", [None, 4])
def test_several_folders_as_one(tmp_path, device, bits):
    parts = [jobs.store_of(tmp_path / str(n), torch.randn(n, 16), bits=bits) for n in (30, 1, 12)]
    store, rows = SketchStore([each.path for each in parts]), torch.cat([x[:] for x in parts])
    assert len(store) == 43
    for index in (slice(None), slice(28, 33), [42, 0, 30]):
        torch.testing.assert_close(store[index], rows[index])
    queries = torch.randn(3, 16, device=device)
    # A packed row keeps its norm from before rounding, which its values lack.
    cosines = torch.cat([scores(queries, each, "cosine") for each in parts], 1)
    influence = scores(queries, rows, "influence")
    for kind, wanted in (("cosine", cosines), ("influence", influence)):
        found = scores(queries, store, kind)
        # An H of packed rows allows for their noise, which is 1.2% of their energy in 4 bits.
        share = 0.012 if bits and kind == "influence" else 1e-5
        assert (found - wanted).norm() <= share * wanted.norm()
        torch.testing.assert_close(store.search(queries, 7, kind), tuple(found.topk(7)))


def test_folders_that_differ_are_not_one_store(folder):
    other = jobs.linear()
    other.weight.data += 1
    for message, change in [
        ("seed is 1, not 5", {"sketching": {"seed": 1}}),
        ("the weights differ", {"model": other}),
        ("bits is 1, not None", {"bits": 1}),
    ]:
        with pytest.raises(ValueError, match=f"cannot be one store. There, {message}"):
            SketchStore([folder, run(folder.with_name(message), **change).path])
    with pytest.raises(ValueError, match="at least one folder"):
        SketchStore([])
    old = Path(__file__).parents[1] / "store_format1" / "whole"
    assert torch.equal(SketchStore([old, folder])[:], jobs.expected(23).repeat(2, 1))
