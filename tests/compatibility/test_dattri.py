"""dattri, unmodified, writes its own tables into the module. Runs where dattri is installed."""

import pytest
import torch
from reference import Matrix
from support import needs_cuda, normal

projection = pytest.importorskip("dattri.func.projection")


@needs_cuda
def test_its_projector_with_two_ensemble_ids():
    projector = projection.CudaProjector(
        feature_dim=50_000,
        proj_dim=512,
        seed=0,
        proj_type=projection.ProjectionType.sjlt,
        device=torch.device("cuda"),
    )
    x = normal(16, 50_000, device="cuda")
    results = []
    for ensemble_id in (0, 1, 0):
        results.append(projector.project(x, ensemble_id))
        Matrix(projector.sjlt.rand_indices, projector.sjlt.rand_signs, 512).project(x).check(
            results[-1]
        )
    assert not torch.allclose(results[0], results[1], atol=1)
    torch.testing.assert_close(results[0], results[2], rtol=0, atol=1e-3)
