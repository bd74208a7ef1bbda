"""The manual's blocks of code, and tiny stand-ins for the names that its prose introduces."""

import contextlib
import os
import random
import re
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import huggingface_hub.constants
import tokenizers
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from torch import nn

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS = ["<end>", *"abcdefghijk"]


class Block(NamedTuple):
    page: str
    heading: str
    language: str
    code: str
    line: int

    def run(self, names):
        """A traceback shows the page's own line."""
        exec(compile("\n" * self.line + self.code, self.page, "exec"), names)


def blocks_in(page):
    text, heading = page.read_text(encoding="utf-8"), None
    pattern = r"^#+ (?P<heading>[^\n]*)|^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```"
    for match in re.finditer(pattern, text, re.DOTALL | re.MULTILINE):
        if match["heading"]:
            heading = match["heading"]
        else:
            line = text.count("\n", 0, match.start("code"))
            yield Block(page.name, heading, match["language"], match["code"], line)


BLOCKS = [block for page in PAGES for block in blocks_in(page)]


def section(page, heading):
    found = [each for each in BLOCKS if each[:3] == (page, heading, "python")]
    assert found, f"{page} has no Python under {heading!r}"
    return found


def run(blocks, names):
    for block in blocks:
        block.run(names)
    return names


@contextlib.contextmanager
def isolated(folder):
    """Examples write files, accelerate keeps its settings in globals, and TRL reports its use."""
    offline = {"HF_HUB_OFFLINE": True, "HF_HUB_DISABLE_TELEMETRY": True}
    home = Path.cwd()
    os.chdir(folder)
    try:
        with mock.patch.dict(os.environ), mock.patch.multiple(huggingface_hub.constants, **offline):
            yield
    finally:
        os.chdir(home)
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def make_texts(count, lengths):
    chance = random.Random(count)
    return [" ".join(chance.choices(WORDS[1:], k=chance.choice(lengths))) for _ in range(count)]


def make_tokenizer():
    words = tokenizers.models.WordLevel({word: number for number, word in enumerate(WORDS)})
    splitter = tokenizers.Tokenizer(words)
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        eos_token=WORDS[0],
        model_max_length=32,
        model_input_names=["input_ids", "attention_mask"],
    )


def make_language_model(device=DEVICE):
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    return transformers.LlamaForCausalLM(config).to(device)


def language_names(count=19, lengths=range(2, 12), device=DEVICE):
    return {
        "model": make_language_model(device),
        "tokenizer": make_tokenizer(),
        "texts": make_texts(count, lengths),
        "questions": make_texts(3, range(2, 12)),
    }


class Denoiser(nn.Conv2d):
    """It is called as diffusers' UNet2DModel is."""

    device = property(lambda self: self.weight.device)

    def forward(self, images, step):
        return SimpleNamespace(sample=super().forward(images).tanh() * (1 + step / 1000))


class Scheduler:
    def add_noise(self, clean, noise, step):
        return torch.lerp(clean, noise, float(step) / 1000)


def diffusion_names():
    unet = Denoiser(2, 2, 3, padding=1, device=DEVICE)
    return {"unet": unet, "scheduler": Scheduler(), "images": torch.randn(10, 2, 4, 4)}
