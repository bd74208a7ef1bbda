"""dattri, unmodified, writes its own tables into the module. Runs where dattri is installed."""

import pytest
import torch
from reference import Matrix
from support import normal

projection = pytest.importorskip("dattri.func.projection")


class CudaOnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def redirected(value):
            return torch.device("cpu") if isinstance(value, torch.device) else value

        kwargs = {name: redirected(value) for name, value in (kwargs or {}).items()}
        return function(*map(redirected, args), **kwargs)


@pytest.fixture
def _named_cuda(device, monkeypatch):
    """dattri refuses every device but CUDA, so in the CPU's run that name leads to the CPU."""
    if device.type == "cuda":
        yield
        return
    generator = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device: generator())
    with CudaOnTheCpu():
        yield


@pytest.mark.usefixtures("_named_cuda")
def test_its_projector_with_two_ensemble_ids(device):
    projector = projection.CudaProjector(
        feature_dim=50_000,
        proj_dim=512,
        seed=0,
        proj_type=projection.ProjectionType.sjlt,
        device=torch.device("cuda"),
    )
    x = normal(16, 50_000, device=device)
    results = []
    for ensemble_id in (0, 1, 0):
        results.append(projector.project(x, ensemble_id))
        Matrix(projector.sjlt.rand_indices, projector.sjlt.rand_signs, 512).project(x).check(
            results[-1]
        )
    assert not torch.allclose(results[0], results[1], atol=1)
    torch.testing.assert_close(results[0], results[2], rtol=0, atol=1e-3)
