"""DistributedDataParallel and DTensors, over gloo and NCCL on the loopback interface."""

import copy
import os

import pytest
import torch
from support import concatenated, integers, make, needs_cuda, normal
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import sjlt
from sjlt._inputs import distributed

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def join(rank, store, ranks, backend="gloo"):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=ranks)


def leave():
    torch.distributed.barrier()
    # At an ordinary exit, a gloo thread that still holds a tensor can abort the process.
    os._exit(0)


def train_on_one_rank(rank, store):
    join(rank, store, 2)
    for device in DEVICES:
        for form in ("seeded", "tables"):
            proj, _ = make(form, 30, 8, 3, device, seed=100 + rank)
            _, first_ranks = make(form, 30, 8, 3, device, seed=100)
            layer = torch.nn.Linear(30, 30, device=device)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(layer, proj))
            x = normal(4, 30, device=device)
            y = model(x)
            first_ranks.project(layer(x)).check(y)
            y.sum().backward()
            torch.testing.assert_close(
                layer.bias.grad, 4 * first_ranks.dense(device).sum(0).float()
            )
            assert proj.seed == (100 if form == "seeded" else None)
            with pytest.raises(ValueError, match="fails its checksum"):
                torch.distributed.all_reduce(proj.sizes_and_seed, async_op=True)
            first_ranks.project(x).check(proj(x))
    leave()


def test_ranks_that_were_seeded_differently(tmp_path):
    torch.multiprocessing.spawn(train_on_one_rank, (tmp_path / "store",), nprocs=2)


def placed(whole, mesh, *placements):
    """Needs no communication, since every rank has the whole."""
    local = whole
    for axis, placement in enumerate(placements):
        size, rank = mesh.size(axis), mesh.get_local_rank(axis)
        if placement.is_shard():
            empty = local.narrow(placement.dim, 0, 0)
            local = [*local.chunk(size, placement.dim), *[empty] * size][rank]
        elif placement == Partial("avg"):
            local = local * (size if rank == 0 else 0)
        elif placement == Partial():
            local = local * (size if rank == 0 else -1)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def check_fsdp(mesh, **options):
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    twin, x = copy.deepcopy(model), normal(4, 5)
    fully_shard(model, mesh=mesh, **options)
    model(x.to(mesh.device_type)).sum().backward()
    twin(x).sum().backward()
    sharded, whole = ([p.grad[None] for p in each.parameters()] for each in (model, twin))
    assert sharded[0].placements[-1] == Shard(1)
    torch.testing.assert_close(*(sjlt.project(each, 16, 2, seed=1) for each in (sharded, whole)))


