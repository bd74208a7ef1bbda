"""From a model to sketches, beside a plain pass, a frozen one and the peers.

The models are Hugging Face's, with random bfloat16 weights.
"""

import contextlib
import functools
import gc
import importlib.util
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workloads.attribution_peers import PEERS, Step, block_linears, training_only
from benchmarks.workloads.comparisons import Comparison, check
from sjlt.attribution import GradientSketcher, next_token_losses, sketch_dataset

K = 4096
BATCHES = 10
AUDITED_BATCHES = 3
LONG_JOB = 200  # batches
LLAMAS = {"1B": (16, 2048, 8192), "8B": (32, 4096, 14_336)}
LLAMA_BATCHES = {"1B": [(8, 1024), (32, 256), (128, 64)], "8B": [(4, 1024)]}

Loss = Callable[[Tensor], Tensor]
Cost = tuple[float, int]  # seconds for a batch, and peak bytes


def build(name: str, config: str, device: str, **options: Any) -> Any:
    import transformers

    settings = getattr(transformers, config)(use_cache=False, **options)
    with torch.device(device):
        return getattr(transformers, name).from_config(settings, dtype=torch.bfloat16).eval()


def llama(size: str, device: str) -> Any:
    layers, width, inner = LLAMAS[size]
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return build(
        "AutoModelForCausalLM", "LlamaConfig", device, vocab_size=128_256, **sizes, **heads
    )


def text_losses(model: Any) -> Loss:
    return lambda ids: next_token_losses(model(ids).logits, ids)


def texts(model: Any, samples: int, tokens: int, count: int = BATCHES) -> list[Tensor]:
    shape = count, samples, tokens
    return list(torch.randint(3, model.config.vocab_size, shape, device=model.device))


def cost(run: Callable[[list[Tensor]], object], batches: list[Tensor]) -> Cost:
    """By the host's clock, after one batch that is not counted."""
    run(batches[:1])
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    run(batches)
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / len(batches), torch.cuda.max_memory_allocated()


