"""Real kills, failed writes, and two jobs on one folder."""

import errno
import fcntl
import itertools
import os
import random
import resource
import shutil
import signal
import stat
import sys
import threading
import time
from pathlib import Path

import jobs
import pytest
import torch
from jobs import contents, exit_codes, expected, rows_on_disk, run

from sjlt.attribution import SketchStore
from sjlt.attribution._store import folder, writer


def check_and_resume(path, samples):
    """The shards that are there are right and are kept, and only the other rows are sketched."""
    shards = {each: each.read_bytes() for each in path.glob("*.safetensors")}
    done, seen = rows_on_disk(path), []
    if len(done) < samples:
        with pytest.raises((ValueError, FileNotFoundError), match=r"incomplete|no sketch store"):
            SketchStore(path)
    store = run(path, samples, batch_size=50, seen=seen.extend)
    assert torch.equal(store[:], expected(samples))
    assert sorted(done + seen) == list(range(samples))
    assert all(each.read_bytes() == before for each, before in shards.items())
    assert not list(path.glob("*.partial"))
    return len(done)


def die_at_a_step(path, step, bits):
    """The steps are the lines of the function that writes each file, in any thread."""
    steps = itertools.count()

    def trace(frame, event, argument):
        if frame.f_code.co_name != "write_whole":
            return None
        if event == "line" and next(steps) == step:
            jobs.die()
        return trace

    def tracing(*arguments):
        sys.settrace(trace)
        return begin(*arguments)

    jobs.with_shards_of(4)
    threading.settrace(trace)
    begin, folder.begin = folder.begin, tracing
    run(path, 6, 2, bits=bits)


def kills_at_every_step(path, bits):
    codes = []
    while 0 not in codes:
        steps = range(len(codes), len(codes) + 4)
        codes += exit_codes(*[(die_at_a_step, path / str(step), step, bits) for step in steps])
        assert set(codes) <= {0, -signal.SIGKILL}
    assert codes.index(0) > 40  # two manifests and two shards
    return [path / str(step) for step in range(len(codes))]


def test_a_kill_at_every_step_of_writing(tmp_path):
    assert {check_and_resume(path, 6) for path in kills_at_every_step(tmp_path, None)} == {0, 4, 6}


def test_a_kill_at_every_step_of_writing_bits(tmp_path):
    wanted = run(tmp_path / "whole", 6, bits=4)[:]
    for path in kills_at_every_step(tmp_path, 4):
        torch.testing.assert_close(run(path, 6, bits=4)[:], wanted)


def run_and_tell(path, batch_size, has_begun):
    jobs.with_shards_of(7)
    run(path, 3000, batch_size, seen=lambda rows: has_begun.send(None))


def test_kills_at_random_times(tmp_path):
    chance, done = random.Random(0), []
    for _ in range(8):
        reading, writing = jobs.processes.Pipe()
        with jobs.started((run_and_tell, tmp_path, chance.randint(1, 9), writing)):
            for _ in range(16):
                assert reading.poll(60)
                reading.recv()
            time.sleep(chance.random() / 100)
        assert set(done) < set(done := rows_on_disk(tmp_path))
    assert check_and_resume(tmp_path, 3000) < 3000


def run_out_of_room(path, dies):
    """The system cuts a write short, and then fails it or kills the process."""

    def seen(rows):
        if 20 in rows:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    jobs.with_shards_of(8)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if dies else signal.SIG_IGN)
    with pytest.raises(OSError, match=r"\.safetensors") as caught:
        run(path, 40, seen=seen)
    assert caught.value.errno == errno.EFBIG
    assert not list(path.glob("*.partial"))


@pytest.mark.parametrize("dies", [False, True])
def test_a_write_that_stops_half_way(tmp_path, dies):
    assert exit_codes((run_out_of_room, tmp_path, dies)) == [-signal.SIGXFSZ if dies else 0]
    assert 8 <= check_and_resume(tmp_path, 40) < 40


@pytest.mark.parametrize("failing", range(4))
def test_a_disk_that_stays_full(tmp_path, monkeypatch, failing):
    calls, fsync = itertools.count(), os.fsync

    def fsync_until_full(descriptor):
        if next(calls) >= 2 * failing:  # a file and its folder each time
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(writer, "SHARD_BYTES", 4 * jobs.K * 4)
        patch.setattr(os, "fsync", fsync_until_full)
        run(tmp_path, 8, 2)
    assert check_and_resume(tmp_path, 8) == [0, 0, 4, 8][failing]


def hold_the_folder(path, pipe):
    run(path, seen=lambda rows: 9 in rows and (pipe.send(None), pipe.recv()), num_workers=1)


def test_a_second_job_is_refused_until_the_first_is_dead(tmp_path):
    here, there = jobs.processes.Pipe()
    with jobs.started((hold_the_folder, tmp_path, there)):
        assert here.poll(60)
        before = contents(tmp_path)
        with pytest.raises(RuntimeError, match="another job is writing"):
            run(tmp_path)
        assert contents(tmp_path) == before
    check_and_resume(tmp_path, 23)  # while the first one's loader may still be alive


def race(path, barrier, seed):
    jobs.with_shards_of(2)
    barrier.wait(60)
    try:
        run(path, sketching={"seed": seed})
    except (RuntimeError, ValueError) as error:
        sys.exit(3 if "another job" in str(error) or "seed is" in str(error) else 1)


def test_jobs_that_start_together(tmp_path):
    barrier, seeds = jobs.processes.Barrier(3), [5, 6, 7]
    codes = exit_codes(*[(race, tmp_path / "shared", barrier, seed) for seed in seeds])
    assert sorted(codes) == [0, 3, 3]
    alone = run(tmp_path / "alone", sketching={"seed": seeds[codes.index(0)]})
    assert torch.equal(SketchStore(tmp_path / "shared")[:], alone[:])


def test_shards_from_a_process_that_outlived_its_job(tmp_path, monkeypatch):
    """It holds no lock, so it may write rows that the next job writes too."""
    first, second = tmp_path / "first", tmp_path / "second"
    with pytest.raises(ZeroDivisionError):
        run(first, seen=lambda rows: 1 / 0)
    shutil.copytree(first, second)
    for path, rows in ((first, 5), (second, 7)):
        monkeypatch.setattr(writer, "SHARD_BYTES", rows * jobs.K * 4)
        run(path, batch_size=1)
    (first / "000000000010-000000000015.safetensors").unlink()
    shutil.copy(second / "000000000007-000000000014.safetensors", first)
    seen = []
    assert torch.equal(run(first, seen=seen.extend)[:], expected(23))
    assert seen == [14]


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_file_system_with_no_flock(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    with pytest.raises(OSError, match=r"cannot lock .*\.sjlt-lock, which needs writing and flock"):
        run(tmp_path / "refused")
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / ".sjlt-lock").write_text("12345\nanother-node\n")
    try:  # versions of filelock differ in whether they break another node's lock
        assert torch.equal(run(tmp_path / "store")[:], expected(23))
    except (RuntimeError, OSError) as error:
        assert "flock" in str(error) and ".sjlt-lock" in str(error)


def test_a_file_system_with_no_rename(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "replace", failing(errno.ENOSYS))
    with pytest.raises(OSError, match="a call of rename"):
        run(tmp_path)
    assert set(contents(tmp_path)) <= {".sjlt-lock"}


def test_a_file_system_that_syncs_no_folders(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            failing(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", fsync)
    assert torch.equal(run(tmp_path)[:], expected(23))