def check_placements(mesh, device):
    shapes = [(7, 50), (1, 30), (9,), (4, 4), (300,), (5, 3)]
    wholes = [integers(3, *shape, dtype=torch.bfloat16, device=device) for shape in shapes]
    kinds = [Shard(1), Shard(1), Replicate(), Partial(), Shard(1)]
    grads = [
        placed(each, mesh, *[kind] * mesh.ndim) for each, kind in zip(wholes, kinds, strict=False)
    ]
    for form in ("seeded", "tables"):
        proj, matrix = make(form, concatenated(wholes).shape[1], 50, 3, device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = proj([*grads, wholes[-1]])
        matrix.project(concatenated(wholes), parts=4 * len(wholes)).check(y)
        assert sum(event.name.startswith("c10d::") for event in profile.events()) == mesh.ndim
        proj, matrix = make(form, 300, 50, 3, device)
        matrix.project(wholes[4], parts=4).check(proj(grads[4]))


def check_same_as_whole(grads, wholes, device):
    for form in ("seeded", "tables"):
        proj, matrix = make(form, concatenated(wholes).shape[1], 50, 3, device)
        matrix.project(concatenated(wholes), parts=20).check(proj(grads))


def check_other_placements(mesh, device):
    whole, wide = integers(3, 5, 7, 2, device=device), normal(3, 9, dtype=torch.float64)
    kinds = [Shard(0), Shard(2), Shard(3), Partial("avg"), Partial("max")]
    distributed.NUMBERS_PER_COPY = 100
    for kind in kinds if device == "cpu" else kinds[:-1]:
        for first in (kind, Shard(1))[: mesh.ndim]:
            grads = [placed(whole, mesh, *[first, kind][-mesh.ndim :]), wide.to(device)]
            check_same_as_whole(grads, [whole.cpu(), wide], device)


def check_two_meshes(mesh):
    wholes = [integers(2, 7, 3), integers(2, 5)]
    overlapping = [mesh, mesh["shards"]]
    grads = [
        placed(whole, each, *[Shard(1)] * each.ndim)
        for whole, each in zip(wholes, overlapping, strict=True)
    ]
    check_same_as_whole(grads, wholes, "cpu")

    stages = [DeviceMesh("cpu", ranks) for ranks in ([0, 1], [2, 3])]
    grads = [
        distribute_tensor(whole, each, [kind])
        for whole, each, kind in zip(wholes, stages, [Shard(1), Replicate()], strict=True)
    ]
    check_same_as_whole(grads, wholes, "cpu")


def check_different_matrices(rank, mesh):
    grads, seed = [placed(integers(2, 30), mesh, *[Shard(1)] * mesh.ndim)], 7 + (rank == 1)
    calls = [make(form, 30, 8, 3, "cpu", seed)[0] for form in ("seeded", "tables")]
    for call in (*calls, lambda grads: sjlt.project(grads, 8, seed=seed)):
        with pytest.raises(RuntimeError, match="the ranks have different matrices"):
            call(grads)


def check_different_plain_tensors(rank, mesh):
    whole, plain = integers(2, 30), normal(2, 40)
    shard = placed(whole, mesh, *[Shard(1)] * mesh.ndim)
    own = plain.clone()
    own[1] *= 2 if rank == 1 else 1
    with pytest.raises(RuntimeError, match=r"plain tensors .* differ between the ranks"):
        sjlt.project([shard, own], 8, seed=0)
    rounded = plain.bfloat16().float() if rank == 1 else plain
    for same in (rounded, plain * 1e-23, plain * 1e30, plain * torch.nan):
        y, expected = (sjlt.project([each, same], 8, seed=0) for each in (shard, whole))
        torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def project_on_one_rank(rank, store, shape):
    join(rank, store, torch.Size(shape).numel())
    torch.manual_seed(0)
    if hasattr(torch.cpu.Stream, "record_event"):  # else FSDP2 cannot run on the CPU
        check_fsdp(
            init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
        )
    for device in DEVICES:
        if device == "cuda":
            torch.cuda.set_device(0)
        mesh = init_device_mesh(device, shape)
        check_placements(mesh, device)
        check_other_placements(mesh, device)
    check_different_matrices(rank, init_device_mesh("cpu", shape))
    check_different_plain_tensors(rank, init_device_mesh("cpu", shape))
    if len(shape) == 2:
        check_two_meshes(init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")))
    leave()


@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2)], ids=str)
def test_dtensors_give_the_answer_of_one_machine(tmp_path, shape):
    ranks = torch.Size(shape).numel()
    torch.multiprocessing.spawn(project_on_one_rank, (tmp_path / "store", shape), nprocs=ranks)


def project_offloaded_gradients(rank, store):
    torch.cuda.set_device(0)
    join(rank, store, 1, "nccl")
    check_fsdp(init_device_mesh("cuda", (1,)), offload_policy=CPUOffloadPolicy())
    leave()


@needs_cuda
def test_gradients_on_the_cpu_with_a_mesh_over_nccl(tmp_path):
    torch.multiprocessing.spawn(project_offloaded_gradients, (tmp_path / "store",), nprocs=1)


def check_received(rank, sent):
    for proj, state, matrix in sent:
        x = normal(2, 30)
        matrix.project(x).check(proj(x))
        matrix.project(x).check(torch.func.functional_call(proj, state, x))


@needs_cuda
def test_a_module_on_the_gpu_reaches_another_process():
    made = [make(form, 30, 8, 3, "cuda") for form in ("seeded", "tables")]
    sent = [(proj, proj.state_dict(), matrix) for proj, matrix in made]
    torch.multiprocessing.spawn(check_received, (sent,), nprocs=1)
