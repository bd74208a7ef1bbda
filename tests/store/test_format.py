"""The formats that docs/store-format.md defines. The frozen stores must never be written anew."""

import hashlib
import random
import shutil
import warnings
from pathlib import Path
from unittest import mock

import jobs
import numpy as np
import pytest
import safetensors.torch
import torch
from jobs import contents, run
from reference import Matrix
from torch import nn

from sjlt.attribution import (
    GradientSketcher,
    Index,
    SketchStore,
    scores,
    self_scores,
    sketch_dataset,
    sketch_to_store,
)
from sjlt.attribution._job.digests import digest_of
from sjlt.attribution._store import writer
from sjlt.attribution._store.checksums import Checksums, checksum

FROZEN = Path(__file__).parents[1] / "store_format1"


@pytest.mark.parametrize(
    ("name", "options"),
    [("whole", {}), ("layers", {"dtype": torch.bfloat16, "sketching": {"per_layer": True}})],
)
def test_the_frozen_stores_open_and_resume(tmp_path, device, name, options):
    def rows(store):
        return (store[:][""] if options else store[:]).float()

    assert torch.equal(rows(SketchStore(FROZEN / name)), jobs.expected(23))
    copy, seen = shutil.copytree(FROZEN / name, tmp_path / name), []
    min(copy.glob("*.safetensors")).unlink()
    with pytest.warns(UserWarning, match="format 1 has no digests"):
        store = run(copy, batch_size=5, seen=seen.extend, model=jobs.linear(device), **options)
    assert seen == list(range(10))
    assert torch.equal(rows(store), jobs.expected(23))
    assert contents(FROZEN / name).items() <= contents(copy).items()


def frozen_job(path, device="cpu", **options):
    """With samples of many kinds and noise in each place, so that digests and seeds must stay."""
    model, x = jobs.linear(device), jobs.inputs(23)

    class Samples:
        def __len__(self):
            return 23

        def __getitem__(self, row):
            text = {"text": "é" * row, "ids": [row] * 20, "array": x[row].numpy(), "bytes": b"a"}
            return x[row] + random.randrange(3), text, x[row].bfloat16(), {row}, Path("a"), 0.5

    def collate(samples):
        return torch.stack([each[0] for each in samples]) + random.randrange(3)

    def loss(batch):
        return model(batch.to(device) + random.randrange(3))[:, 0]

    sketcher = GradientSketcher(model, 12, seed=jobs.SEED, per_layer="bits" not in options)
    with warnings.catch_warnings(), mock.patch.object(writer, "SHARD_BYTES", 280):
        warnings.simplefilter("error", UserWarning)
        return sketch_to_store(
            sketcher, Samples(), loss, path, batch_size=6, collate_fn=collate, **options
        )


SECOND = {"layers": {"dtype": torch.bfloat16}} | {f"bits{n}": {"bits": n} for n in (1, 2, 4)}


@pytest.mark.parametrize("name", SECOND)
@pytest.mark.parametrize("number", [2, 3])
def test_the_frozen_stores_of_later_formats(tmp_path, device, number, name):
    frozen = FROZEN.with_name(f"store_format{number}")
    wanted = safetensors.torch.load_file(frozen / "rows.safetensors")[name]
    wanted = {"": wanted} if name == "layers" else wanted
    torch.testing.assert_close(SketchStore(frozen / name)[:], wanted)
    copy = shutil.copytree(frozen / name, tmp_path / name)
    min(copy.glob("0*.safetensors")).unlink()
    torch.testing.assert_close(frozen_job(copy, device, **SECOND[name])[:], wanted)


def frozen_index_job(device="cpu"):
    """A model whose table shrinks, its texts and its loss."""
    model = nn.Sequential(nn.Embedding(600, 4), nn.Linear(4, 3), nn.Tanh(), nn.LayerNorm(3))
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel()).view_as(parameter) * 7 % 11 - 5) / 8
    texts = torch.arange(100).view(20, 5) * 37 % 600
    model.to(device)
    return model, texts, lambda ids: model(ids.to(device))[..., 0].square().sum(1)


def results_of(index, texts, loss):
    """With a fixed damping, as a later release may choose a better one."""
    queries = sketch_dataset(
        index.sketcher, [texts[:3].flip(0) + 1, texts[:2]], loss, progress=False
    )
    options = {"kind": "influence", "damping": 0.5, "curvature": index.curvature}
    return {
        "rows": index.store[:],
        "queries": queries,
        "cosines": scores(queries, index.store, "cosine"),
        "influence": scores(queries, index.store, **options),
        "self": self_scores(index.store, **options),
    }


