"""The tables of the 0.1 interface: every way of writing them reaches the next call."""

import copy
import subprocess
import sys

import pytest
import torch
from reference import Matrix, seeded_tables
from support import make, needs_cuda, normal

from sjlt import _C, SJLTProjection


def assert_applies(proj, matrix):
    x = normal(5, matrix.d, device=proj.device)
    y = proj(x)
    matrix.project(x).check(y)
    matrix.transpose(y).check(proj.transpose(y))
    torch.testing.assert_close(proj.to_dense(torch.float64), matrix.dense(proj.device))
    torch.testing.assert_close(proj.to_sparse().to_dense(), matrix.dense(proj.device).float())


def test_tables_appear_on_request_and_hold_the_seeded_matrix(device):
    proj, matrix = make("seeded", 300, 20, 3, device)
    assert_applies(proj, matrix)
    repr(proj), proj.state_dict(), dir(proj), proj.to(device)
    assert "form=seeded, seed=7" in repr(proj)

    indices, signs = seeded_tables(300, 20, 3, 7)
    torch.testing.assert_close(proj.rand_signs, signs.to(device))
    torch.testing.assert_close(proj.rand_indices, indices.to(device))
    assert "form=tables" in repr(proj)
    assert proj.seed is None
    assert_applies(proj, matrix)


WRITES = {
    "copy_": lambda proj, name, table: getattr(proj, name).copy_(table),
    "indexing": lambda proj, name, table: getattr(proj, name).__setitem__(slice(None), table),
    "data.copy_": lambda proj, name, table: getattr(proj, name).data.copy_(table),
    "data =": lambda proj, name, table: setattr(getattr(proj, name), "data", table),
    "data = int32": lambda proj, name, table: setattr(getattr(proj, name), "data", table.int()),
    "assignment": setattr,
    "from the CPU": lambda proj, name, table: setattr(proj, name, table.cpu().short()),
    "a view": lambda proj, name, table: setattr(proj, name, table.T.contiguous().T),
    "register_buffer": lambda proj, name, table: proj.register_buffer(name, table),
}


@pytest.mark.parametrize("write", WRITES)
def test_writes_reach_the_next_call(device, write):
    proj = SJLTProjection(300, 20, 3, device=device)
    for seed in (1, 2):
        source, matrix = make("tables", 300, 20, 3, device, seed)
        for name in ("rand_indices", "rand_signs"):
            WRITES[write](proj, name, getattr(source, name))
        assert_applies(proj, matrix)


def test_assigning_one_table_keeps_the_other(device):
    proj, _ = make("seeded", 300, 20, 3, device)
    proj.rand_signs = torch.ones(300, 3)
    assert_applies(proj, Matrix(seeded_tables(300, 20, 3, 7)[0], torch.ones(300, 3), 20))


def test_tables_first_read_in_inference_mode_can_be_written(device):
    proj = SJLTProjection(30, 4, device=device)
    with torch.inference_mode():
        assert proj.rand_indices.shape == (30, 1)
    proj.rand_indices.zero_()
    assert not proj(normal(2, 30))[:, 1:].any()


def test_tables_first_read_under_a_tracer(device):
    class Reader(torch.nn.Sequential):
        def forward(self, x):
            return self[0](x).sum() * self[0].rand_indices.shape[1]

    proj, matrix = make("seeded", 300, 20, 3, device)
    x = normal(2, 300, device=device)
    with pytest.raises(RuntimeError, match="before compiling"):
        torch.export.export(Reader(proj), (x,), strict=False)
    torch.func.grad(Reader(proj))(x)
    assert_applies(copy.deepcopy(proj), matrix)


@pytest.mark.parametrize("in_order", [False, True])
def test_a_million_terms_sent_to_one_row_of_many(device, in_order):
    d, k = 2**20, 16384
    indices = torch.zeros(d, 1, dtype=torch.int64, device=device)
    term = torch.tensor(0.05, dtype=torch.float16, device=device)
    ops = torch.ops.sjlt
    operator = ops.project_tables_in_order if in_order else ops.project_tables
    batch = 256 if device.type == "cuda" and not in_order else 1
    y = operator(term.expand(batch, d), k, 1, indices, indices + 1, 0, False)
    assert (y[:, 0].double() / (d * term.double()) - 1).abs().max() <= 2**-10


@pytest.mark.parametrize("unrounded", [False, True])
def test_the_kernel_for_deterministic_mode(device, dtype, unrounded):
    """Its 5 million terms take two pieces."""
    proj, _ = make("tables", 100_007, 50, 5, device)
    tables = proj.rand_indices, proj.rand_signs
    x = normal(2, 100_000, 5, dtype=dtype, device=device)
    y = torch.ops.sjlt.project_tables_in_order(x, 50, -2, *tables, 7, unrounded)
    assert y.is_contiguous()
    assert y.dtype == (torch.promote_types(dtype, torch.float32) if unrounded else dtype)
    Matrix(*(table[7:] for table in tables), 50).project(x, 1).check(y)


