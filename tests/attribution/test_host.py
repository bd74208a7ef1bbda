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
from sjlt.attribution._sketcher import internals
from sjlt.attribution._sketching import batches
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


@pytest.mark.parametrize(
    ("changed", "given_pinned"),
    [
        ((), [False, True, True, True]),
        ((0,), [False, False, False, False]),
        ((2,), [False, True, True, False, False]),
    ],
)
def test_no_sketch_comes_from_pinned_memory_that_the_loss_wrote_to(
    changed, given_pinned, monkeypatch
):
    """Marked copies stand for pinned ones, and a write spoils what was read from them."""

    def marked_copy(tensor):
        copy = tensor.clone()
        copy.stands_for_pinned = True
        return copy

    monkeypatch.setattr(batches, "pinned_if_plain", marked_copy)
    model = torch.nn.Linear(5, 1)
    were_pinned = []

    def loss(batch):
        number, x = batch
        is_pinned = hasattr(x, "stands_for_pinned")
        were_pinned.append(is_pinned)
        moved = x.clone()
        if number in changed:
            x.zero_()
        is_overtaken = is_pinned and number in changed
        return model((x if is_overtaken else moved) + torch.randn(5))[:, 0]

    data = torch.randn(4, 3, 5)
    sketcher = GradientSketcher(model, 16, seed=0, audit="never")
    torch.manual_seed(1)
    with internals(sketcher).sketching_batches(loss) as sketching:
        found = [sketching.sketch_pinned((n, x.clone()))[0] for n, x in enumerate(data)]
    assert were_pinned == given_pinned
    torch.manual_seed(1)
    wanted = sketch_dataset(
        sketcher, [(n, x.clone()) for n, x in enumerate(data)], loss, progress=False
    )
    assert torch.cat(found).equal(wanted)
