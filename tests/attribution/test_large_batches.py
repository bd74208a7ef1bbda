"""Batches of many samples with one token each, whose sketches are large."""

import pytest
import torch
import truth
from support import integers
from torch import nn
from torch.profiler import ProfilerActivity, profile
from truth import assert_rows_close, collected, expected_sketch, one_at_a_time, path, sketched

from sjlt.attribution import GradientSketcher, _host_rows, sketch_dataset


@pytest.mark.parametrize("way", [sketched, collected])
@pytest.mark.parametrize("method", ["exact", "twosided"])
def test_unformed_products_give_each_method_its_sketch(device, method, way, monkeypatch):
    monkeypatch.setattr(truth, "K", 1024)
    model = nn.Sequential(nn.Linear(530, 200), nn.Tanh(), nn.Linear(200, 100)).to(device)
    x = torch.randn(8, 2, 530, device=device)

    def losses(x):
        return model(x).square().sum((1, 2))

    with path(), profile(activities=[ProfilerActivity.CPU]) as profiler:
        result = way(model, losses, x, method=method)
    expected = expected_sketch(model, one_at_a_time(model, losses, x), method)
    assert_rows_close(result, expected, torch.float32)
    operations = {event.name for event in profiler.events()}
    assert "aten::mm" in operations
    assert "aten::bmm" not in operations


def test_large_results_arrive_whole_and_in_order(device):
    model = nn.Sequential(nn.Linear(20, 30), nn.Linear(30, 5)).to(device)
    batches = torch.randn(150, 20, device=device).split(65)

    def losses(x):
        return model(x).square().sum(1)

    with GradientSketcher(model, 2**16, seed=0, method="exact", audit="never") as sketcher:
        each = [sketch_dataset(sketcher, [batch], losses, progress=False) for batch in batches]
        assert each[0].nbytes >= _host_rows.MIN_BACKGROUND_BYTES
        for given in (batches, iter(batches)):
            result = sketch_dataset(sketcher, given, losses, progress=False)
            assert result.equal(torch.cat(each))
            assert result.untyped_storage().nbytes() == result.nbytes  # torch.save writes it all


@pytest.mark.parametrize("expected_pieces", [1, 5, 9])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rows_that_threads_copy(expected_pieces, dtype, monkeypatch):
    monkeypatch.setattr(_host_rows, "MIN_BACKGROUND_BYTES", 100)
    pieces = [integers(2, samples, 7, dtype=dtype) for samples in (0, 4, 1, 30, 3)]
    with _host_rows.HostRows(expected_pieces, in_background=True) as rows:
        for piece in pieces:
            rows.append(piece)
    result = torch.stack(rows.result())
    assert result.dtype == dtype
    assert result.equal(torch.cat(pieces, 1))


def test_an_error_in_such_a_thread_is_raised():
    with _host_rows.HostRows(2, in_background=True) as rows:
        rows.append(torch.zeros(1, 1, 2**21))
        rows.append(torch.zeros(1, 1, 2**21 + 1))
    with pytest.raises(RuntimeError, match="must match the size"):
        rows.result()
