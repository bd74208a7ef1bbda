"""What was saved in format 1 opens for ever. Never write the files in format1/ again."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import sjlt
from sjlt.attribution import GradientSketcher, TRAKProjector

FOLDER = Path(__file__).parents[1] / "format1"
# Small integers, so that every result is exact on any device.
SAVED = safetensors.torch.load_file(FOLDER / "results.safetensors")
MODULES = {
    "seeded": lambda: sjlt.SJLTProjection(100, 18, 4),
    "tables": lambda: sjlt.SJLTProjection(100, 18, 4),
    "grass": lambda: sjlt.GraSSProjection(100, 6, 4),
    "factgrass": lambda: sjlt.FactGraSSProjection(100, 100, 6, 4, bias=True),
}


def applied(name, module, x):
    return module(x, x.flip(1)) if name == "factgrass" else module(x)


def sketches(x):
    """What the seed alone must give again, for a model of the same shape."""
    model = nn.Sequential(nn.Linear(100, 20), nn.Linear(20, 9)).to(x.device)
    for parameter in model.parameters():
        parameter.data.view(-1).copy_(torch.arange(parameter.numel()) % 5 - 2)
    results = {"trak": TRAKProjector(16, seed=7).project(x, 3)}
    for method in ("exact", "grass", "factgrass"):
        for per_layer in (False, True):
            with GradientSketcher(model, 6, seed=7, method=method, per_layer=per_layer) as sketcher:
                sketcher.record(lambda x: (model(x) * x[:, :9]).sum(1), x).sum().backward()
                sketch = sketcher.collect()
            results[f"{method} {per_layer}"] = (
                torch.stack([*sketch.values()]) if per_layer else sketch
            )
    return results


@pytest.mark.parametrize("name", MODULES)
def test_saved_modules(device, name):
    pickled = torch.load(FOLDER / f"{name}.pt", weights_only=False)
    loaded = MODULES[name]()
    loaded.load_state_dict(safetensors.torch.load_file(FOLDER / f"{name}.safetensors"))
    for module in (pickled, loaded):
        assert applied(name, module.to(device), SAVED["x"].to(device)).cpu().equal(SAVED[name])


def test_saved_sketches(device):
    for name, sketch in sketches(SAVED["x"].to(device)).items():
        assert sketch.cpu().equal(SAVED[name]), name
