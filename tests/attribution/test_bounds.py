"""A part of a batch may not suit the loss's indices, which must never reach a GPU's kernels."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from truth import LearntPower, assert_rows_close, entry_by_entry, expected_sketch, sketched

from sjlt.attribution._sketching.bounds import CheckedIndices

# Each takes a (3, 3) tensor and two indices, and has the least index that it allows.
OPERATIONS = {
    "rows": (lambda x, index: x[index], -3),
    "columns": (lambda x, index: x[:, index], -3),
    "after a mask": (lambda x, index: x[None, :2][x[None, :2, 0] > -1, index], -3),
    "assigned": (lambda x, index: x.clone().__setitem__(index, x[:2]), -3),
    "filled": (lambda x, index: x.index_fill(1, index, 0), -3),
    "selected": (lambda x, index: x.index_select(-1, index), 0),
    "added": (lambda x, index: x.index_add(0, index, x[:2]), 0),
    "gathered": (lambda x, index: x.gather(1, index[None]), 0),
    "scattered": (lambda x, index: x.scatter_add(1, index[None], x), 0),
    "taken": (lambda x, index: x[0].take(index), -3),
    "looked up": (lambda x, index: functional.embedding(index, x), 0),
    "labels": (lambda x, index: functional.cross_entropy(x[:2], index), 0),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_index_is_checked_first(device, name):
    operation, least = OPERATIONS[name]
    x = torch.rand(3, 3, device=device)
    with CheckedIndices():
        operation(x, torch.tensor([least, 2], device=device))
        for wrong in (least - 1, 3):
            with pytest.raises(IndexError, match="lies outside"):
                operation(x, torch.tensor([0, wrong], device=device))


def test_ignored_labels_pass(device):
    logits, labels = torch.rand(2, 3, device=device), torch.tensor([-100, 1], device=device)
    with CheckedIndices():
        assert functional.cross_entropy(logits, labels, reduction="none")[0] == 0


@pytest.mark.filterwarnings("ignore:taking the slow path")
def test_the_slow_path_with_labels_that_name_other_samples(device):
    model = nn.Sequential(nn.Linear(4, 4), LearntPower()).to(device, torch.float64)

    def loss(batch):
        features = model(batch[0])
        return functional.cross_entropy(features @ features.T, batch[1], reduction="none")

    batch = (
        torch.randn(3, 4, dtype=torch.float64, device=device),
        torch.tensor([2, 0, 1], device=device),
    )
    expected = expected_sketch(model, entry_by_entry(model, loss, batch))
    assert_rows_close(sketched(model, loss, batch), expected)
