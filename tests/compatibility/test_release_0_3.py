"""What release 0.3.0 stored still opens. Never write the files in release_0_3/ again."""

import pickle
from pathlib import Path

import pytest
import torch
from sklearn.base import clone

from sjlt.attribution import sketch_dataset


def test_a_pickled_sketcher_and_its_hooked_model():
    saved = torch.load(Path(__file__).parents[1] / "release_0_3/sketcher.pt", weights_only=False)
    model, sketcher, x = saved["model"], saved["sketcher"], saved["x"]

    def loss(x):
        return model(x).sin().sum(1)

    assert model._forward_pre_hooks
    sketcher.record(loss, x).sum().backward()
    for result in (sketcher.collect(), sketch_dataset(sketcher, [x], loss, progress=False)):
        torch.testing.assert_close(result, saved["sketches"])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_pickled_transformer():
    saved = pickle.loads((Path(__file__).parent / "transformer_0_3.pickle").read_bytes())
    fitted, X = saved["fitted"], torch.tensor(saved["X"]).numpy()
    for y in (fitted.transform(X), X @ fitted.components_.T):
        assert y.tolist() == saved["y"]
    assert (fitted.density_, fitted.components_.dtype) == (0.5, "float64")
    assert clone(saved["unfitted"]).fit_transform(X).tolist() == saved["refitted"]
