"""The scikit-learn transformer against the oracle, and scikit-learn's own checks."""

import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import torch
from reference import Matrix
from sklearn.datasets import load_digits
from sklearn.exceptions import DataDimensionalityWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.random_projection import SparseRandomProjection
from sklearn.utils.estimator_checks import check_estimator

import sjlt
from sjlt.sklearn import SJLTRandomProjection

COUNTS = np.random.default_rng(0).poisson(0.5, (30, 200))
FLOATS = COUNTS.astype(np.float64)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def field_of_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


def unsorted_with_repeats(array):
    halves = scipy.sparse.csr_array(np.tile(array[:, ::-1] / 2, 2))
    columns = array.shape[1] - 1 - halves.indices.astype(np.int64) % array.shape[1]
    return scipy.sparse.csr_array((halves.data, columns, halves.indptr), array.shape)


INPUTS = {
    "float64": FLOATS,
    "float32": FLOATS.astype(np.float32),
    "float16": FLOATS.astype(np.float16),
    "int64": COUNTS,
    "uint8": COUNTS.astype(np.uint8),
    "uint64": COUNTS.astype(np.uint64),
    "objects": COUNTS.astype(object),
    "big-endian": FLOATS.astype(">f8"),
    "Fortran": np.asfortranarray(FLOATS),
    "strided": FLOATS.repeat(2, 1)[:, ::2],
    "reversed": FLOATS[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only(FLOATS),
    "unaligned": field_of_records(FLOATS),
    "list": COUNTS.tolist(),
    "tensor": torch.tensor(FLOATS),
    "frame": pd.DataFrame(FLOATS).add_prefix("x"),
    "mixed frame": pd.DataFrame(COUNTS).astype({0: "Int64", 1: "float32"}),
    "sparse frame": pd.DataFrame(COUNTS).astype(pd.SparseDtype(int, 0)),
    "csr_matrix": scipy.sparse.csr_matrix(COUNTS),
    "csr_array": scipy.sparse.csr_array(FLOATS.astype(np.float32)),
    "csc_matrix": scipy.sparse.csc_matrix(FLOATS),
    "coo_array": scipy.sparse.coo_array(FLOATS),
    "lil_matrix": scipy.sparse.lil_matrix(FLOATS),
    "unsorted": unsorted_with_repeats(FLOATS),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", INPUTS)
def test_it_takes_and_returns_what_scikit_learn_does(device, name):
    X, expected = INPUTS[name], Matrix.seeded(200, 16, 3, 7).project(torch.tensor(FLOATS))
    for dense_output in (False, True):
        own = SJLTRandomProjection(16, 3, 7, device, dense_output=dense_output)
        peer = SparseRandomProjection(16, dense_output=dense_output).fit_transform(X)
        for y in (own.fit_transform(X), own.fit(X).transform(X)):
            if scipy.sparse.issparse(peer):
                assert y.format == "csr"
                assert not scipy.sparse.issparse(X) or type(y) is type(peer.tocsr())
                y = y.toarray()
            assert (type(y), y.dtype) == (np.ndarray, peer.dtype)
            np.testing.assert_allclose(y, expected.value, rtol=4 * np.finfo(y.dtype).eps)


@pytest.mark.skipif("sparse_interface" not in sklearn.get_config(), reason="an older scikit-learn")
@pytest.mark.parametrize("interface", ["sparray", "spmatrix"])
@pytest.mark.parametrize("name", ["csr_matrix", "csr_array", "sparse frame"])
def test_it_follows_the_sparse_interface_setting(device, name, interface):
    X = INPUTS[name]
    own, peer = SJLTRandomProjection(16, 3, 7, device), SparseRandomProjection(16)
    restored = own.inverse_transform(own.fit_transform(X))
    with sklearn.config_context(sparse_interface=interface):
        for y in (own.transform(X), own.fit_transform(X)):
            assert type(y) is type(peer.fit_transform(X))
        assert type(own.components_) is type(peer.components_)
        np.testing.assert_array_equal(own.inverse_transform(y), restored)
    with (
        sklearn.config_context(sparse_interface="array"),
        pytest.raises(ValueError, match="sparse_interface must be"),
    ):
        own.transform(X)


def test_integers_in_many_blocks(device):
    X = np.random.default_rng(0).integers(2, size=(70, 2**14 * torch.get_num_threads())) > 0
    y = SJLTRandomProjection(8, 2, 1, device).fit_transform(X)
    Matrix.seeded(X.shape[1], 8, 2, 1).project(torch.tensor(X).double()).check(torch.tensor(y))


def test_sparse_input_with_no_entries(device):
    y = SJLTRandomProjection(8, device=device).fit_transform(scipy.sparse.csr_array((3, 2**40)))
    assert (y.shape, y.nnz) == ((3, 8), 0)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_check_estimator(device):
    check_estimator(SJLTRandomProjection(2, device=device))


def test_more_components_than_features_and_fewer_than_c():
    with pytest.warns(DataDimensionalityWarning, match="does not reduce the 2 features"):
        fitted = SJLTRandomProjection(3).fit(FLOATS[:, :2])
    np.testing.assert_allclose(abs(fitted.components_.toarray()), np.full((3, 2), 3**-0.5))


@pytest.mark.parametrize("seed", [0, np.int32(5), 2**64 - 1, -3])
def test_an_integer_random_state_is_the_seed(seed):
    fitted = SJLTRandomProjection(16, random_state=seed).fit(FLOATS)
    assert fitted.seed_ == int(seed) % 2**64
    expected = Matrix.seeded(200, 16, 4, int(seed)).dense()
    np.testing.assert_array_equal(fitted.components_.toarray(), expected)
    projected = sjlt.project(torch.tensor(FLOATS), 16, 4, seed=seed)
    np.testing.assert_array_equal(fitted.transform(FLOATS), projected)


def test_other_random_states_draw_a_seed_at_each_fit():
    def seed(random_state):
        return SJLTRandomProjection(8, random_state=random_state).fit(FLOATS).seed_

    state = np.random.RandomState(3)
    np.random.seed(3)
    first, second = seed(state), seed(state)
    assert [seed(None), seed(None)] == [first, second] != [first, first]


def test_a_pickle_is_small_and_keeps_a_drawn_matrix(device):
    fitted = SJLTRandomProjection(16, device=device).fit(FLOATS)
    stored = pickle.dumps(fitted)
    assert len(stored) < 1000
    restored = pickle.loads(stored).set_params(n_components=5, c=1, device="cpu")
    np.testing.assert_allclose(restored.transform(FLOATS), fitted.transform(FLOATS))


def test_a_search_over_a_pipeline():
    X, labels = load_digits(return_X_y=True)
    pipeline = make_pipeline(SJLTRandomProjection(random_state=0), KNeighborsClassifier())
    grid = {"sjltrandomprojection__n_components": np.array([2, 32])}
    search = GridSearchCV(pipeline, grid, cv=2).fit(X[:600], labels[:600])
    assert search.best_estimator_[0].n_components_ == 32
    assert search.best_score_ > 0.8


def test_data_frames_keep_their_index_and_are_checked_by_name():
    frame = INPUTS["frame"].set_axis(range(100, 130))
    transformer = SJLTRandomProjection(2).set_output(transform="pandas")
    y = transformer.fit_transform(frame)
    assert list(y.columns) == ["sjltrandomprojection0", "sjltrandomprojection1"]
    assert y.index.equals(frame.index)
    with pytest.raises(ValueError, match="same order"):
        transformer.transform(frame.iloc[:, ::-1])


def test_auto_chooses_as_scikit_learn_does():
    fitted = SJLTRandomProjection(eps=0.6).fit(FLOATS)
    assert fitted.n_components_ == SparseRandomProjection(eps=0.6).fit(FLOATS).n_components_


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataDimensionalityWarning")
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("features", [5, 16, 20, 200])
def test_the_inverse_is_the_pseudo_inverse(features, stored):
    fitted = SJLTRandomProjection(16, 3, 1, compute_inverse_components=stored)
    fitted.fit(FLOATS[:, :features])
    y = FLOATS[:, :16]
    inverse = np.linalg.pinv(Matrix.seeded(features, 16, 3, 1).dense().numpy(), 1e-10)
    for given in (y, scipy.sparse.csr_matrix(y)):
        np.testing.assert_allclose(fitted.inverse_transform(given), y @ inverse.T, atol=1e-9)
    assert fitted.inverse_transform(y.astype(np.float32)).dtype == np.float32
    assert hasattr(fitted, "inverse_components_") == stored
    if stored:
        np.testing.assert_allclose(fitted.inverse_components_, inverse, atol=1e-9)
        fitted.set_params(compute_inverse_components=False).fit(FLOATS)
        assert not hasattr(fitted, "inverse_components_")


@pytest.mark.parametrize("name", ["float64", "float32", "float16", "uint8", "csr_array"])
def test_the_components_have_scikit_learns_dtype(name):
    own, peer = (
        kind(16, compute_inverse_components=True).fit(INPUTS[name])
        for kind in (SJLTRandomProjection, SparseRandomProjection)
    )
    assert own.components_.dtype == peer.components_.dtype
    assert own.inverse_components_.dtype == peer.inverse_components_.dtype


def test_a_write_to_the_components_is_not_lost():
    with pytest.raises(ValueError, match="read-only"):
        SJLTRandomProjection(16).fit(FLOATS).components_.data *= 2


@pytest.mark.parametrize(("density", "c"), [("auto", 4), (1, 20), (0.1, 2), (1 / 3, 7), (1e-3, 1)])
def test_the_density(device, density, c):
    fitted = SJLTRandomProjection(20, random_state=1, device=device, density=density).fit(FLOATS)
    assert fitted.density_ == c / 20 == fitted.components_.nnz / (20 * 200)
    y = torch.tensor(fitted.transform(FLOATS))
    Matrix.seeded(200, 20, c, 1).project(torch.tensor(FLOATS)).check(y)


def test_scikit_learns_own_tests_pass_with_this_class_in_its_place(tmp_path):
    script = """if True:
        import sys, pytest, sjlt.sklearn, sklearn.random_projection
        sklearn.random_projection.SparseRandomProjection = sjlt.sklearn.SJLTRandomProjection
        sys.exit(pytest.main(sys.argv[1:]))
    """
    # One wants scikit-learn's wording. The other wants columns with no entry, at a tiny density.
    left_out = "too_many_samples_to_find_a_safe_embedding or dimensions_embedding or Gaussian"
    options = ["-q", "-p", "no:cacheprovider", f"--rootdir={tmp_path}", "-k", f"not ({left_out})"]
    command = [sys.executable, "-c", script, *options, "--pyargs"]
    folder = Path(sjlt.__file__).parents[1]
    command.append("sklearn.tests.test_random_projection")
    child = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_array])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_values_must_be_finite(device, kind, value, message):
    X = FLOATS.copy()
    X[7, 9] = value
    for k in (4, 200):
        fitted = SJLTRandomProjection(k, device=device).fit(FLOATS)
        for method in (fitted.transform, fitted.fit_transform, fitted.fit):
            with pytest.raises(ValueError, match=f"Input X contains {message}"):
                method(kind(X))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_components": 0}, ValueError, "n_components must be at least 1"),
        ({"n_components": 2.0}, TypeError, "n_components must be an integer"),
        ({"n_components": "auto"}, ValueError, "call for 2915 components, but X has 200"),
        ({"c": 0}, ValueError, "c must be at least 1"),
        ({"density": 0}, ValueError, r"number in \(0, 1\], but is 0"),
        ({"density": 1.1}, ValueError, "but is 1.1"),
        ({"density": "low"}, ValueError, "but is 'low'"),
        ({"density": 0.5, "c": 2}, ValueError, "give c or density, not both"),
        ({"compute_inverse_components": "no"}, TypeError, "must be a bool"),
        ({"random_state": 2**64}, ValueError, r"below 2\*\*64"),
        ({"random_state": "x"}, ValueError, "cannot be used to seed"),
    ],
)
def test_bad_parameters(options, error, message):
    transformer = SJLTRandomProjection(8).set_params(**options)
    with pytest.raises(error, match=message):
        transformer.fit(FLOATS)
    with pytest.raises(NotFittedError):
        transformer.transform(FLOATS)


@pytest.mark.parametrize("name", ["float64", "list", "frame", "csr_matrix"])
def test_project_points_here(name):
    for call in (lambda x: sjlt.project(x, 8, seed=0), sjlt.SJLTProjection(200, 8)):
        with pytest.raises(TypeError, match=r"sjlt\.sklearn\.SJLTRandomProjection"):
            call(INPUTS[name])


def test_scikit_learn_is_imported_only_on_request(monkeypatch):
    statement = re.compile(r"^(from|import) .*\b(sklearn|scipy)\b", re.MULTILINE)
    sources = Path(sjlt.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if statement.search(path.read_text())] == ["sklearn.py"]
    monkeypatch.delattr(sjlt, "sklearn")
    assert sjlt.sklearn.SJLTRandomProjection is SJLTRandomProjection
    assert not hasattr(sjlt, "sk_learn")
