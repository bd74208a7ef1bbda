"""Models from timm, transformers and torch.nn, each with random settings, through every call."""

import functools
import random
from collections.abc import Callable, Iterator

import torch
from torch import nn

from benchmarks.workloads import setups
from benchmarks.workloads.comparisons import Comparison
from benchmarks.workloads.setups import Job
from benchmarks.workloads.steps import DATASET, RECORD, STORE, Case, measure_all

SEED = 0
PROJECTED_SIZES = 1024, 4096, 16_384, 65_536, 262_144
MAX_SKETCHED = 2**25  # numbers in a batch's sketches
# A batch has at most this many tokens, or pixels.
MAX_TOKENS = 2**13
MAX_PIXELS = 2**22

# With the sides of the images that each takes.
TIMM = {
    "resnet26": (32, 96, 224),
    "resnext26ts": (64, 256),
    "regnety_008": (64, 224),
    "mobilenetv3_large_100": (96, 224),
    "efficientnet_b0": (64, 224),
    "densenet121": (64, 128),
    "convnext_nano": (64, 224),
    "vgg11_bn": (224, 256),
    "vit_small_patch16_224": (224,),
    "swin_tiny_patch4_window7_224": (224,),
    "mixer_s16_224": (224,),
    "poolformer_s12": (96, 224),
}
SMALL = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8}
SMALL |= {"num_attention_heads": 16, "vocab_size": 32_000}
# With the task, its loss, and any sizes.
TRANSFORMERS = {
    "GPT2": ("CausalLM", setups.language, {"n_layer": 6}),
    "OPT": ("CausalLM", setups.language, {}),
    "GPTNeoX": ("CausalLM", setups.language, SMALL),
    "Llama": ("CausalLM", setups.language, SMALL),
    "Qwen2": ("CausalLM", setups.language, SMALL | {"num_key_value_heads": 2}),
    "Gemma": ("CausalLM", setups.language, SMALL | {"head_dim": 64}),
    "Phi": ("CausalLM", setups.language, SMALL),
    "Mixtral": ("CausalLM", setups.language, SMALL | {"num_hidden_layers": 3}),
    "T5": ("Seq2SeqLM", setups.translation, {}),
    "Bert": ("SequenceClassification", setups.text_classifier, {}),
    "DistilBert": ("SequenceClassification", setups.text_classifier, {}),
    "Albert": ("SequenceClassification", setups.text_classifier, SMALL),
}
# With a sample's shape, and the largest batch.
PLAIN: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "a linear model": (lambda: nn.Linear(2048, 100), (2048,), 4096),
    "a small perceptron": (lambda: setups.perceptron(64, 256, 256, 10), (64,), 4096),
    "a deep perceptron": (lambda: setups.perceptron(*[512] * 13, 10), (512,), 4096),
    "a wide perceptron": (lambda: setups.perceptron(3072, 4096, 4096, 100), (3072,), 4096),
    "1-D convolutions": (lambda: setups.convolutions(1, 1, 64, 128, 256), (1, 8000), 128),
    "2-D convolutions": (lambda: setups.convolutions(2, 3, 32, 64, 128), (3, 32, 32), 2048),
    "3-D convolutions": (lambda: setups.convolutions(3, 1, 32, 64), (1, 32, 64, 64), 32),
    "nn.TransformerEncoder": (lambda: setups.encoder(512, 6), (100, 512), 128),
}

# Its description, how to make it on a device in a dtype, and its largest batch.
Setup = tuple[str, Callable[[str, torch.dtype], Job], int]


def _image_setup(name: str, generator: random.Random) -> Setup:
    side = generator.choice(TIMM[name])
    is_last = generator.random() < 0.5

    def make(device: str, dtype: torch.dtype) -> Job:
        return setups.images(setups.from_timm(name, device, dtype), side, is_last)

    layout = "last" if is_last else "first"
    return f"{name}, {side}², channels {layout}", make, MAX_PIXELS // side**2


def _text_setup(family: str, generator: random.Random) -> Setup:
    task, make_job, sizes = TRANSFORMERS[family]
    tokens = generator.choice([16, 64, 200, 512])

    def make(device: str, dtype: torch.dtype) -> Job:
        return make_job(setups.from_transformers(task, family, device, dtype, **sizes), tokens)

    return f"{family}, {tokens} tokens", make, MAX_TOKENS // tokens


def _plain_setup(name: str) -> Setup:
    make_model, shape, max_batch = PLAIN[name]

    def make(device: str, dtype: torch.dtype) -> Job:
        return setups.numbers(make_model().to(device, dtype).eval(), *shape)

    return name, make, max_batch


def drawn_cases(seed: int) -> list[Case]:
    generator = random.Random(seed)
    all_setups = [_image_setup(name, generator) for name in TIMM]
    all_setups += [_text_setup(family, generator) for family in TRANSFORMERS]
    all_setups += [_plain_setup(name) for name in PLAIN]
    cases = []
    for name, make, max_batch in all_setups:
        dtype = generator.choice([torch.float32, torch.bfloat16])
        # Most people fill the GPU, and some ask about one sample.
        batch_size = max(1, generator.choice([max_batch, max_batch, max_batch // 4, 1]))
        k = generator.choice([k for k in PROJECTED_SIZES if batch_size * k <= MAX_SKETCHED])
        name = f"{name}, {str(dtype).removeprefix('torch.')}, batch {batch_size}, k = {k:,}"
        make_job = functools.partial(make, dtype=dtype)
        cases.append(Case(name, make_job, batch_size, k, (DATASET, STORE, RECORD)))
    return cases


def sweep(device: str) -> Iterator[Comparison]:
    return measure_all(drawn_cases(SEED), device)
