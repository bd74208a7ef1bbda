"""`Curvature`, against whole float64 matrices."""

import math
import pickle

import jobs
import pytest
import safetensors.torch
import torch
from jobs import store_of
from scipy.optimize import brentq
from support import normal, peak_bytes
from test_search import truth

from sjlt.attribution import Curvature, GradientSketcher, scores, self_scores, sketch_dataset
from sjlt.attribution._scoring import spectrum_file, spectrum_fit
from sjlt.attribution._store.tables import InMemory


@pytest.fixture(params=["whole", "streamed"])
def _method(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(spectrum_fit, "MAX_WHOLE_K", 0)
        monkeypatch.setattr(spectrum_fit, "MIN_NEW_ROWS", 0)


def with_spectrum(count, values):
    """Rows whose H has these eigenvalues."""
    k = len(values)
    left, right = (torch.linalg.qr(normal(n, k, dtype=torch.float64)).Q for n in (count, k))
    return left * (count * torch.tensor(values).double()).sqrt() @ right


def assert_near(found, wanted, tolerance):
    assert (found.cpu() - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.usefixtures("_method")
@pytest.mark.parametrize("scale", [1e-60, 1, 1e25])
@pytest.mark.parametrize(("count", "rank"), [(1, 1), (7, 7), (200, 8)])
def test_it_is_exact_if_it_can_keep_every_direction(device, scale, count, rank):
    rows = (normal(count, rank).double() @ normal(rank, 60).double()) * scale
    queries, train = (normal(n, 60, dtype=torch.float64) * scale for n in (3, 20))
    curvature = Curvature(iter(rows.split(13)), directions=8, device=device)
    for damping in (None, 0.01):
        found = scores(queries.to(device), train, "influence", damping=damping, curvature=curvature)
        wanted = scores(queries, train, "influence", damping=damping, curvature=rows)
        # The directions are in float32, and are rounded again for every few rows.
        assert_near(found, wanted, 100 * 2**-24)
    assert_near(found, truth(queries, train, "influence", 0.01, rows), 100 * 2**-24)


@pytest.mark.usefixtures("_method")
@pytest.mark.parametrize("is_half", [False, True])
def test_the_other_eigenvalues_become_their_mean(device, is_half, monkeypatch):
    if is_half:
        monkeypatch.setattr(spectrum_fit, "MAX_FLOAT32_NUMBERS", 0)
    values = [900, 500, 300, 200, *torch.linspace(0.02, 0.01, 56).tolist()]
    rows, queries = with_spectrum(400, values), normal(20, 60, dtype=torch.float64)
    curvature = Curvature(rows.to(device), directions=4)
    vectors = torch.linalg.eigh(rows.T @ rows).eigenvectors.flip(1)
    kept = torch.tensor(values[:4] + [0.015] * 56).double()
    # Automatically, λ is at least half the last eigenvalue kept.
    for damping, shift in ((None, 100), (0.1, 0.1 * sum(values) / 60)):
        wanted = queries @ vectors / (kept + shift) @ vectors.T @ rows.T
        found = scores(queries, rows, "influence", damping=damping, curvature=curvature)
        # A direction's error grows by the root of the condition number. Streaming forgets a tail.
        direction_error = 2**-11 if is_half else values[4] / values[3]
        assert_near(found, wanted, direction_error * math.sqrt(1 + values[0] / shift))


@pytest.mark.parametrize("sources", [5, 100, 1000])
def test_repeated_samples_keep_the_damping_up(tmp_path, device, sources):
    count, k = 1000, 200
    values = torch.arange(1, k + 1, dtype=torch.float64) ** -2
    rows, queries = with_spectrum(count, values.tolist()), normal(20, k, dtype=torch.float64)
    fit = spectrum_fit.SpectraFit({"": k}, k, device)
    fit.add(InMemory("sketches", rows))
    spectrum_file.write(tmp_path / "file", fit.finish(sources=sources), None)
    Curvature.load(tmp_path / "file").save(tmp_path / "copy")
    curvature = Curvature.load(tmp_path / "copy")

    trace = float(values.sum())
    at_a_fifth = brentq(lambda x: float((values * x / (values + x)).sum()) - trace / 5, 0, trace)
    shifts = {5: at_a_fifth, 100: trace * (1 / 100 - 1 / count)}
    damping = shifts[sources] * k / trace if sources < count else None
    found = scores(queries.to(device), rows, "influence", curvature=curvature)
    assert_near(found, truth(queries, rows, "influence", damping), 1e-6)
    found = scores(queries.to(device), rows, "influence", damping=0.1, curvature=curvature)
    assert_near(found, truth(queries, rows, "influence", 0.1), 1e-6)


@pytest.mark.parametrize("layers", ["", "ab"])
def test_every_source_and_every_use(tmp_path, device, layers):
    def sketches(count, names=layers):
        own = {name: normal(count, 12) for name in names or "a"}
        return own if layers else own["a"]

    train = store_of(tmp_path / "train", sketches(30))
    other = store_of(tmp_path / "other", sketches(50))
    queries = sketches(3, layers[1:])
    wanted = truth(queries, train[:], "influence", None, other[:])
    own = truth(train[:], train[:], "influence", None, other[:]).diag()
    for source in (other, other.to(device), other[:], [other[:20], other[:0], other[20:]]):
        Curvature(source).save(tmp_path / "file")
        loaded = Curvature.load(tmp_path / "file")
        for curvature in (Curvature(source), loaded, pickle.loads(pickle.dumps(loaded))):
            assert_near(scores(queries, train, "influence", curvature=curvature), wanted, 1e-6)
            assert_near(self_scores(train, curvature=curvature, device=device), own, 1e-6)
            _, rows = train.to(device).search(queries, 3, "influence", curvature=curvature)
            assert torch.equal(rows, wanted.topk(3).indices)
    assert repr(loaded).startswith("Curvature(rows=50, directions=12, k=")
    assert "0.directions" in safetensors.torch.load_file(tmp_path / "file")


@pytest.mark.parametrize("scale", [0, 1])  # zeros give no directions
def test_a_loaded_one_can_go_into_a_checkpoint(tmp_path, scale):
    rows = scale * normal(30, 21)
    Curvature(rows, directions=4).save(tmp_path / "file")
    loaded = Curvature.load(tmp_path / "file")
    torch.save(loaded, tmp_path / "checkpoint")
    again = torch.load(tmp_path / "checkpoint", weights_only=False)
    given = normal(3, 21), normal(5, 21), "influence"
    assert torch.equal(scores(*given, curvature=again), scores(*given, curvature=loaded))


@pytest.mark.usefixtures("_method")
def test_rows_of_zeros_and_of_nans(tmp_path):
    rows = {name: normal(6, 20) for name in "ab"}
    rows["a"][1, 2], rows["b"][4, 0] = math.nan, math.inf
    finite = {name: each[[0, 2, 3, 5]] for name, each in rows.items()}
    found = scores(finite, finite, "influence", curvature=Curvature(rows, directions=4))
    assert_near(found, truth(finite, finite, "influence"), 1e-6)
    zeros = torch.zeros(30, 20)
    Curvature(zeros, directions=4).save(tmp_path / "file")
    given = finite["a"], finite["b"], "influence"
    found = scores(*given, damping=1, curvature=Curvature.load(tmp_path / "file"))
    torch.testing.assert_close(found, scores(*given, damping=1, curvature=zeros))
    with pytest.raises(ValueError, match="every row holds a NaN"):
        Curvature(zeros / 0)


def test_its_memory_does_not_follow_the_rows(device, monkeypatch):
    monkeypatch.setattr(spectrum_fit, "MIN_NEW_ROWS", 0)

    def fit(batches):
        Curvature((normal(10, 5000, device=device) for _ in range(batches)), directions=8)

    fit(3)  # cuBLAS and cuSOLVER take their workspaces
    assert peak_bytes(lambda: fit(30), device) < 1.05 * peak_bytes(lambda: fit(6), device)


def test_gradients_after_inference_mode():
    rows, queries = (normal(n, 5, dtype=torch.float64) for n in (20, 2))
    with torch.inference_mode():
        curvature = Curvature(rows)
        scores(queries, rows, "influence", curvature=curvature)
    both = queries.requires_grad_(), rows.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda *own: scores(*own, "influence", curvature=curvature), both, fast_mode=True
    )


def test_other_settings_or_weights_are_refused(tmp_path):
    def batch(seed=jobs.SEED, weight=1):
        model = jobs.linear()
        model.weight.data *= weight
        with GradientSketcher(model, jobs.K, seed=seed) as sketcher:
            data = [jobs.inputs(9)]
            return sketch_dataset(sketcher, data, lambda x: model(x)[:, 0], progress=False)

    store = jobs.run(tmp_path / "store")

    def search(sketches):
        Curvature(sketches).save(tmp_path / "file")
        return store.search(store[0], 1, "influence", curvature=Curvature.load(tmp_path / "file"))

    # The generator runs a backward pass, so the fit must leave autograd on.
    search(batch() for _ in range(2))
    for message, change in [
        ("seed is 1, not 5", {"seed": 1}),
        ("the weights differ", {"weight": 2}),
    ]:
        with pytest.raises(ValueError, match=f"For the curvature, {message}"):
            search(batch(**change))
        with pytest.raises(ValueError, match="batch 1 differs"):
            Curvature([batch(), batch(**change)])
    with pytest.raises(ValueError, match="the same k"):
        search(normal(5, 9))


def test_any_damage_to_the_file_is_an_error(tmp_path):
    path = tmp_path / "file"
    Curvature(normal(5, 3)).save(path)
    data = path.read_bytes()
    flipped = [data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in range(len(data))]
    for damaged in [*flipped, b"", data[:60], data[:-1], data + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="file is damaged"):
            Curvature.load(path)
    with pytest.raises(FileNotFoundError):
        Curvature.load(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sketches": []}, ValueError, "is empty"),
        ({"sketches": torch.ones(0, 4)}, ValueError, "is empty"),
        ({"sketches": torch.ones(4)}, ValueError, r"must be \(samples, k\)"),
        ({"sketches": [torch.ones(2, 4), torch.ones(2, 5)]}, ValueError, "batch 1 has k=5"),
        ({"sketches": torch.ones(2, 4).numpy()}, TypeError, "but is ndarray"),
        ({"sketches": "a folder"}, TypeError, "but is str"),
        ({"directions": 0}, ValueError, "directions must be at least 1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Curvature(**{"sketches": torch.ones(2, 4)} | arguments)


def test_a_small_damping_with_far_fewer_rows_than_k(device):
    rows, queries = normal(40, 8192, device=device), normal(5, 8192, device=device).double()
    found = scores(queries, rows, "influence", damping=1e-4, curvature=Curvature(rows))
    assert_near(found, scores(queries, rows, "influence", damping=1e-4).cpu(), 1e-6)


def test_a_small_damping_with_repeated_packed_rows(tmp_path, device):
    rows = normal(100, 128)
    store = store_of(tmp_path, torch.cat([rows, rows[:40]]), bits=1)
    queries = normal(5, 128, device=device).double()
    # The kernels have no derivatives, so these queries are not rounded.
    wanted = scores(queries.clone().requires_grad_(), store, "influence", damping=1e-6)
    assert_near(scores(queries, store, "influence", damping=1e-6), wanted.detach().cpu(), 1e-6)


def test_paths_and_names_that_cannot_be_used(tmp_path):
    rows = normal(4, 8)
    with pytest.raises(TypeError, match=r"Curvature\.load\(path\)"):
        scores(rows, rows, "influence", curvature="curvature.safetensors")
    with pytest.raises(TypeError, match="names must be strings"):
        Curvature({("a", 0): rows}).save(tmp_path / "file")
    assert not list(tmp_path.iterdir())
