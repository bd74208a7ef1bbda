"""Sketches from other weights are refused, whichever tensor differs, and the error says how."""

from pathlib import Path

import jobs
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from sjlt.attribution import (
    Curvature,
    GradientSketcher,
    SketchStore,
    scores,
    sketch_dataset,
    sketch_to_store,
)
from sjlt.attribution._weights import all_weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:taking the slow path")


class Job:
    def __init__(self, path, model, data):
        self.path = path
        self.model = model.eval()
        self.data = data

    def loss(self, x):
        weight = next(self.model.parameters())
        x = x.to(weight) if x.is_floating_point() else x.to(weight.device)
        return self.model(x).flatten(1).sum(1)

    def sketcher(self):
        return GradientSketcher(self.model, 16, seed=0)

    def store(self):
        job = self.sketcher(), self.data, self.loss, self.path
        return sketch_to_store(*job, batch_size=4, progress=False)

    def queries(self, data=None):
        batches = [self.data[:2] if data is None else data]
        return sketch_dataset(self.sketcher(), batches, self.loss, progress=False)


def deep_job(path, device, layers=20):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)), nn.BatchNorm1d(4))
    model[1].requires_grad_(False)
    return Job(path, model.to(device), torch.randn(8, 4))


def test_the_last_bit_of_any_tensor_counts(tmp_path, device):
    job = deep_job(tmp_path, device)
    store = job.store()
    sketcher = job.sketcher()

    def search():
        return store.search(sketch_dataset(sketcher, [job.data[:1]], job.loss, progress=False))

    for name, tensor in job.model.state_dict(keep_vars=True).items():
        last_byte = tensor.data.view(-1).view(torch.uint8)[-tensor.itemsize]
        last_byte ^= 1  # which no version counts
        with pytest.raises(ValueError, match=rf"the weights differ in {name}\. To"):
            search()
        last_byte ^= 1
    assert search()[1].shape == (1, 8)


def test_queries_keep_the_weights_that_they_were_made_with(tmp_path, device):
    job = deep_job(tmp_path, device, layers=2)
    store = job.store()
    early = job.queries()
    job.model[0].weight.data += 1
    late = job.queries()
    assert store.search(early, 1)[0].shape == (2, 1)
    with pytest.raises(ValueError, match=r"the weights differ in 0\.weight"):
        store.search(late)


def test_recorded_queries_from_other_matrices(tmp_path, device):
    job = deep_job(tmp_path, device)
    store = job.store()
    for layer in job.model[:-1]:
        layer.weight.data.normal_()
    sketcher = job.sketcher()
    sketcher.record(job.loss, job.data).sum().backward()
    with pytest.raises(ValueError, match="the weights differ"):
        store.search(sketcher.collect())


@pytest.mark.parametrize("folder", ["store_format1/whole", "store_format2/bits4"])
def test_the_checksums_of_earlier_formats_count(device, folder):
    store = SketchStore(Path(__file__).parents[1] / folder)
    model = jobs.linear(device)

    def search():
        sketcher = GradientSketcher(model, store[0].numel(), seed=jobs.SEED)
        batches = [jobs.inputs(2).to(model.weight)]
        return store.search(sketch_dataset(sketcher, batches, lambda x: model(x)[:, 0]))

    assert search()[1].shape == (2, 10)
    model.bfloat16()
    with pytest.raises(ValueError, match=r"differ in weight \(a change of the model's dtype would"):
        search()


def test_many_tensors_take_few_kernels():
    class Counting(TorchDispatchMode):
        kernels = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.kernels += not func.is_view
            return func(*args, **kwargs or {})

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(50)))
    all_weights(model)
    with Counting() as counting:
        assert len(all_weights(model).checksums) == 100
    assert 0 < counting.kernels <= 8


def test_the_error_names_another_dtype(tmp_path, device):
    job = deep_job(tmp_path / "store", device, layers=2)
    store = job.store()
    Curvature(store).save(tmp_path / "curvature")
    job.model.bfloat16()
    cause = r"the model's dtype differs: 0.weight, 0.bias, 1.weight and 5 more are in "
    with pytest.raises(ValueError, match=rf"queries, {cause}bfloat16, not float32\. To"):
        store.search(job.queries())
    with pytest.raises(ValueError, match=rf"There, {cause}float32, not bfloat16\. Choose"):
        job.store()
    queries = job.queries()
    with pytest.raises(ValueError, match=rf"curvature, {cause}float32, not bfloat16"):
        scores(queries, queries, "influence", curvature=Curvature.load(tmp_path / "curvature"))


def test_the_error_names_what_is_trainable(tmp_path):
    job = deep_job(tmp_path, "cpu", layers=2)
    store = job.store()
    job.model[0].bias.requires_grad_(False)
    job.model[1].requires_grad_(True)
    message = "1.weight, 1.bias are trainable, not frozen, and 0.bias is frozen, not trainable"
    with pytest.raises(ValueError, match=message):
        store.search(job.queries())
    with pytest.raises(ValueError, match=r"There, 0\.bias is trainable, not frozen; 1\.weight"):
        job.store()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_table_with_a_max_norm(tmp_path, device, kind, dtype):
    model = nn.Sequential(kind(500, 8, max_norm=1.0), nn.Linear(8, 3), nn.Tanh()).to(device, dtype)
    job = Job(tmp_path, model, torch.randint(250, (12, 20)))
    before = model[0].weight.clone()
    store = job.store()
    assert not torch.equal(model[0].weight, before)
    job.queries(torch.arange(500).view(2, -1))
    assert store.search(job.queries(), 1)[1][:, 0].tolist() == [0, 1]
    assert len(job.store()) == 12
    model[0].weight.data[7, 0] *= -1
    with pytest.raises(ValueError, match=r"differ in 0\.weight \(.* Embedding\(max_norm=\)"):
        store.search(job.queries())


def test_a_model_that_writes_to_its_own_tensors(tmp_path, device):
    model = nn.Linear(4, 1, device=device)
    model.register_buffer("calls", torch.zeros((), device=device))

    def count(module, inputs):
        module.calls += 1

    model.register_forward_pre_hook(count)
    job = Job(tmp_path, model, torch.randn(8, 4))
    with pytest.warns(UserWarning, match="the model wrote to calls as it was sketched"):
        store = job.store()
    for use in (job.store, lambda: store.search(job.queries())):
        with pytest.raises(ValueError, match=r"in calls \(the model writes to its own tensors"):
            use()
