"""DistributedDataParallel and DTensors, over gloo on the loopback interface."""

import copy
import os

import pytest
import torch
from support import concatenated, integers, make, normal
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import sjlt

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def join(rank, store, ranks):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)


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
        elif placement.is_partial():
            local = local * (size if rank == 0 else -1)
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())


def check_fsdp(mesh):
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    twin, x = copy.deepcopy(model), normal(4, 5)
    fully_shard(model, mesh=mesh)
    for each in (model, twin):
        each(x).sum().backward()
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
    for kind in (Shard(0), Shard(2), Partial("max")):
        with pytest.raises(ValueError, match=r"must be placed as Shard\(1\)"):
            sjlt.project([placed(wholes[3], mesh, *[kind] * mesh.ndim)], 8, seed=0)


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
        check_placements(init_device_mesh(device, shape), device)
    leave()


@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2)], ids=str)
def test_dtensors_give_the_answer_of_one_machine(tmp_path, shape):
    ranks = torch.Size(shape).numel()
    torch.multiprocessing.spawn(project_on_one_rank, (tmp_path / "store", shape), nprocs=ranks)
