"""Fine-tunes distilgpt2 on Python's manual, and finds the paragraphs that help it predict others.

It needs the transformers package, and downloads the model (350 MB) unless given a folder. On a CPU
it takes a few minutes.
"""

import argparse
import functools
import random
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from sjlt.attribution import (
    Curvature,
    GradientSketcher,
    next_token_losses,
    sketch_dataset,
    sketch_to_store,
)

CHAPTERS = "debugger", "string-methods", "formatstrings", "specialnames", "compound", "execmodel"
TEXTS, QUERIES, WORDS = 30, 3, 40  # for each chapter at most, and for each paragraph


def paragraphs() -> tuple[dict[str, str], dict[str, str]]:
    """The training texts and the queries, each with its chapter."""
    train, queries = {}, {}
    for chapter in CHAPTERS:
        parts = (each.split() for each in topics[chapter].split("\n\n") if "|" not in each)
        own = sorted({" ".join(words[:WORDS]) for words in parts if len(words) > WORDS // 2})
        random.Random(0).shuffle(own)
        queries |= dict.fromkeys(own[:QUERIES], chapter)
        train |= dict.fromkeys(own[QUERIES:][:TEXTS], chapter)
    return train, queries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    name, device = parser.parse_args().model, "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(name).to(device).eval()
    train, held_out = paragraphs()
    texts, questions = list(train), list(held_out)

    def loss(own: list[str], sample: bool = False) -> Tensor:
        batch = tokenizer(own, padding=True, return_tensors="pt").to(device)
        logits, mask = model(**batch, use_cache=False).logits, batch.attention_mask
        return next_token_losses(logits, batch.input_ids, attention_mask=mask, sample=sample)

    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for batch in DataLoader(texts, 8, shuffle=True):
        loss(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    sketcher = GradientSketcher(model, 65_536, seed=0, method="twosided")
    lengths = [len(ids) for ids in tokenizer(texts).input_ids]
    with tempfile.TemporaryDirectory() as folder:
        options: Any = {"batch_size": 16, "bits": 1, "lengths": lengths}
        store = sketch_to_store(sketcher, texts, loss, folder, **options)
        # H comes from labels that the model draws itself. A real job should take thousands of rows.
        sampled = functools.partial(loss, sample=True)
        curvature = Curvature(sketch_dataset(sketcher, DataLoader(texts, 16), sampled))
        queries = sketch_dataset(sketcher, [questions], loss)
        values, rows = store.search(queries, top=3, kind="influence", curvature=curvature)

    for number in range(0, len(questions), 2 * QUERIES):
        print(f"\n{questions[number]}")
        for value, row in zip(values[number], rows[number], strict=True):
            print(f"{value:10.3g}  {texts[row][:100]}")
    pairs = zip(questions, rows[:, 0], strict=True)
    found = sum(train[texts[row]] == held_out[question] for question, row in pairs)
    print(
        f"\nFor {found} of {len(questions)} queries, the best paragraph is from the same chapter."
    )
    print(f"Chance would give about {QUERIES}.")


if __name__ == "__main__":
    main()
