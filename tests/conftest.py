import os

import hypothesis
import pytest
import torch
from support import DEVICES, DTYPES, GPUS

from sjlt import _C
from sjlt._backend import fallback, plain
from sjlt._lstsq import routes, start

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

if pretended := os.environ.get("SJLT_PRETEND_GPU"):
    _C._pretend_gpu_limits(GPUS[pretended])


@pytest.fixture(autouse=True)
def _seeded_generator():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture(params=["seeded", "tables"])
def form(request):
    return request.param


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def restore_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.fixture
def restore_instruction_set():
    yield
    _C._use_instruction_set(_C._instruction_sets()[-1])


@pytest.fixture
def without_native_functions(monkeypatch):
    """Sends sparse input and the sampled product down the path for devices without a kernel."""
    monkeypatch.setattr(fallback, "is_native", lambda device: False)
    monkeypatch.setattr(plain, "TERMS_PER_PIECE", 1000)


@pytest.fixture(params=["cholesky", "householder", "sketch"])
def route(request, monkeypatch):
    """Makes lstsq try this start first, whatever it would cost."""
    order = [getattr(start, f"from_{request.param}"), start.from_sketch]
    monkeypatch.setattr(routes, "in_order", lambda problem: order)
    return request.param
