"""The host's share of a batch, which must not wait for the GPU or for other threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import Matrix
from support import integers, needs_cuda

from sjlt._core import matrix as core
from sjlt._core.tokens import SketchSum
from sjlt.attribution import GradientSketcher, sketch_dataset
from sjlt.attribution._methods.gradients import Lookup
from sjlt.attribution._threads import MAX_SERIAL_BYTES, threads_for_copy


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="needs OpenMP")
def test_only_a_small_copy_and_only_its_own_thread_go_without_others(restore_threads):
    torch.set_num_threads(3)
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


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x[:, :, ::2],
    "expanded": lambda x: x[:, :1].expand_as(x),
}


def moved_by_a_loss(x, move, device):
    model = torch.nn.Linear(3, 1, device=device)
    moved = []

    def loss(batch):
        moved.append(move(batch["x"]))
        return model(torch.ones(len(x), 3, device=device))[:, 0]

    sketcher = GradientSketcher(model, 16, seed=0, audit="never")
    sketch_dataset(sketcher, [{"x": x}], loss, progress=False)
    return moved[0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float16}, {"memory_format": torch.channels_last}], ids=str
)
def test_a_move_that_does_not_block_gives_what_pytorch_gives(device, layout, options):
    x = LAYOUTS[layout](torch.randn(4, 3, 6, 5))
    found = moved_by_a_loss(x, lambda x: x.to(device, non_blocking=True, **options), device)
    wanted = x.to(device, **options)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_stride=True)
    assert (found is x) == (wanted is x)


def test_a_move_that_stays_on_the_cpu_copies_nothing(device):
    x = torch.randn(4, 3)
    assert moved_by_a_loss(x, lambda x: x.to(torch.float32, non_blocking=True), device) is x


@needs_cuda
@pytest.mark.parametrize("method", ["to", "cuda"])
def test_a_large_batch_moves_without_waiting_for_the_gpu(method):
    x = torch.randn(4, 2**22)
    have_waited = []

    def move(x):
        torch.cuda._sleep(2**31)
        has_slept = torch.cuda.current_stream().record_event()
        moved = getattr(x, method)("cuda", non_blocking=True)
        have_waited.append(has_slept.query())
        return moved

    moved_by_a_loss(x, move, "cuda")  # allocating may wait
    assert moved_by_a_loss(x, move, "cuda").cpu().equal(x)
    assert not have_waited[-1]
