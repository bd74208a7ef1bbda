"""The sketcher's memory follows neither the number of calls nor the number of layers."""

import pytest
import torch
from support import peak_bytes
from torch import nn

from sjlt.attribution import GradientSketcher, sketch_dataset


@pytest.mark.parametrize(
    ("layers", "k", "samples", "method"),
    [
        (lambda: [nn.Linear(1024, 1024)] * 100, 256, 2, "exact"),
        (lambda: [nn.Linear(8, 8) for _ in range(100)], 16_384, 64, "exact"),
        (lambda: [nn.Linear(8, 8) for _ in range(100)], 16_384, 64, "factgrass"),
    ],
    ids=["many calls", "many layers", "many blocks"],
)
def test_peak(device, layers, k, samples, method):
    model, x = nn.Sequential(*layers()).to(device), torch.randn(samples, 1, device=device)
    x = x.expand(-1, model[0].in_features)

    def losses(x):
        return model(x).sum(1)

    plain = peak_bytes(lambda: losses(x).sum().backward(), device)
    with GradientSketcher(model, k, seed=0, method=method) as sketcher:
        whole = peak_bytes(lambda: sketch_dataset(sketcher, [x], losses, progress=False), device)
        training = peak_bytes(lambda: sketcher.record(losses, x).sum().backward(), device)
    # Keeping a term for each call or layer would take 400 MB.
    assert 0 < whole < plain + 100e6
    assert 0 < training < plain + 100e6


def test_the_fast_path_holds_no_weight_gradient(device):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12))).to(device)
    x = torch.randn(2, 1024, device=device)

    def run():
        with GradientSketcher(model, 64, seed=0, method="twosided") as sketcher:
            sketch_dataset(sketcher, [x], lambda x: model(x).sum(1), progress=False)

    run()  # cuBLAS takes a workspace of 32 MB the first time that it meets a stream
    assert peak_bytes(run, device) < sum(each.nbytes for each in model.parameters()) / 3
