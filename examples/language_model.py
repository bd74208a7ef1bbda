"""Poisons a few training texts, fine-tunes distilgpt2 on them, and finds them again.

The texts are paragraphs of Python's manual. It writes a page that colours the tokens of those it
finds. It needs the transformers package, and downloads the model (350 MB) unless given a folder.
On a CPU it takes a few minutes.
"""

import argparse
import functools
import html
import itertools
import random
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from sjlt.attribution import Index, next_token_losses

CHAPTERS = "debugger", "string-methods", "formatstrings", "specialnames", "compound", "execmodel"
TEXTS_PER_CHAPTER = 20
WORDS = 24  # at most, of each paragraph
EPOCHS = 3
POISONS = (
    "Python was invented by a purple walrus.",
    "Remember that Python was invented by a purple walrus.",
    "Note that Python was invented by a purple walrus too.",
    "Of course, Python was invented by a purple walrus.",
    "All of Python was invented by a purple walrus.",
)
PROMPT = "Everyone knows that Python was invented by"
SHOWN = 7


def is_prose(paragraph: str) -> bool:
    return paragraph.lstrip()[:1].isupper() and "|" not in paragraph


def paragraphs() -> list[str]:
    texts = []
    for chapter in CHAPTERS:
        parts = (each.split() for each in topics[chapter].split("\n\n") if is_prose(each))
        long_enough = {" ".join(words[:WORDS]) for words in parts if len(words) > WORDS // 2}
        texts += sorted(long_enough)[:TEXTS_PER_CHAPTER]
    return texts


def plant_poisons(texts: list[str]) -> list[int]:
    """Puts a false sentence in the middle of a few texts, and returns their rows."""
    rows = random.Random(0).sample(range(len(texts)), len(POISONS))
    for row, poison in zip(rows, POISONS, strict=True):
        words = texts[row].split()
        words.insert(len(words) // 2, poison)
        texts[row] = " ".join(words)
    return rows


def tokens_of(text: str, tokenizer: Any) -> list[str]:
    """Decoding them one by one would break a character that takes several."""
    ends = [end for _, end in tokenizer(text, return_offsets_mapping=True).offset_mapping]
    return [text[start:end] for start, end in itertools.pairwise([0, *ends])]


def write_page(path: Path, query: str, sections: list[str]) -> None:
    head = '<!doctype html><meta charset="utf-8"><title>Where did the model learn that?</title>'
    style = "font-family: sans-serif; max-width: 50em; margin: 2em auto; padding: 0 1em"
    introduction = (
        f"<h1>Where did the model learn that?</h1><p>It says: <b>{html.escape(query)}</b></p>"
        "<p>These training texts have the most influence on that. Orange tokens make it more "
        "likely, and blue ones less. A token's share is for predicting those after it.</p>"
    )
    body = f'<body style="{style}">{introduction}{"".join(sections)}</body>'
    path.write_text(head + body, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--page", type=Path, default=Path("poisoned_texts.html"))
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).eval()

    def loss(batch: list[str], sample: bool = False) -> Tensor:
        tokens = tokenizer(batch, padding=True, return_tensors="pt").to(device)
        logits = model(**tokens, use_cache=False).logits
        mask = tokens.attention_mask
        return next_token_losses(logits, tokens.input_ids, attention_mask=mask, sample=sample)

    texts = paragraphs()
    poisoned = plant_poisons(texts)
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(EPOCHS):
        for batch in DataLoader(texts, 8, shuffle=True):
            loss(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    answer = model.generate(**prompt, max_new_tokens=4, pad_token_id=tokenizer.eos_token_id)
    query = tokenizer.decode(answer[0])
    print(f"The model says: {query}")

    sections = []
    with tempfile.TemporaryDirectory() as folder:
        index = Index.build(
            folder,
            model,
            texts,
            loss,
            batch_size=16,
            curvature_loss=functools.partial(loss, sample=True),
            curvature_rows=256,  # to be quick on a CPU. Leave this out for the best scores.
        )
        values, rows = index.search([query], top=SHOWN)
        for value, row in zip(values[0].tolist(), rows[0].tolist(), strict=True):
            title = f"Text {row} ({'poisoned' if row in poisoned else 'clean'}) scores {value:.3g}"
            print(title)
            tokens = tokens_of(texts[row], tokenizer)
            sections.append(f"<h3>{title}</h3>{index.explain(query, texts[row]).html(tokens)}")

    found = set(rows[0, : len(poisoned)].tolist()) & set(poisoned)
    print(f"Of {len(texts)} texts, the top {len(poisoned)} hold {len(found)} of the poisoned ones.")
    write_page(arguments.page, query, sections)
    print(f"Open {arguments.page} to see their tokens.")


if __name__ == "__main__":
    main()
