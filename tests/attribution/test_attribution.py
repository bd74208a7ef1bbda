"""The loop over a data set, the scores, and the projector for TRAK."""

import json

import pytest
import torch
from reference import Matrix, splitmix64
from support import concatenated, normal
from torch import nn
from torch.utils.data import DataLoader

import sjlt
from sjlt.attribution import (
    GradientSketcher,
    TRAKProjector,
    scores,
    sketch_dataset,
)
from sjlt.attribution._store import products


@pytest.mark.parametrize("per_layer", [False, True])
def test_a_data_set(device, per_layer, capsys):
    model, x = nn.Linear(5, 1, bias=False).to(device), normal(11, 5)
    kept = model.weight.grad = torch.ones_like(model.weight)
    with GradientSketcher(model, 4, seed=1, per_layer=per_layer) as sketcher, torch.no_grad():
        result = sketch_dataset(
            sketcher, DataLoader(x, 4), lambda batch: model(batch.to(device))[:, 0]
        )
        assert "3/3" in capsys.readouterr().err
        with pytest.raises(ZeroDivisionError):
            sketch_dataset(sketcher, [x], lambda batch: 1 / 0, progress=False)
    Matrix.seeded(5, 4, 1, 1).project(x).check(result[""] if per_layer else result)
    assert model.weight.grad is kept
    assert (kept == 1).all()


def influence(queries, train, damping):
    moments = train.T @ train / len(train)
    moments += damping * moments.diag().mean() * torch.eye(len(moments)).to(moments)
    return queries @ moments.inverse() @ train.T


@pytest.mark.parametrize("samples", [5, 40])
def test_scores(device, dtype, samples, monkeypatch):
    monkeypatch.setattr(products, "NUMBERS_AT_ONCE", 100)
    queries, train = normal(3, 12, dtype=dtype, device=device), normal(samples, 12, dtype=dtype)
    train[1] = 0
    left, right = queries.cpu().double(), train.double()
    layers = [dict(zip("ab", each.split(7, 1), strict=True)) for each in (queries, train)]
    by_layer = sum(
        influence(a, b, 0.3) for a, b in zip(left.split(7, 1), right.split(7, 1), strict=True)
    )
    cosines = nn.functional.normalize(left) @ nn.functional.normalize(right).T
    for kind, whole, parts in [
        ("dot", left @ right.T, left @ right.T),
        ("cosine", cosines, cosines),
        ("influence", influence(left, right, 0.3), by_layer),
    ]:
        for arguments, expected in [((queries, train), whole), (layers, parts)]:
            result = scores(*arguments, kind, damping=0.3)
            torch.testing.assert_close(
                result, expected.to(device, torch.promote_types(dtype, torch.float32))
            )


def test_tiny_gradients_keep_their_cosines():
    x = normal(4, 9)
    torch.testing.assert_close(scores(x * 1e-30, x * 1e-30, "cosine"), scores(x, x, "cosine"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": torch.ones(3, 5)}, r"but are \[2, 4\] and \[3, 5\]"),
        ({"train": {"a": torch.ones(3, 4)}}, "the same layers"),
        ({"kind": "l2"}, "but is 'l2'"),
        ({"damping": 0}, "damping must be positive"),
        ({"train": torch.full((3, 4), torch.nan), "kind": "influence"}, "must be finite"),
    ],
)
def test_bad_arguments_to_scores(arguments, message):
    with pytest.raises(ValueError, match=message):
        scores(**{"queries": torch.ones(2, 4), "train": torch.ones(3, 4)} | arguments)


def test_the_trak_projector_has_the_scale_of_a_matrix_of_signs(device):
    projector = TRAKProjector(64, 2, seed=5)
    grads = {"w": normal(3, 10, 20, device=device).half(), "b": normal(3, 10, device=device).half()}
    whole = concatenated(grads.values())
    for model_id in (0, 1):
        expected = Matrix.seeded(210, 64, 2, int(splitmix64(5, model_id)[0])).project(whole)
        for x in (grads, whole):
            expected.check(projector.project(x, model_id) / 8)
    assert json.loads(json.dumps(projector.proj_type)) != TRAKProjector(64, 2, seed=6).proj_type


def test_inside_traker(device, tmp_path):
    trak = pytest.importorskip("trak")
    model = nn.Sequential(nn.Linear(8, 30), nn.Tanh(), nn.Linear(30, 3)).to(device)
    x, labels = normal(200, 8, device=device), torch.randint(3, (200,), device=device)
    options = {"save_dir": tmp_path, "device": device.type, "use_half_precision": False}
    traker = trak.TRAKer(model, "image_classification", 200, projector=TRAKProjector(64), **options)
    for model_id in (0, 1):
        traker.load_checkpoint(model.state_dict(), model_id)
        traker.featurize((x, labels), num_samples=200)
        stored = torch.tensor(traker.saver.current_store["grads"])
        grads = traker.gradient_computer.compute_per_sample_grad((x, labels))
        expected = sjlt.project(grads, 64, seed=int(splitmix64(0, model_id)[0])) * (64 / 363) ** 0.5
        torch.testing.assert_close(stored, expected.cpu())
    traker.finalize_features()
    for model_id in (0, 1):
        traker.start_scoring_checkpoint("own", model.state_dict(), model_id, num_targets=20)
        traker.score((x[:20], labels[:20]), num_samples=20)
    result = torch.tensor(traker.finalize_scores("own"))
    # A training sample is what most explains itself.
    assert (result.argmax(0) == torch.arange(20)).sum() >= 18
