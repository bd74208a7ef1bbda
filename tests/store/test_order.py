"""The check of a `collate_fn`, on seeded batches. Whole jobs are in test_stale.py."""

import random

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence

from sjlt.attribution._job.order import THOROUGH_BATCHES, reorders


def padded(samples):
    return pad_sequence(samples, batch_first=True)


def masked(samples):
    batch = padded(samples)
    return batch * (torch.rand(batch.shape) < 0.8)


def packed(samples):
    positions = [torch.arange(len(sample)) for sample in samples]
    return torch.cat(samples)[None], torch.cat(positions)[None]


def packed_and_masked(samples):
    values, positions = packed(samples)
    return values * (torch.rand(values.shape) < 0.8), positions


def packed_sequence(samples):
    return pack_sequence(samples, enforce_sorted=False)


def two_rows_each(samples):
    return padded(samples).repeat(2, 1)


def by_length(samples):
    return sorted(samples, key=len, reverse=True)


def grouped(samples):
    lengths = [len(sample) for sample in samples]
    return sorted(samples, key=lambda sample: lengths.index(len(sample)))


def rotated(samples):
    return samples[1:] + samples[:1]


def rotated_by_half(samples):
    half = len(samples) // 2
    return samples[half:] + samples[:half]


def samples_of(lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(length, generator=generator) for length in lengths]


def seeded_batches(sizes, lengths):
    generator = random.Random(0)
    for size in sizes * 8:
        yield samples_of(generator.choices(lengths, k=size))


def is_refused(collate_fn, samples, reorder=list, batches_before=THOROUGH_BATCHES):
    def collate(chosen, draw):
        torch.default_generator.manual_seed(draw)
        return collate_fn(reorder(chosen))

    return reorders(collate, samples, collate(samples, 0), batches_before)


@pytest.mark.parametrize("collate", [padded, packed, torch.cat])
@pytest.mark.parametrize("lengths", [(2, 3, 2, 5), (4, 2, 3, 2, 4, 6)])
def test_grouping_when_the_last_sample_is_alone_in_its_group(collate, lengths):
    assert is_refused(collate, samples_of(lengths), grouped)


@pytest.mark.parametrize("collate", [padded, pad_sequence, masked, list, packed, packed_sequence])
@pytest.mark.parametrize("reorder", [rotated, rotated_by_half])
def test_rotations(collate, reorder):
    for samples in seeded_batches([2, 3, 4, 8], range(5, 12)):
        assert is_refused(collate, samples, reorder)


@pytest.mark.parametrize("collate", [masked, pack_sequence, packed_and_masked])
def test_a_stable_sort_with_many_ties(collate):
    for samples in seeded_batches([4, 8, 16], [5, 6, 7]):
        lengths = [len(sample) for sample in samples]
        is_moved = lengths != sorted(lengths, reverse=True)
        if is_moved:
            assert is_refused(collate, samples, by_length)


def test_the_first_batches_are_checked_sample_by_sample():
    """Only the positions show the order, and their first and last samples are alike."""
    assert is_refused(packed_and_masked, samples_of([5, 7, 6, 5]), rotated, batches_before=0)


@pytest.mark.parametrize(
    "collate",
    [
        padded,
        pad_sequence,
        masked,
        tuple,
        packed,
        packed_and_masked,
        packed_sequence,
        two_rows_each,
    ],
)
@pytest.mark.parametrize("batches_before", [0, THOROUGH_BATCHES])
def test_a_collate_fn_that_keeps_the_order(collate, batches_before):
    for samples in seeded_batches([2, 3, 4, 5, 8], range(1, 6)):
        assert not is_refused(collate, samples, batches_before=batches_before)


def test_a_collate_fn_that_needs_distinct_samples():
    def collate(samples):
        assert len(set(map(id, samples))) == len(samples)
        return padded(samples)

    assert not is_refused(collate, samples_of([2, 5, 3, 4]))


def test_a_pair_of_fields_is_not_taken_for_two_samples():
    def collate(samples):
        assert len(samples) > 1
        return padded(samples), torch.zeros(len(samples))

    assert not is_refused(collate, samples_of([5, 3]))


@pytest.mark.parametrize("collate", [padded, masked, packed, packed_and_masked, packed_sequence])
def test_a_long_job_takes_few_calls(collate):
    batches = list(seeded_batches([16] * 3, range(30, 60)))
    calls = []

    def counted(samples):
        calls.append(len(samples))
        return collate(samples)

    for samples in batches:
        assert not is_refused(counted, samples)
    assert len(calls) <= 4.5 * len(batches)
