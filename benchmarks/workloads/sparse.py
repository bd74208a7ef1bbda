"""Sparse input and the sampled product, beside cuSPARSE and scikit-learn."""

import itertools
from collections.abc import Iterator

import scipy.linalg
import scipy.sparse
import torch
from sklearn.random_projection import SparseRandomProjection
from torch import Tensor

import sjlt
from benchmarks.workloads.comparisons import Comparison, check, compare

# rows, d, entries, k, c, and the target for a dense result
SHAPES = [(11_314, 130_107, 1_800_000, 4096, 1, 1.5), (200_000, 2**20, 20_000_000, 1024, 4, 2)]


def random_csr(rows: int, columns: int, entries: int, device: str, skew: str = "even") -> Tensor:
    """With int32 indices. Under a skew, full rows repeat their columns."""
    draws = torch.rand(entries, dtype=torch.float64, device=device)
    # Under the power law, row r holds a share of 1/r.
    lines = ((rows + 1) ** draws - 1 if skew == "power law" else draws * rows).long()
    if skew == "one row holds half":
        lines[: entries // 2] = rows // 2
    cells = lines * columns + torch.randint(columns, (entries,), device=device)
    if skew == "even":
        spare = torch.randint(rows * columns, (entries // 8,), device=device)
        cells = torch.cat([cells, spare]).unique()
        cells = cells[torch.randperm(len(cells), device=device)[:entries]]
    cells = cells.sort().values
    starts = torch.searchsorted(cells, torch.arange(rows + 1, device=device) * columns)
    values = torch.randn(len(cells), device=device)
    return torch.sparse_csr_tensor(starts.int(), (cells % columns).int(), values, (rows, columns))


def narrow(csr: Tensor) -> Tensor:
    indices = csr.crow_indices().int(), csr.col_indices().int()
    return torch.sparse_csr_tensor(*indices, csr.values(), csr.shape)


def checked_projection(x: Tensor, k: int, c: int) -> sjlt.SJLTProjection:
    """Checks both layouts through ⟨x Sᵀ, w⟩ = ⟨x, Sᵀ w⟩, row by row."""
    proj = sjlt.SJLTProjection(x.shape[1], k, c, device=x.device, seed=0)
    weights = torch.randn(1, k, dtype=torch.float64, device=x.device)
    terms = x.values() * proj.transpose(weights)[0][x.col_indices()]
    expected = torch.segment_reduce(terms, "sum", offsets=x.crow_indices())
    for y in (proj(x), proj(x, layout=torch.sparse_csr)):
        check("sparse input", y @ weights[0].float(), expected, 1e-4)
    return proj


def dense_bytes(x: Tensor, k: int) -> int:
    return 8 * x._nnz() + 4 * x.shape[0] * (k + 1)


def on_cuda(rows: int, d: int, entries: int, k: int, c: int, target: float) -> Iterator[Comparison]:
    x = random_csr(rows, d, entries, "cuda")
    proj = checked_projection(x, k, c)
    transposed = narrow(proj.to_sparse().t().coalesce().to_sparse_csr())
    name = f"{rows:,} × {d:,}, {entries:,} entries, k = {k}, c = {c}"
    calls = {"sjlt": lambda: proj(x), "cuSPARSE": lambda: (x @ transposed).to_dense()}
    yield compare(f"{name}, to dense", f"{target} × floor", "cuda", calls, dense_bytes(x, k))
    calls = {"sjlt": lambda: proj(x, layout=torch.sparse_csr), "cuSPARSE": lambda: x @ transposed}
    yield compare("The same, to CSR", "3", "cuda", calls)
    yield from skewed(x, proj)


def skewed(even: Tensor, proj: sjlt.SJLTProjection) -> Iterator[Comparison]:
    device = even.device.type
    for skew in ("power law", "one row holds half"):
        x = random_csr(*even.shape, even._nnz(), device, skew)
        checked_projection(x, proj.proj_dim, proj.c)
        for label, layout in (("dense", None), ("CSR", torch.sparse_csr)):
            calls = {
                name: lambda each=each, layout=layout: proj(each, layout=layout)
                for name, each in (("sjlt", x), ("even rows", even))
            }
            yield compare(f"The same, {skew}, to {label}", "0.5", device, calls)


def as_scipy(x: Tensor) -> scipy.sparse.csr_matrix:
    parts = (each.numpy() for each in (x.values(), x.col_indices(), x.crow_indices()))
    return scipy.sparse.csr_matrix(tuple(parts), shape=x.shape)


def on_cpu(rows: int, d: int, entries: int, k: int, c: int) -> Iterator[Comparison]:
    x = random_csr(rows, d, entries, "cpu")
    proj = checked_projection(x, k, c)
    matrix = as_scipy(x)
    name = f"{rows:,} × {d:,}, {entries:,} entries, k = {k}, c = {c}, to dense"
    peer = SparseRandomProjection(k, density=c / k, random_state=0).fit(matrix)
    for label, layout in ((name, None), ("The same, to CSR", torch.sparse_csr)):
        peer.dense_output = layout is None
        calls = {
            "sjlt": lambda layout=layout: proj(x, layout=layout),
            "scikit-learn": lambda: peer.transform(matrix),
        }
        yield compare(label, "2", "cpu", calls)
    yield from skewed(x, proj)


def tall_sketches(device: str) -> Iterator[Comparison]:
    """The rows of a tall matrix to a sparse result, beside SciPy's CountSketch."""
    for entries, k in itertools.product((200_000, 2_000_000), (1000, 20_000)):
        x = random_csr(200_000, 100, entries, device)
        proj, matrix = sjlt.SJLTProjection(len(x), k, device=device), as_scipy(x)
        calls = {
            "sjlt": lambda proj=proj, x=x: proj(x, 0, layout=torch.sparse_csr),
            "SciPy": lambda A=matrix, k=k: scipy.linalg.clarkson_woodruff_transform(A, k),
        }
        name = f"200,000 × 100, {entries:,} entries, dim=0, k = {k:,}, to CSR"
        check(name, calls["sjlt"]().to_dense(), proj(x.to_dense(), 0), 1e-5)
        yield compare(name, "1.43", device, calls)


def sums_by_label(device: str) -> Comparison:
    x = random_csr(*SHAPES[0][:3], device)
    labels = torch.randint(20, (len(x), 1), device=device)
    proj = sjlt.SJLTProjection.from_tables(labels, torch.ones_like(labels), 20)
    one_hot = proj.to_dense()
    sparse, dense, columns = (
        narrow(one_hot.to_sparse_csr()),
        x.to_dense(),
        narrow(x.t().to_sparse_csr()),
    )
    check("sums by label", proj(x, 0), (sparse @ x).to_dense(), 1e-5)
    calls = {
        "sjlt": lambda: proj(x, 0),
        "sparse × sparse": lambda: sparse @ x,
        "dense × sparse": lambda: one_hot @ x,
        "xᵀ, made beforehand, × dense": lambda: columns @ one_hot.T,
        "dense × dense": lambda: one_hot @ dense,
    }
    return compare("The first matrix's rows summed into 20 classes", "1", device, calls)


def sparse_input(device: str) -> Iterator[Comparison]:
    for *shape, target in SHAPES:
        yield from on_cuda(*shape, target) if device == "cuda" else on_cpu(*shape)
    if device == "cuda":
        yield sums_by_label(device)
        x = random_csr(10**6, 2**24, 10**8, device)
        proj = checked_projection(x, 1024, 4)
        name = "1,000,000 × 2²⁴, 100,000,000 entries, k = 1024, c = 4, to dense"
        yield compare(name, "", device, {"sjlt": lambda: proj(x)}, dense_bytes(x, 1024))
        yield compare(
            "The same, to CSR", "", device, {"sjlt": lambda: proj(x, layout=torch.sparse_csr)}
        )


def sampled_case(pattern: Tensor, inner: int, by_columns: bool) -> Comparison:
    size, device = len(pattern), pattern.device
    a, b = torch.randn(size, inner, device=device), torch.randn(inner, size, device=device)
    b = b.T.contiguous().T if by_columns else b
    calls = {
        "sjlt": lambda: sjlt.sampled_matmul(pattern, a, b),
        "sampled_addmm": lambda: torch.sparse.sampled_addmm(pattern, a, b, beta=0),
    }
    order = "columns" if by_columns else "rows"
    name = f"{size:,}², {pattern._nnz():,} entries, inner {inner}, b by {order}"
    check(name, *(call().values() for call in calls.values()), 1e-5)
    return compare(name, "1", device.type, calls)


def sampled_product(device: str) -> Iterator[Comparison]:
    for size, entries in [(36_692, 368_000), (14_340, 17_000_000)]:
        pattern = random_csr(size, size, entries, device)
        for inner, by_columns in itertools.product((32, 512), (False, True)):
            yield sampled_case(pattern, inner, by_columns)