def test_from_tables_copies(device):
    indices, signs = (table.to(device) for table in seeded_tables(50, 8, 2, 0))
    state = torch.get_rng_state()
    proj = SJLTProjection.from_tables(indices, signs, 8)
    assert torch.get_rng_state().equal(state)
    indices.zero_()
    assert_applies(proj, Matrix.seeded(50, 8, 2, 0))


@pytest.mark.parametrize(
    ("name", "table", "error", "message"),
    [
        ("rand_indices", torch.zeros(30, 2), TypeError, "integers, but is torch.float32"),
        ("rand_indices", [[0, 1]] * 30, TypeError, "Tensor, but is list"),
        ("rand_signs", torch.ones(30, 3), ValueError, r"shape \[30, 2\], but has \[30, 3\]"),
        ("rand_signs", torch.full((30, 2), 0.5), ValueError, "but holds 0.5"),
        ("rand_signs", torch.ones(30, 2, dtype=torch.bool), TypeError, "but is torch.bool"),
    ],
)
def test_bad_tables_are_refused(device, name, table, error, message):
    proj = SJLTProjection(30, 4, 2, device=device)
    with pytest.raises(error, match=message):
        setattr(proj, name, table)
    assert "form=seeded" in repr(proj)
    tables = dict(zip(("rand_indices", "rand_signs"), seeded_tables(30, 4, 2, 0), strict=True))
    with pytest.raises(error, match=message):
        SJLTProjection.from_tables(**{**tables, name: table}, proj_dim=4)


@pytest.mark.parametrize("row", [-1, 20, 2**32, -(2**63)])
def test_a_row_out_of_range_is_an_error_and_the_module_recovers(device, row):
    proj, matrix = make("tables", 300, 20, 3, device)
    assert_applies(proj, matrix)
    good = proj.rand_indices.clone()
    proj.rand_indices[299, 2] = row
    for call in (
        lambda: proj(normal(2, 300)),
        lambda: proj.transpose(normal(2, 20)),
        proj.to_dense,
        proj.to_sparse,
        lambda: SJLTProjection.from_tables(proj.rand_indices, proj.rand_signs, 20),
    ):
        with pytest.raises(IndexError, match=rf"\[0, 20\), but holds {row}"):
            call()
    proj.rand_indices.copy_(good)
    assert_applies(proj, matrix)


@needs_cuda
@pytest.mark.parametrize("transposed", [False, True])
def test_a_bad_row_written_through_data_meets_the_kernels_assertion(transposed):
    script = f"""if True:
        import torch, sjlt
        from sjlt import _C
        proj, x = sjlt.SJLTProjection(300, 20, 4), torch.ones(8, 300)
        indices, call = proj.rand_indices, proj
        if {transposed}:  # by the plan that checks four entries at once
            call, x = proj.transpose, torch.ones(8, 20, device="cuda")
            plans = _C._plans(x, 300, 1, 4, 0, True, True, _C._gpu_limits(), 1)
            _C._force_plan([(each["kernel"], each["items"]) for each in plans].index(("staged", 1)))
        call(x)
        indices.data[7, 2] = 2**40
        call(x).cpu()
    """
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.returncode != 0
    assert "rand_indices holds an index outside" in child.stdout + child.stderr


def test_the_extensions_0_1_functions(device, dtype):
    proj, matrix = make("tables", 300, 20, 3, device)
    tables = proj.rand_indices, proj.rand_signs
    x = normal(5, 300, dtype=dtype, device=device)
    (y,) = result = _C.sjlt_projection_cuda(x, *tables, 20, 3, 1024, 84)
    assert type(result) is list
    matrix.project(x).check(y)
    matrix.transpose(y).check(*_C.sjlt_transpose_cuda(y, *tables, 300, 3, 1024, 84))

    with pytest.raises(IndexError, match=r"\[0, 19\), but holds 19"):
        _C.sjlt_projection_cuda(x, *tables, 19, 3, 1024, 84)
    with pytest.raises(ValueError, match=r"shape \[300, 2\], but has \[300, 3\]"):
        _C.sjlt_projection_cuda(x, *tables, 20, 2, 1024, 84)
    with pytest.raises(ValueError, match=r"shape \[301, 3\], but has \[300, 3\]"):
        _C.sjlt_transpose_cuda(y, *tables, 301, 3, 1024, 84)
    with pytest.raises(TypeError, match="float32 or float64, but is Int"):
        _C.sjlt_projection_cuda(x.int(), *tables, 20, 3, 1024, 84)


@pytest.mark.usefixtures("deterministic")
def test_deterministic_mode_repeats_bit_for_bit(device, dtype):
    proj, matrix = make("tables", 200_000, 50, 3, device)
    x = normal(9, 200_000, dtype=dtype, device=device)
    y = proj(x)
    matrix.project(x).check(y)
    assert all(proj(x).equal(y) for _ in range(3))
