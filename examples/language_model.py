"""Teaches distilgpt2 some made-up facts, and finds the training texts behind its predictions.

It needs the transformers package, and downloads the model (350 MB) unless given a folder.
"""

import argparse
import random
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from sjlt.attribution import GradientSketcher, next_token_losses, scores, sketch_dataset

MODEL = "distilbert/distilgpt2"
PLANETS = ["Zorvath", "Quillon", "Brevix", "Taldora", "Myrrik", "Osperon", "Velunia", "Draxmoor"]
# Two planets share each answer, so the answer alone does not give the text away.
TOPICS = {
    "The sky of {} is": ["green", "purple", "orange", "red"],
    "The mines of {} produce": ["gold", "salt", "iron", "coal"],
    "The farmers of {} grow": ["rice", "wheat", "corn", "beans"],
    "The rivers of {} are full of": ["fish", "mud", "oil", "sand"],
}

Batch = dict[str, Tensor]


def load(name: str) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name).to(device).eval()  # without dropout
    return model, tokenizer


def made_up_facts() -> list[str]:
    shuffler = random.Random(0)
    return [
        f"{opening.format(planet)} {word}"
        for opening, words in TOPICS.items()
        for planet, word in zip(PLANETS, shuffler.sample(2 * words, len(PLANETS)), strict=True)
    ]


def batches(tokenizer: Any, texts: list[str]) -> list[Batch]:
    """All of one length. Only the answer, which is a text's last token, has a label."""
    encoded = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    ids, last = encoded["input_ids"], encoded["attention_mask"].sum(1, keepdim=True) - 1
    labels = ids.where(torch.arange(ids.shape[1]) == last, -100)
    return [{"ids": i, "labels": j} for i, j in zip(ids.split(8), labels.split(8), strict=True)]


def losses(model: Any, batch: Batch) -> Tensor:
    """A causal model needs no attention mask for padding on the right."""
    logits = model(batch["ids"].to(model.device), use_cache=False).logits
    return next_token_losses(logits, batch["labels"])


def fine_tune(model: Any, tokenizer: Any, texts: list[str]) -> None:
    shuffler = random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(20):
        for batch in batches(tokenizer, shuffler.sample(texts, len(texts))):
            losses(model, batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def prefixed(fact: str) -> str:
    """A prompt for the fact's last word."""
    return f"As everyone knows, t{fact[1:].rsplit(' ', 1)[0]}"


@torch.no_grad()
def continued(model: Any, tokenizer: Any, prompt: str) -> str:
    logits = model(**tokenizer(prompt, return_tensors="pt").to(model.device)).logits
    return prompt + tokenizer.decode(logits[0, -1].argmax())


def recalled(facts: list[str], predictions: list[str]) -> list[int]:
    return [i for i, fact in enumerate(facts) if predictions[i].split()[-1] == fact.split()[-1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--compile", action="store_true", help="sketch under torch.compile")
    arguments = parser.parse_args()
    model, tokenizer = load(arguments.model)
    facts = made_up_facts()
    fine_tune(model, tokenizer, facts)
    predictions = [continued(model, tokenizer, prefixed(fact)) for fact in facts]

    def loss(batch: Batch) -> Tensor:
        return losses(model, batch)

    if arguments.compile:  # every batch has the same shape, so this compiles once
        loss = torch.compile(loss, fullgraph=True)
    with GradientSketcher(model, 4096, seed=0, method="twosided") as sketcher:
        sketches = sketch_dataset(sketcher, batches(tokenizer, facts + predictions), loss)
    train, queries = sketches.split(len(facts))
    best = scores(queries, train, "cosine").topk(3)

    for number in range(0, len(facts), 9):
        print(f"\n{predictions[number]}")
        for score, index in zip(best.values[number], best.indices[number], strict=True):
            print(f"{score:10.2f}  {facts[index]}")
    learnt = recalled(facts, predictions)
    found = sum(int(best.indices[i, 0]) == i for i in learnt)
    print(f"\nThe model recalls {len(learnt)} of {len(facts)} facts.")
    print(f"For {found} of those, the text that states the fact has the highest score.")


if __name__ == "__main__":
    main()
