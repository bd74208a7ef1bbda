"""Several processes on one store. A group takes long to start, so each one does several jobs."""

import contextlib
import copy
import datetime
import signal
import time
import warnings

import jobs
import pytest
import torch
from jobs import exit_codes, expected, rows_on_disk, run
from reference import Matrix
from support import needs_cuda
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from sjlt.attribution import GradientSketcher, SketchStore, sketch_dataset, sketch_to_store
from sjlt.attribution._capture import rules
from sjlt.attribution._methods.gradients import Outer

K, SEED, SAMPLES = 16, 3, 11


@contextlib.contextmanager
def group(folder, rank, count, backend="gloo", **options):
    patience = datetime.timedelta(seconds=60)
    address = f"file://{folder}/group"
    distributed.init_process_group(backend, address, patience, count, rank, **options)
    try:
        yield
    finally:
        distributed.destroy_process_group()


def as_rank(folder, rank, count, work, *arguments):
    with group(folder, rank, count):
        work(folder, *arguments)


def on_ranks(count, work, folder, *arguments):
    """The exit codes of `work(folder, ...)`."""
    (folder / "group").unlink(missing_ok=True)
    return exit_codes(*[(as_rank, folder, rank, count, work, *arguments) for rank in range(count)])


def of_all_ranks(value):
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 7), nn.Linear(7, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()).cumsum(1)


class Net(nn.Module):
    """With a tied weight, a frozen layer and a buffer. No size divides by both 2 and 3."""

    def __init__(self, is_slow=False, recomputes=False):
        super().__init__()
        self.words, self.head = nn.Embedding(13, 6), nn.Linear(6, 13, bias=False)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head.weight, self.recomputes = self.words.weight, recomputes
        self.blocks[0].up.requires_grad_(False)
        self.register_buffer("scale", torch.tensor(0.1))
        self.power = nn.Parameter(torch.rand(6) + 1) if is_slow else None

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        x = x if self.power is None else x.sigmoid() ** self.power
        return (self.head(x) * self.scale).sin().sum((1, 2))


def sharded(model, shape=None, **options):
    shape = shape or (distributed.get_world_size(),)
    names = ("copies", "shards")[-len(shape) :]
    mesh = init_device_mesh(model.scale.device.type, shape, mesh_dim_names=names)
    for each in [*model.blocks, model]:
        fully_shard(each, mesh=mesh, **options)
    return model


def texts(device):
    return torch.randint(13, (SAMPLES, 5), generator=torch.Generator().manual_seed(0)).to(device)


def trained(model, ids):
    """One step on the same batch everywhere, which also shows that the model can train."""
    adam = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], eps=1e-3)
    model(ids).sum().backward()
    adam.step()
    adam.zero_grad()
    return adam


def true_sketches(model, ids, adam=None):
    trainable, rows = [each for each in model.parameters() if each.requires_grad], []
    for one in ids.split(1):
        parts = torch.autograd.grad(model(one), trainable)
        if adam:
            parts = [
                (0.9 * state["exp_avg"] + 0.1 * g)
                / ((0.999 * state["exp_avg_sq"] + 0.001 * g**2).sqrt() + 1e-3)
                for g, state in zip(parts, map(adam.state.get, trainable), strict=True)
            ]
        rows.append(torch.cat([each.flatten() for each in parts]).cpu())
    return Matrix.seeded(len(rows[0]), K, 1, SEED).project(torch.stack(rows)).value