def step_cost(step: Step, batches: list[Tensor]) -> Cost:
    def run(own: list[Tensor]) -> None:
        for batch in own:
            step(batch)

    return cost(run, batches[: BATCHES // 2])  # steps have no start-up to spread over more


def plain_cost(model: nn.Module, loss: Loss, batches: list[Tensor]) -> Cost:
    return step_cost(lambda batch: (loss(batch).sum().backward(), model.zero_grad()), batches)


def frozen_cost(model: Any, loss: Loss, batches: list[Tensor]) -> Cost:
    """The backward pass goes down to the embedded input, but computes no weight gradient."""
    words = getattr(model.config, "vocab_size", None)
    with training_only(model), contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Conv2d) or getattr(module, "num_embeddings", 0) == words:
                hooks.enter_context(
                    module.register_forward_hook(lambda *io: io[2].requires_grad_())
                )
        return plain_cost(model, loss, batches)


@contextlib.contextmanager
def without_alarms() -> Iterator[None]:
    """The models are right, so a warning from the audit is a fault."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(slow path|running uncompiled)")
        yield


def sketching(
    model: nn.Module, loss: Loss, audit: str, method: str = "twosided", k: int = K
) -> Callable[..., Any]:
    """`sketch_dataset` with a new sketcher."""
    sketcher = GradientSketcher(model, k, seed=0, method=method, audit=audit)
    return functools.partial(sketch_dataset, sketcher, loss=loss, progress=False)


@without_alarms()
def sketch_cost(
    model: nn.Module, loss: Loss, batches: list[Tensor], method: str, eager: Loss | None = None
) -> Cost:
    """Between audits. The result is checked against a sample by itself, under the `eager` loss."""
    result = cost(sketching(model, loss, "never", method), batches)
    run = sketching(model, loss, "always", method)
    # bfloat16 moves a sample's gradient by some per cent when its batch changes.
    check(method, run(batches[:1])[-1:], run([batches[0][-1:]], loss=eager or loss), 0.25)
    return result


@without_alarms()
def audited_cost(model: nn.Module, loss: Loss, batches: list[Tensor]) -> Cost:
    """Of a batch that is audited."""
    return cost(sketching(model, loss, "always"), batches[:AUDITED_BATCHES])


def peer_cost(name: str, model: nn.Module, loss: Loss, batches: list[Tensor]) -> Cost:
    with PEERS[name](model, loss) as step:
        return step_cost(step, batches)


def installed_peers() -> list[str]:
    return [name for name in PEERS if importlib.util.find_spec(name)]


def comparison(name: str, costs: dict[str, Cost]) -> Comparison:
    times, peaks = ({method: each[part] for method, each in costs.items()} for part in (0, 1))
    return {"name": name, "times": times, "peak_bytes": peaks}


def llamas(device: str) -> Iterator[Comparison]:
    for size, shapes in LLAMA_BATCHES.items():
        model = llama(size, device)
        for samples, tokens in shapes:
            job = model, text_losses(model), texts(model, samples, tokens)
            costs = {"plain": plain_cost(*job), "frozen": frozen_cost(*job)}
            costs |= {each: sketch_cost(*job, each) for each in ("twosided", "factgrass", "exact")}
            costs["twosided, audited"] = audited_cost(*job)
            with training_only(model, *block_linears(model).values()):
                costs["twosided, peers' layers"] = sketch_cost(*job, "twosided")
            costs |= {name: peer_cost(name, *job) for name in installed_peers()}
            yield comparison(f"Llama {size}, {samples} × {tokens}", costs)
        del model, job


def compiled(device: str) -> Iterator[Comparison]:
    """The loss is compiled with the model. bergson's hooks break the graph."""
    model = llama("1B", device)
    loss, batches = text_losses(model), texts(model, 8, 1024)
    costs = {"plain": plain_cost(model, loss, batches)}
    whole = torch.compile(loss, fullgraph=True)
    costs["twosided, compiled"] = sketch_cost(model, whole, batches, "twosided", loss)
    costs["twosided, compiled, audited"] = audited_cost(model, whole, batches)
    costs["plain, compiled"] = plain_cost(model, whole, batches)
    of_long_job = {"plain": costs["plain, compiled"]}
    of_long_job |= long_job_costs(model, whole, texts(model, 8, 1024, LONG_JOB))
    if "bergson" in installed_peers():
        torch.compiler.reset()
        costs["bergson, compiled"] = peer_cost("bergson", model, torch.compile(loss), batches)
    yield comparison("Llama 1B, 8 × 1024", costs)
    yield comparison(f"Llama 1B, compiled, {LONG_JOB} batches", of_long_job)


def long_job(device: str) -> Iterator[Comparison]:
    """A new sketcher on many batches, with its default audits and with none."""
    model = llama("1B", device)
    loss, batches = text_losses(model), texts(model, 8, 1024, LONG_JOB)
    costs = {"plain": plain_cost(model, loss, batches), **long_job_costs(model, loss, batches)}
    yield comparison(f"Llama 1B, {LONG_JOB} batches of 8 × 1024", costs)


@without_alarms()
def long_job_costs(model: nn.Module, loss: Loss, batches: list[Tensor]) -> dict[str, Cost]:
    def run(audit: str, own: list[Tensor]) -> None:
        sketching(model, loss, audit)(own)

    return {
        f"twosided, audited {audit}": cost(functools.partial(run, audit), batches)
        for audit in ("never", "sometimes")
    }


def other_models(device: str) -> Iterator[Comparison]:
    for name, model, loss, batches in _other_jobs(device):
        job = model, loss, batches
        costs = {"plain": plain_cost(*job), "frozen": frozen_cost(*job)}
        costs["twosided"] = sketch_cost(*job, "twosided")
        costs["twosided, audited"] = audited_cost(*job)
        yield comparison(name, costs)


def _other_jobs(device: str) -> Iterator[tuple[str, nn.Module, Loss, list[Tensor]]]:
    for name, config in (("GPT-2", "GPT2Config"), ("OPT-125M", "OPTConfig")):
        model = build("AutoModelForCausalLM", config, device)
        yield f"{name}, 32 × 1024", model, text_losses(model), texts(model, 32, 1024)

    sizes = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
    t5 = build("AutoModelForSeq2SeqLM", "T5Config", device, **sizes)

    def t5_losses(ids: Tensor) -> Tensor:
        return next_token_losses(t5(ids, decoder_input_ids=ids[:, :128]).logits, ids[:, :128])

    yield "T5-base, 64 × (512 + 128)", t5, t5_losses, texts(t5, 64, 512)

    vit = build("AutoModelForImageClassification", "ViTConfig", device, num_labels=1000)
    images = [torch.randn(256, 3, 224, 224, device=device, dtype=torch.bfloat16)] * BATCHES
    yield "ViT-B/16, 256 images", vit, lambda x: -vit(x).logits.float().log_softmax(1)[:, 0], images

    sizes = {"num_hidden_layers": 8, "hidden_size": 1024, "intermediate_size": 3584}
    model = build("AutoModelForCausalLM", "MixtralConfig", device, **sizes)
    for samples, tokens in ((8, 1024), (32, 256)):
        name = f"Mixtral 0.8B, {samples} × {tokens}"
        yield name, model, text_losses(model), texts(model, samples, tokens, 4)


def table(comparisons: list[Comparison]) -> str:
    """Time ÷ that of the plain pass, and peak memory."""
    methods = list({method: None for each in comparisons for method in each["times"]})
    rows = [["work", "plain ms", *methods], ["---"] * (len(methods) + 2)]
    for each in comparisons:
        times, peaks = each["times"], each["peak_bytes"]
        cells = [
            f"{times[m] / times['plain']:.3f}, {peaks[m] / 1e9:.2f} GB" if m in times else ""
            for m in methods
        ]
        rows.append([each["name"], f"{times['plain'] * 1e3:.1f}", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
