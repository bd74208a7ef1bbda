"""The host's share of a batch, which must not wait for the GPU or for other threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import Matrix
from support import integers, needs_cuda

from sjlt._core import matrix as core
from sjlt._core.tokens import SketchSum
from sjlt.attribution._methods.gradients import Lookup
from sjlt.attribution._threads import MAX_SERIAL_BYTES, threads_for_copy


@pytest.fixture
def _three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")
@pytest.mark.usefixtures("_three_threads")
def test_only_a_small_copy_and_only_its_own_thread_go_without_others():
    with threads_for_copy(MAX_SERIAL_BYTES + 1):
        assert torch.get_num_threads() == 3
    with threads_for_copy(100), ThreadPoolExecutor(1) as pool:
        assert torch.get_num_threads() == 1
        assert pool.submit(torch.get_num_threads).result() == 3
    with pytest.raises(MemoryError), threads_for_copy(100):
        raise MemoryError
    assert torch.get_num_threads() == 3


@needs_cuda
@pytest.mark.parametrize("k", [64, 2**18])
def test_an_embedding_is_projected_without_waiting_for_the_gpu(k):
    ids = torch.randint(300, (4, 200), device="cuda")
    gradient = Lookup(ids, integers(4, 200, 128, device="cuda"), 300)

    def projected():
        total = SketchSum(2**25, False)
        gradient.project(core.Matrix(k, 1, 7), total, 1)
        return total.result()

    projected()  # loading a kernel may wait
    torch.cuda._sleep(2**31)
    has_slept = torch.cuda.current_stream().record_event()
    result = projected()
    assert not has_slept.query()
    Matrix.seeded(300 * 128, k, 1, 7).project(gradient.dense().flatten(1)).check(result)
