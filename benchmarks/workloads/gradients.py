"""Lists of gradients, GraSS, FactGraSS, and what sketching adds to a training step."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn

import sjlt
from benchmarks.workloads.comparisons import Comparison, check, compare, seconds
from sjlt.attribution import GradientSketcher, next_token_losses

K = 4096


def gpt2(device: str) -> nn.Module:
    import transformers

    with torch.device(device):
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))


def flattened(grads: list[Tensor]) -> Tensor:
    return torch.cat([each.flatten(1) for each in grads], 1)


def whole_model(dtype: torch.dtype, c: int, device: str) -> Iterator[Comparison]:
    shapes = [parameter.shape for parameter in gpt2("meta").parameters()]
    grads = [torch.randn(8, *shape, dtype=dtype, device=device) for shape in shapes]
    d = sum(shape.numel() for shape in shapes)
    name = f"GPT-2's {len(shapes)} tensors, batch 8, {str(dtype)[6:]}, c = {c}"
    for label, proj, target, moved in [
        (
            name,
            sjlt.SJLTProjection(d, K, c, device=device),
            "1.3 × floor",
            8 * (d + K) * dtype.itemsize,
        ),
        (f"{name}, GraSS", sjlt.GraSSProjection(d, K, c, device=device), "", None),
    ][: 2 if c == 1 else 1]:
        check(label, proj(grads), proj(flattened(grads)), max(torch.finfo(dtype).eps, 1e-4))
        calls = {
            "sjlt": lambda proj=proj: proj(grads),
            "after torch.cat": lambda proj=proj: proj(flattened(grads)),
        }
        yield compare(label, target, device, calls, moved)


def cpu_lists(device: str) -> Iterator[Comparison]:
    """Many small tensors, where a call for each would cost k apiece."""
    for width, k, c in [(64, 2**18, 1), (64, 2**18, 4), (64, K, 1), (10_000, K, 4)]:
        grads = [torch.randn(4, width) for _ in range(300)]
        whole = flattened(grads)
        proj = sjlt.SJLTProjection(whole.shape[1], k, c, device=device)
        name = f"300 tensors of (4, {width:,}), k = {k:,}, c = {c}"
        check(name, proj(grads), proj(whole), 1e-6)
        calls = {
            "sjlt": lambda proj=proj, grads=grads: proj(grads),
            "one tensor": lambda proj=proj, whole=whole: proj(whole),
            "after torch.cat": lambda proj=proj, grads=grads: proj(flattened(grads)),
        }
        yield compare(name, "0.5" if k > K else "", device, calls)


def factgrass(device: str) -> Comparison:
    pairs = torch.randn(8, 2, 4, 1024, 4096, dtype=torch.float16, device=device)
    rotation = itertools.cycle([tuple(pair) for pair in pairs])
    proj = sjlt.FactGraSSProjection(4096, 4096, K, device=device, seed=0)
    whole = sjlt.SJLTProjection(4096**2, K, device=device)
    tables = sjlt.SJLTProjection(4 * K, K, device=device, seed=0)
    rows, signs = tables.rand_indices[:, 0].expand(4, -1), tables.rand_signs[:, 0].half()
    input_mask, output_mask = proj.input_mask, proj.output_mask

    def plain(a: Tensor, delta: Tensor) -> Tensor:
        kept = delta.index_select(2, output_mask).mT @ a.index_select(2, input_mask)
        return a.new_zeros(4, K).scatter_add_(1, rows, kept.flatten(1) * signs)

    def formed(a: Tensor, delta: Tensor) -> Tensor:
        return whole((delta.mT @ a).flatten(1))

    check("FactGraSS", proj(*pairs[0]), plain(*pairs[0].double()), 1e-5)
    methods = {"sjlt": proj, "forming the gradient": formed, "plain PyTorch": plain}
    calls = {
        name: lambda method=method: method(*next(rotation)) for name, method in methods.items()
    }
    return compare("FactGraSS, 4 × 1,024 tokens, 4096 × 4096, float16", "10; 1", device, calls)


def lists(device: str) -> Iterator[Comparison]:
    for dtype, c in itertools.product((torch.float32, torch.bfloat16), (1, 4)):
        yield from whole_model(dtype, c, device)
    yield factgrass(device)


def training(device: str) -> Iterator[Comparison]:
    for batch in (8, 16):
        yield from training_steps(batch, device)


def training_steps(batch: int, device: str) -> Iterator[Comparison]:
    """Steps of GPT-2 on 1,024 tokens a sample under bfloat16 autocast, with fused AdamW."""
    model = gpt2(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(50_257, (batch, 1024), device=device)

    def loss(ids: Tensor) -> Tensor:
        return next_token_losses(model(ids).logits, ids)

    def measure(**options: object) -> tuple[float, int]:
        sketching = (
            GradientSketcher(model, K, seed=0, audit="never", **options)
            if options
            else contextlib.nullcontext()
        )
        with sketching as sketcher:

            def step() -> None:
                with torch.autocast(device, torch.bfloat16):
                    losses = sketcher.record(loss, ids) if sketcher else loss(ids)
                losses.mean().backward()
                if sketcher:
                    sketcher.collect()
                optimizer.step()
                optimizer.zero_grad()

            step()
            torch.cuda.reset_peak_memory_stats()
            time = seconds(lambda: [step() for _ in range(2)], device) / 2
            return time, torch.cuda.max_memory_allocated()

    plain, memory = measure()
    yield {
        "name": f"Batch {batch}, no sketch: peak {memory / 1e9:.2f} GB",
        "target": "",
        "floor": None,
        "times": {"sjlt": plain},
    }
    for method, per_layer in [
        ("factgrass", False),
        ("grass", False),
        ("grass", True),
        ("exact", False),
    ]:
        time, peak = measure(method=method, per_layer=per_layer)
        added = f"{time / plain - 1:+.1%} time, {(peak - memory) / 1e9:+.2f} GB"
        yield {
            "name": f"{method}{' per layer' * per_layer}: {added}",
            "target": "+10% time" if method == "factgrass" else "",
            "floor": None,
            "times": {"sjlt": time},
        }
