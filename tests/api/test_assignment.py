"""After an attribute is assigned, every use of the module and its saved state agree."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import Matrix
from support import make, normal
from torch.testing import assert_close

from sjlt import FactGraSSProjection, GraSSProjection, SJLTProjection, _core

D, K, C = 40, 12, 3


def assert_is(proj, dense):
    x, y = (normal(2, n, dtype=torch.float64, device=proj.device) for n in dense.shape[::-1])
    fresh = SJLTProjection(*dense.shape[::-1], proj.c, device=proj.device)
    fresh.load_state_dict(proj.state_dict())
    for each in (proj, fresh, copy.deepcopy(proj).to("cpu").to(proj.device)):
        for form_of_x in (x, x.to_sparse_csr(), x.split(7, 1)):
            assert_close(each(form_of_x), x @ dense.T)
        assert_close(each(x.to_sparse(), layout=torch.sparse_csr).to_dense(), x @ dense.T)
        assert_close(each.transpose(y), y @ dense)
        assert_close(each.to_dense(torch.float64), dense)
        assert_close(each.to_sparse(torch.float64).to_dense(), dense)


@pytest.mark.parametrize("name", ["original_dim", "proj_dim", "c"])
def test_the_sizes_of_a_seeded_module(device, name):
    proj = SJLTProjection(D, K, C, device=device, seed=5)
    setattr(proj, name, 9)
    sizes = {"original_dim": D, "proj_dim": K, "c": C} | {name: 9}
    assert_is(proj, Matrix.seeded(*sizes.values(), 5).dense(device))


@pytest.mark.parametrize("factor", [1, -0.3, 0])
def test_the_normalization_factor(device, form, factor):
    proj, matrix = make(form, D, K, C, device)
    usual = copy.deepcopy(proj.state_dict())
    proj.normalization_factor = factor
    assert_is(proj, matrix.dense(device) * C**0.5 * factor)
    assert proj(normal(2, D, dtype=torch.bfloat16)).dtype == torch.bfloat16
    proj.load_state_dict(usual)
    assert_is(proj, matrix.dense(device))


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("c", K + 1, ValueError, "c must be at most proj_dim"),
        ("c", 2, ValueError, r"tables of shape \[40, 3\] define the matrix"),
        ("proj_dim", 4, IndexError, r"rand_indices must lie in \[0, 4\)"),
        ("normalization_factor", "1", TypeError, "must be a number"),
        ("normalization_factor", torch.inf, ValueError, "must be finite"),
    ],
)
def test_a_refused_value_changes_nothing(device, name, value, error, message):
    proj, matrix = make("tables", D, K, C, device)
    with pytest.raises(error, match=message):
        setattr(proj, name, value)
    assert_is(proj, matrix.dense(device))


def test_grass(device):
    options = {"rescale": True, "device": device, "seed": 1}
    grass, mask = GraSSProjection(D, K, mask=20, **options), torch.tensor([3, 1, 30])
    grass.mask, grass.proj_dim, grass.projection.c = mask, 5, 2
    grass.projection.normalization_factor = 1
    fresh = GraSSProjection(D, 5, 2, mask=3, **options)
    fresh.load_state_dict(grass.state_dict())
    x = normal(2, D, dtype=torch.float64, device=device)
    expected = x[:, mask] @ Matrix.seeded(3, 5, 2, 1).dense(device).T * (2 * D / 3) ** 0.5
    for each in (grass, fresh):
        assert_close(each(x), expected)
        assert_close(each(x.split(7, 1)), expected)
    with pytest.raises(ValueError, match="original_dim cannot become 50"):
        grass.original_dim = 50
    with pytest.raises(IndexError, match="mask must lie in"):
        grass.mask = torch.tensor([D])


def test_factgrass(device):
    rows, columns = torch.tensor([4, 0]), torch.tensor([1, 2, 6])
    assigned = FactGraSSProjection(7, 5, 4, rescale=True, device=device, seed=1)
    assigned.output_mask, assigned.input_mask = rows, columns
    assigned.projection.normalization_factor = 2
    inputs, grads = (normal(2, 3, n, dtype=torch.float64, device=device) for n in (7, 5))
    kept = (grads[..., rows].mT @ inputs[..., columns]).flatten(1)
    expected = kept @ Matrix.seeded(6, 4, 1, 1).dense(device).T * 2 * (35 / 6) ** 0.5
    assert_close(assigned(inputs, grads), expected)


def test_two_threads_make_the_first_writes(device, monkeypatch):
    source, matrix = make("tables", D, K, C, device)
    proj = SJLTProjection(D, K, C, device=device)
    write_tables, one_is_done, callers = _core.matrix.write_tables, threading.Event(), []

    def slow_write_tables(*arguments):
        """The first caller waits until the second has had time to finish its write."""
        callers.append(None)
        if len(callers) == 1:
            one_is_done.wait(0.1)
        return write_tables(*arguments)

    def write(name):
        getattr(proj, name).copy_(getattr(source, name))
        one_is_done.set()

    monkeypatch.setattr(_core.matrix, "write_tables", slow_write_tables)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, ["rand_indices", "rand_signs"]))
    assert_is(proj, matrix.dense(device))