def check_job(
    path, device, wrap, *, steps=False, tolerance=2**-22, samples=SAMPLES, slow_path="error", **kind
):
    """The model is in float64, so the only error is the store's rounding to float32."""
    torch.manual_seed(0)
    plain, ids = Net(**kind).to(device, torch.float64), texts(device)
    model, seen = wrap(copy.deepcopy(plain)), set()
    plain_adam, adam = (trained(each, ids) if steps else None for each in (plain, model))
    wanted = true_sketches(plain, ids, plain_adam)[:samples]
    first = next(model.parameters())
    kept = first.grad = torch.ones_like(first)

    def loss(rows):
        if not jobs.is_checking():
            seen.update(rows.tolist())
        return model(ids[rows])

    with (
        GradientSketcher(model, K, seed=SEED, optimizer=adam) as sketcher,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore" if kind.get("is_slow") else slow_path, ".*slow path")
        store = sketch_to_store(sketcher, range(samples), loss, path, batch_size=3, progress=False)
    errors = (store[:] - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.max() <= tolerance, (path.name, errors)
    assert sorted(row for own in of_all_ranks(seen) for row in own) == list(range(samples))
    assert first.grad is kept
    first.grad = None
    assert all(each.grad is None for each in model.parameters())
    if tolerance < 1e-6:
        for each in (plain, model):
            trained(each, ids)
        for own, other in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(own.full_tensor() if type(own) is DTensor else own, other)


def every_kind_of_model(folder, device):
    """11 samples in batches of 3 make uneven shares, and 2 samples leave ranks with none."""
    for name, wrap in (("plain", lambda x: x), ("ddp", DistributedDataParallel), ("fsdp", sharded)):
        check_job(folder / name, device, wrap)
        check_job(folder / f"{name}, few", device, wrap, samples=2)
        check_job(folder / f"{name}, slow steps", device, wrap, steps=True, is_slow=True)
    check_job(folder / "recomputed", device, sharded, steps=True, recomputes=True)
    check_job(folder / "kept", device, lambda x: sharded(x, reshard_after_forward=False))
    policy = MixedPrecisionPolicy(torch.float32)
    check_job(folder / "mixed", device, lambda x: sharded(x, mp_policy=policy), tolerance=1e-4)


@pytest.mark.parametrize("count", [2, 3])
def test_replicated_ddp_and_fsdp2_over_gloo(tmp_path, count):
    assert on_ranks(count, every_kind_of_model, tmp_path, "cpu") == [0] * count
    # How a model was spread is no part of a store, so one process finishes what they began.
    torch.manual_seed(0)
    model, ids = Net().double(), texts("cpu")
    for name in ("ddp", "fsdp"):
        before = SketchStore(tmp_path / name)[:]
        min((tmp_path / name).glob("*.safetensors")).unlink()
        with GradientSketcher(model, K, seed=SEED) as sketcher:
            job = range(SAMPLES), lambda rows: model(ids[rows]), tmp_path / name
            store = sketch_to_store(sketcher, *job, batch_size=2)
        torch.testing.assert_close(store[:], before)


@needs_cuda
def test_nccl_on_one_gpu(tmp_path):
    with group(tmp_path, 0, 1, "nccl", device_id=torch.device("cuda", 0)):
        every_kind_of_model(tmp_path, "cuda")


def with_ddp_and_no_buffers(folder):
    ignored = jobs.linear()
    ignored.register_buffer("own", torch.zeros(1), persistent=False)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(ignored, ["own"])
    for name, model in {"none": jobs.linear(), "ignored": ignored}.items():
        for _ in range(2):
            store = run(folder / name, model=DistributedDataParallel(model))
            assert torch.equal(store[:], expected(23))


def test_ddp_with_no_buffers_to_share(tmp_path):
    assert on_ranks(2, with_ddp_and_no_buffers, tmp_path) == [0, 0]


def with_a_faulty_rule_on_one_rank(folder):
    """That rank takes the slow path, while the other goes on."""
    if distributed.get_rank() == 1:
        right = rules.Linear.of_weight
        rules.Linear.of_weight = lambda rule, use: Outer(*(2 * x for x in right(rule, use)))
    for name, wrap in (("ddp", DistributedDataParallel), ("fsdp", sharded)):
        with warnings.catch_warnings(record=True) as caught:
            check_job(folder / name, "cpu", wrap, slow_path="always")
        assert any("plain autograd" in str(x.message) for x in caught) == distributed.get_rank()


def test_the_audit_under_ddp_and_fsdp2(tmp_path):
    assert on_ranks(2, with_a_faulty_rule_on_one_rank, tmp_path) == [0, 0]


def in_two_dimensions(folder):
    check_job(folder / "hybrid", "cpu", lambda x: sharded(x, (2, 2)))
    check_job(folder / "partly", "cpu", lambda x: sharded(x, reshard_after_forward=2), steps=True)


def test_fsdp2_with_copies_of_the_shards(tmp_path):
    assert on_ranks(4, in_two_dimensions, tmp_path) == [0] * 4


def run_until_killed(folder, victim, is_sharded):
    def seen(rows):
        batches.append(rows)
        if distributed.get_rank() == victim and len(batches) == 9:
            while not set(batches[0]) <= set(rows_on_disk(folder / "store")):
                time.sleep(0.01)
            jobs.die()

    batches, model = [], jobs.linear()
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)))
    jobs.with_shards_of(4)
    with pytest.raises(RuntimeError, match="another process of this job has failed or was killed"):
        run(folder / "store", 100, 2, seen, model)


def resume(folder):
    done, seen = rows_on_disk(folder / "store"), []
    store = run(folder / "store", 100, 7, seen.extend)
    assert torch.equal(store[:], expected(100))
    assert sorted(done + [row for own in of_all_ranks(seen) for row in own]) == list(range(100))


@pytest.mark.parametrize(
    ("count", "victim", "is_sharded", "next_count"),
    [(2, 0, False, 3), (3, 2, False, 2), (2, 1, True, 1), (3, 0, True, 2)],
)
def test_a_killed_rank(tmp_path, count, victim, is_sharded, next_count):
    codes = on_ranks(count, run_until_killed, tmp_path, victim, is_sharded)
    assert codes == [-signal.SIGKILL if rank == victim else 0 for rank in range(count)]
    assert len(rows_on_disk(tmp_path / "store")) >= 8
    with pytest.raises(ValueError, match="incomplete"):
        SketchStore(tmp_path / "store")
    assert on_ranks(next_count, resume, tmp_path) == [0] * next_count


def sketcher_of(model):
    return GradientSketcher(model, jobs.K, seed=jobs.SEED)


