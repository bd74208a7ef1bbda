"""SJLTRandomProjection beside SparseRandomProjection at equal density, from NumPy to NumPy."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from sklearn.random_projection import SparseRandomProjection

from benchmarks.workloads.comparisons import Comparison, check, compare
from sjlt.sklearn import SJLTRandomProjection

# samples, features, k and c
DENSE = [
    (2000, 10_000, 256, 4),
    (2000, 10_000, 256, 1),
    (20_000, 768, 128, 4),
    (100_000, 100, 32, 4),
]
# The same, and entries
SPARSE = [(11_314, 130_107, 4096, 1, 1_800_000), (20_000, 2**20, 1024, 4, 2_000_000)]


def case(name: str, X: Any, k: int, c: int, target: str, **options: bool) -> Iterator[Comparison]:
    own = SJLTRandomProjection(k, c, random_state=0, **options).fit(X)
    peer = SparseRandomProjection(k, density=c / k, random_state=0, **options).fit(X)
    weights = np.random.default_rng(0).standard_normal(k)
    sums = own.transform(X) @ weights, X @ (own.components_.T @ weights)
    check(name, *(torch.tensor(np.asarray(each)) for each in sums), 1e-4)
    for method in ("transform", "fit_transform"):
        calls = {
            label: lambda each=each, method=method: getattr(each, method)(X)
            for label, each in (("sjlt", own), ("scikit-learn", peer))
        }
        label = f"{X.shape[0]:,} × {X.shape[1]:,}, {name}, k = {k}, c = {c}, {method}"
        yield compare(label, target, "cpu", calls)


def transformer(device: str) -> Iterator[Comparison]:
    generator = np.random.default_rng(0)
    for *shape, k, c in DENSE:
        X = generator.standard_normal(shape)
        yield from case("float64", X, k, c, "3")
        yield from case("float32", X.astype(np.float32), k, c, "3")
        yield from case("integers", generator.integers(10, size=shape), k, c, "3")
        yield from case("Fortran order", np.asfortranarray(X), k, c, "3")
        yield from case("data frame", pd.DataFrame(X), k, c, "3")
    for *shape, k, c, entries in SPARSE:
        X = scipy.sparse.random_array(shape, density=entries / np.prod(shape), rng=generator)
        for form, dense in itertools.product(("csr", "csc"), (False, True)):
            name = f"{form.upper()} to {'dense' if dense else 'sparse'}"
            yield from case(name, X.asformat(form), k, c, "1", dense_output=dense)
