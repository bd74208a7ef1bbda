"""DistributedDataParallel gives every rank the matrix of rank 0."""

import os

import torch
from support import make, normal


def train_on_one_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    for device in devices:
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
    torch.distributed.destroy_process_group()


def test_ranks_that_were_seeded_differently(tmp_path):
    torch.multiprocessing.spawn(train_on_one_rank, (tmp_path / "store",), nprocs=2)