def test_the_frozen_index_opens_and_resumes(tmp_path, device):
    frozen = FROZEN.with_name("index_format1")
    wanted = safetensors.torch.load_file(frozen / "results.safetensors")
    model, texts, loss = frozen_index_job(device)
    copy = shutil.copytree(frozen / "index", tmp_path / "index")
    assert "0.narrow_directions" in safetensors.torch.load_file(copy / "curvature.safetensors")

    def check(index):
        for name, found in results_of(index, texts, loss).items():
            # Another device may round a few numbers of a new row to the next level.
            assert (found - wanted[name]).norm() <= 0.01 * wanted[name].norm(), name
        assert index.search(texts[4:7], 1, kind="cosine")[1].flatten().tolist() == [4, 5, 6]

    check(Index(copy, model, loss))
    min(copy.glob("store/0*.safetensors")).unlink()
    check(Index.build(copy, model, texts, loss, batch_size=5, proj_dim=64, bits=4, progress=False))
    for name in ("factors.safetensors", "curvature.safetensors"):
        assert (copy / name).read_bytes() == (frozen / "index" / name).read_bytes()


def job_with_adam(device):
    model = nn.Sequential(jobs.linear(device), nn.Linear(1, 1, bias=False, device=device))
    nn.init.ones_(model[1].weight)
    adam = torch.optim.Adam(model.parameters(), betas=(0.5, 0.75), eps=0.25)
    for each in model.parameters():
        moments = {"exp_avg": torch.ones_like(each), "exp_avg_sq": torch.full_like(each, 4)}
        adam.state[each] = {"step": torch.tensor(1.0), **moments}
    sketching = {"per_layer": True, "optimizer": adam}
    return {"model": model, "dtype": torch.float16, "sketching": sketching}


@pytest.mark.filterwarnings("ignore:a store of format 1")
def test_the_frozen_store_of_adams_steps(tmp_path, device):
    x = jobs.inputs(23).double()
    g = torch.cat([x, x.sum(1, keepdim=True)], 1)
    steps = (0.5 + 0.5 * g) / ((3 + 0.25 * g**2).sqrt() + 0.25)
    wanted = {
        "0": Matrix.seeded(6, jobs.K, 1, jobs.SEED).project(steps[:, :6]).value.half(),
        "1": Matrix.seeded(1, jobs.K, 1, jobs.SEED, 6).project(steps[:, 6:]).value.half(),
    }
    torch.testing.assert_close(SketchStore(FROZEN / "steps")[:], wanted)
    copy = shutil.copytree(FROZEN / "steps", tmp_path / "steps")
    max(copy.glob("*.safetensors")).unlink()
    torch.testing.assert_close(run(copy, **job_with_adam(device))[:], wanted)


def test_a_checksum_is_as_defined(device):
    tensor = torch.randn(7, 100_001).half()
    data = tensor.numpy().tobytes()
    words = np.frombuffer(data + bytes(-len(data) % 2**18), "<i4").reshape(-1, 2**16)
    sums = words.astype("<i8") @ np.frombuffer(hashlib.shake_128(b"sjlt").digest(2**19), "<i8")
    digest = hashlib.sha256(b"torch.float16 [7, 100001]" + sums.tobytes())
    assert checksum(tensor.to(device)) == digest.hexdigest()[:16]


def test_tensors_that_are_summed_together_keep_their_checksums(device):
    def as_defined(tensor):
        data = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        words = np.frombuffer(data + bytes(-len(data) % 2**18), "<i4").reshape(-1, 2**16)
        sums = words.astype("<i8") @ np.frombuffer(hashlib.shake_128(b"sjlt").digest(2**19), "<i8")
        kind = f"{tensor.dtype} {list(tensor.shape)}".encode()
        return hashlib.sha256(kind + sums.tobytes()).hexdigest()[:16]

    dtypes = torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.bool
    tensors = {
        f"{size} {dtype}": (9 * torch.randn(size + 1)).to(device, dtype)[1:]
        for size in (3, 2**16, 1, 0, 700_001, 5, 2**17)
        for dtype in dtypes
    }
    square = torch.randn(4, 4, device=device)
    tensors |= {"square": square, "tied": square.detach(), "turned": square.T, "row": square[0]}
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        found = Checksums(tensors)
    assert dict(found) == {name: as_defined(tensor) for name, tensor in tensors.items()}


def test_a_view_has_the_checksum_of_its_values():
    numbers = torch.tensor([[1 + 2j, 3 - 4j]])
    for view in (numbers[:, 1], numbers.conj(), numbers.conj().imag[:, 1]):
        assert checksum(view) == checksum(torch.tensor(view.tolist()))


def test_the_digest_of_a_masked_array_is_that_of_its_filled_values():
    masked = np.ma.masked_greater(np.arange(4.0), 1)
    assert digest_of(masked) == digest_of(masked.filled())
