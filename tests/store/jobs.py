"""A small job whose sketches are known, and processes that run it."""

import contextlib
import multiprocessing
import os
import signal
import traceback
from unittest import mock

import torch
from reference import Matrix
from torch import nn

from sjlt.attribution import GradientSketcher, sketch_to_store
from sjlt.attribution._store import writer

WIDTH, K, SEED = 6, 4, 5

# Importing PyTorch takes seconds, so one process does it, and the others are forked from that one.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "sjlt.attribution",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "scipy.sparse",
        "pytest",
        "filelock",
        "tqdm.auto",
    ]
)


def inputs(samples):
    """Small integers, so that every sum is exact in every dtype."""
    return torch.randint(
        -8, 9, (samples, WIDTH), generator=torch.Generator().manual_seed(1)
    ).float()


def linear(device="cpu"):
    """Its gradient is its input."""
    model = nn.Linear(WIDTH, 1, bias=False, device=device)
    nn.init.ones_(model.weight)
    return model


def expected(samples):
    return Matrix.seeded(WIDTH, K, 1, SEED).project(inputs(samples)).value.float()


def is_checking():
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    return not callers.isdisjoint({"_replay", "_check_alone"})


def run(
    path, samples=23, batch_size=3, seen=lambda rows: None, model=None, sketching=(), **options
):
    """`seen` gets the row numbers of each batch, but for those that are only checked."""
    model = model or linear()
    device = next(model.parameters()).device

    def loss(batch):
        if not is_checking():
            seen(batch[0].tolist())
        return model(batch[1].to(device))[:, 0]

    dataset = list(enumerate(inputs(samples)))
    with GradientSketcher(model, **{"proj_dim": K, "seed": SEED, **dict(sketching)}) as sketcher:
        options = {"batch_size": batch_size, "progress": False} | options
        return sketch_to_store(sketcher, dataset, loss, path, **options)


def store_of(path, sketches, dtype=torch.float32, bits=None, **options):
    """A store with these very rows."""
    layers = sketches if isinstance(sketches, dict) else {"": sketches}
    samples, k = next(iter(layers.values())).shape
    model = nn.ModuleDict({name or "a": nn.Linear(k, 1, bias=False) for name in layers})
    for each in model.values():
        nn.init.ones_(each.weight)
    # Each k columns of the matrix are a permutation with signs, which its transpose undoes.
    x = torch.stack(
        [
            own.float() @ Matrix.seeded(k, k, 1, SEED, number * k).dense("cpu").float()
            for number, own in enumerate(layers.values())
        ],
        1,
    )

    def loss(batch):
        return sum(each(batch[:, number])[:, 0] for number, each in enumerate(model.values()))

    options = {"seed": SEED, "per_layer": isinstance(sketches, dict)} | options
    with GradientSketcher(model, k, **options) as sketcher:
        return sketch_to_store(
            sketcher, x, loss, path, batch_size=samples, dtype=dtype, progress=False, bits=bits
        )


def rows_on_disk(path):
    names = (each.stem.split("-") for each in path.glob("*.safetensors"))
    return sorted(row for start, stop in names for row in range(int(start), int(stop)))


def contents(path):
    return {each.name: each.read_bytes() for each in path.iterdir()}


def with_shards_of(rows):
    """For a process of its own."""
    writer.SHARD_BYTES = rows * K * 4


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def started(*calls):
    """A process for each (function, arguments...), none of which outlives the block."""
    running = [processes.Process(target=_call, args=call) for call in calls]
    try:
        # An import in the fork server may start CUDA, which its children could then not use.
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
            for each in running:
                each.start()
        yield running
    finally:
        for each in running:
            if each.is_alive():
                each.kill()
                each.join()


def exit_codes(*calls):
    with started(*calls) as running:
        for each in running:
            each.join(120)
        return [each.exitcode for each in running]


def _call(function, *arguments):
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # for a DataLoader's workers
    function(*arguments)
