"""Batches of samples of like length."""

import hypothesis
import jobs
import pytest
import torch
from hypothesis import strategies as st

from sjlt.attribution._job.batching import Batching
from sjlt.attribution._store import writer


@hypothesis.given(
    lengths=st.lists(st.integers(0, 50), min_size=1, max_size=300),
    size=st.integers(1, 9),
    max_tokens=st.none() | st.integers(50, 200),
    processes=st.integers(1, 3),
    gap=st.integers(0, 20),
)
@hypothesis.settings(max_examples=60)
def test_each_missing_row_is_in_one_small_batch(lengths, size, max_tokens, processes, gap):
    gaps = [each for each in (range(len(lengths))[:gap], range(2 * gap, len(lengths))) if each]
    batching, seen = Batching(len(lengths), size, lengths, max_tokens), []
    for share in batching.shares(gaps, processes):
        for window, rows in batching.batches(share):
            own = [max(1, lengths[row]) for row in rows]
            assert set(rows) <= set(window) and len(rows) <= size
            assert len(own) * max(own) <= min(max_tokens or 10**9, 1.1 * sum(own))
            seen += rows
    assert sorted(seen) == [row for each in gaps for row in each]


def test_batches_stay_full():
    lengths = torch.randint(50, 501, (20_000,))
    batches = list(Batching(20_000, 1000, lengths, 8192).batches([range(20_000)]))
    assert len(batches) < 1.2 * lengths.sum() / 8192


def test_rows_keep_their_places_across_a_failure(tmp_path, device, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 100)
    lengths, seen = torch.randint(5, 51, (400,)), []
    options = {"lengths": lengths, "max_tokens": 120, "model": jobs.linear(device)}
    with pytest.raises(ZeroDivisionError):
        jobs.run(tmp_path, 400, 8, lambda rows: 1 / (350 not in rows), **options)
    done = jobs.rows_on_disk(tmp_path)
    assert 0 < len(done) < 350
    assert torch.equal(jobs.run(tmp_path, 400, 8, seen.append, **options)[:], jobs.expected(400))
    assert sorted(done + [row for rows in seen for row in rows]) == list(range(400))
    assert all(len(rows) * lengths[rows].max() <= 120 for rows in seen)
