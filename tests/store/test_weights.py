"""Sketches from other weights are refused, whichever tensor differs, and the error says how."""

import copy
from pathlib import Path

import jobs
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from sjlt.attribution import (
    Curvature,
    GradientSketcher,
    Index,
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


def test_a_table_with_a_max_norm_that_is_also_the_head(tmp_path, device):
    table = nn.Embedding(500, 8, max_norm=1.0, device=device)
    job = Job(tmp_path, table, torch.randint(500, (40, 9)))
    job.loss = lambda ids: (table(ids.to(device)) @ table.weight.T).logsumexp(2).sum(1)
    with pytest.raises(RuntimeError, match="the model writes to weight as it runs"):
        job.store()


def self_writing_job(path, device, write, samples=8):
    """`write` runs before each forward pass, and may return another input."""
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).to(device)
    model.register_buffer("seen", torch.zeros((), device=device))
    model.register_forward_pre_hook(lambda module, inputs: write(module, inputs[0]))
    return Job(path, model, torch.randn(samples, 4))


def count(model, x):
    model.seen += len(x)


def prune(model, x):
    model[0].weight.data[:, 0] = 0


@pytest.mark.parametrize("write", [count, prune])
def test_writes_that_move_no_row(tmp_path, device, write):
    job = self_writing_job(tmp_path, device, write)
    at_start = copy.deepcopy(job.model.state_dict())
    store = job.store()
    for _ in range(2):
        assert store.search(job.queries(), 1)[1][:, 0].tolist() == [0, 1]
        assert len(job.store()) == 8
        job.model.load_state_dict(at_start)
    job.model[0].weight.data[0, 1] += 1
    with pytest.raises(ValueError, match=r"the weights differ in 0\.weight"):
        store.search(job.queries())


def test_an_index_of_a_model_that_counts(tmp_path, device):
    job = self_writing_job(tmp_path, device, count)
    Index.build(tmp_path, job.model, job.data, job.loss, batch_size=4, progress=False)
    job.model.seen.zero_()
    index = Index(tmp_path, job.model, job.loss)
    assert index.search(job.data[:2], 1, kind="cosine")[1][:, 0].tolist() == [0, 1]


def test_writes_that_move_the_rows_stop_a_job_at_once(tmp_path, device):
    observer = torch.ao.quantization.FakeQuantize(quant_min=0, quant_max=15)
    model = nn.Sequential(nn.Linear(4, 3), observer, nn.Tanh()).to(device)
    job = Job(tmp_path, model, torch.randn(64, 4))
    with pytest.raises(RuntimeError, match=r"writes to 1\.activation.* depends on the samples"):
        job.store()
    assert not jobs.rows_on_disk(tmp_path)
    observer.disable_observer()
    assert len(job.store()) == 64


def test_writes_that_move_the_rows_only_late_in_a_job(tmp_path, device):
    def scale_to_largest(model, x):
        model.seen.copy_(model.seen.maximum(x.abs().max().clamp_min(10)))
        return x / model.seen

    job = self_writing_job(tmp_path, device, scale_to_largest, samples=1000)
    job.data[900, 0] = 100
    with pytest.raises(RuntimeError, match="the model writes to seen as it runs, and the rows"):
        job.store()
    job.model.seen.zero_()
    with pytest.raises(ValueError, match="its rows may be wrong"):
        job.store()
    with pytest.raises(ValueError, match="is incomplete"):
        SketchStore(tmp_path)