def with_bits_and_lengths(folder, is_sharded):
    def job(**options):
        model = jobs.linear()
        if is_sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        lengths = [row % 7 for row in range(40)]
        return run(folder / "store", 40, model=model, bits=4, lengths=lengths, **options)

    rows = job()[:]
    distributed.barrier()
    if distributed.get_rank() == 0:
        min((folder / "store").glob("0*.safetensors")).unlink()
    distributed.barrier()
    torch.testing.assert_close(job(max_tokens=12)[:], rows)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_bits_on_many_ranks(tmp_path, is_sharded):
    assert on_ranks(2, with_bits_and_lengths, tmp_path, is_sharded) == [0, 0]
    torch.testing.assert_close(
        SketchStore(tmp_path / "store")[:], run(tmp_path / "a", 40, bits=4)[:]
    )


def finish_late(folder):
    """Rank 0 takes longer than a group waits by default."""
    distributed.distributed_c10d.default_pg_timeout = datetime.timedelta(seconds=2)
    delays = [3] * (distributed.get_rank() == 0)
    store = run(folder / "store", seen=lambda rows: delays and time.sleep(delays.pop()))
    assert torch.equal(store[:], expected(23))


def test_a_rank_waits_for_a_late_one(tmp_path):
    assert on_ranks(2, finish_late, tmp_path) == [0, 0]


def disagree(folder):
    rank, model = distributed.get_rank(), jobs.linear()
    with pytest.raises(ValueError, match="as rank 0 does, but here seed is 1, not 0"):
        run(folder / "store", sketching={"seed": rank})
    model.weight.data += rank
    with pytest.raises(ValueError, match="the weights differ in weight"):
        run(folder / "store", model=model)
    data = jobs.inputs(23)[[0, 1, 2, 3 + rank, 4 - rank]]
    with pytest.raises(ValueError, match="same order, but here sample 3 is not rank 0's"):
        sketch_to_store(sketcher_of(jobs.linear()), data, None, folder / "store", batch_size=2)
    assert not (folder / "store").exists()
    with pytest.raises(ValueError, match="must share one folder"):
        run(folder / str(rank))
    with pytest.raises(ValueError, match="must be empty or a sketch store"):
        run(folder)

    fully_shard(model := jobs.linear(), mesh=init_device_mesh("cpu", (2,)))
    for options in ({}, {"model": model}):
        with pytest.raises(ZeroDivisionError if rank else RuntimeError, match=r"zero|failed"):
            run(folder / "store", seen=lambda rows: 1 / (1 - rank), **options)
    assert torch.equal(run(folder / "store", model=model)[:], expected(23))

    with GradientSketcher(model, jobs.K, seed=jobs.SEED) as sketcher:
        own = slice(4) if rank else slice(4, 23)
        batches = jobs.inputs(23)[own].split(3)
        sketches = sketch_dataset(sketcher, batches, lambda x: model(x)[:, 0], progress=False)
        assert torch.equal(sketches, expected(23)[own])
        with pytest.raises(RuntimeError, match="cannot record under FSDP2"):
            sketcher.record(model, batches[0])


def with_a_frozen_base(folder):
    base, head = nn.Linear(jobs.WIDTH, jobs.WIDTH, bias=False), jobs.linear()
    nn.init.eye_(base.weight).requires_grad_(False)
    model = nn.Sequential(fully_shard(base, mesh=init_device_mesh("cpu", (2,))), head)
    with GradientSketcher(model, jobs.K, seed=jobs.SEED) as sketcher:
        sketcher.record(lambda x: model(x)[:, 0], jobs.inputs(23)).sum().backward()
        assert torch.equal(sketcher.collect(), expected(23))
    assert torch.equal(run(folder / "store", model=model)[:], expected(23))


def test_only_frozen_weights_are_sharded(tmp_path):
    assert on_ranks(2, with_a_frozen_base, tmp_path) == [0, 0]


def test_a_mistake_on_one_rank_is_an_error_on_all(tmp_path):
    assert on_ranks(2, disagree, tmp_path) == [0, 0]


def write_with_a_model_that_counts(folder):
    def count(module, inputs):
        module.calls += 1

    def drift(module, inputs):
        module.scale *= 1.1

    ids = texts("cpu")
    for name, wrap in {"ddp": DistributedDataParallel, "fsdp": sharded}.items():
        torch.manual_seed(0)
        inner = Net()
        inner.register_buffer("calls", torch.tensor(0))
        inner.register_forward_pre_hook(count)
        model = wrap(inner)
        sketcher = GradientSketcher(model, K, seed=SEED)
        store = sketch_to_store(sketcher, ids, model, folder / name, batch_size=2)
        queries = sketch_dataset(sketcher, [ids], model)
        assert store.search(queries, 1)[1][:, 0].tolist() == list(range(SAMPLES))
        inner.calls.zero_()  # as the ranks have counted different batches
        inner.register_forward_pre_hook(drift)
        with pytest.raises(RuntimeError, match="the model writes to calls, scale as it runs"):
            sketch_to_store(sketcher, ids, model, folder / f"{name} drifts", batch_size=2)


def test_a_model_that_writes_to_itself(tmp_path):
    assert on_ranks(2, write_with_a_model_that_counts, tmp_path) == [0, 0]
