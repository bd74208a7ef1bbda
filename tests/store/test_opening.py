"""Opening stores that are damaged or have been moved."""

import json
import os
import re
import shutil

import jobs
import pytest
import safetensors.torch
import torch
from jobs import contents, run

from sjlt.attribution import SketchStore
from sjlt.attribution._store import manifest, writer

SHARD, NEXT = "000000000005-000000000010.safetensors", "000000000010-000000000015.safetensors"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 5 * jobs.K * 4)
    run(tmp_path / "store")
    return tmp_path / "store"


def from_another_store(path):
    shutil.copy(run(path.parent.parent / "other").path / path.name, path)


def as_a_link(path):
    path.symlink_to(path.rename(path.parent.parent / "outside"))


def as_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is truncated"),
        (lambda path: os.truncate(path, 20), "is truncated"),
        (lambda path: os.truncate(path, 0), "is truncated"),
        (lambda path: os.truncate(path, 1000), "is too long"),
        (from_another_store, "is damaged, or belongs to another store"),
        (lambda path: shutil.copy(path.with_name(NEXT), path), ".* or to other rows"),
        (lambda path: torch.save(torch.ones(5, 1, 4), path), "is damaged"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(5)}, path), "is damaged"),
        (as_a_link, "must be a regular file"),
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
    texts = [json.dumps(each).encode() for each in changed]
    for text in [*texts, b"", path.read_bytes()[:-9], b"\x80\x04K\x01.", b"[" * 10**5]:
        path.write_bytes(text)
        with pytest.raises(ValueError, match=re.escape(str(path))):
            SketchStore(folder)


def test_a_manifest_that_cannot_be_read(folder):
    path = folder / "manifest.json"
    path.write_text(json.dumps({"kind": "sjlt sketch store", "format": 2}))
    before = contents(folder)
    for use in (SketchStore, run):
        with pytest.raises(ValueError, match=r"manifest\.json has format 2, .* install a newer"):
            use(folder)
    assert contents(folder) == before
    os.truncate(path, manifest.MAX_BYTES + 1)
    with pytest.raises(ValueError, match=r"manifest\.json must have at most"):
        SketchStore(folder)
    as_a_link(path)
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


def test_it_shows_the_settings_that_queries_need(folder):
    shown = repr(SketchStore(folder))
    assert f"proj_dim={jobs.K}, c=1, seed={jobs.SEED}, method='exact'" in shown
