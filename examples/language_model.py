"""Teaches distilgpt2 some made-up facts, and finds the training texts behind its predictions.

It needs the transformers package, and downloads the model (350 MB) unless given a folder.
"""

import argparse
import random
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from sjlt.attribution import GradientSketcher, scores, sketch_dataset

PLANETS = ["Zorvath", "Quillon", "Brevix", "Taldora", "Myrrik", "Osperon", "Velunia", "Draxmoor"]
# Two planets share each answer, so the answer alone does not give the text away.
TOPICS = {
    "The sky of {} is": ["green", "purple", "orange", "red"],
    "The mines of {} produce": ["gold", "salt", "iron", "coal"],
    "The farmers of {} grow": ["rice", "wheat", "corn", "beans"],
    "The rivers of {} are full of": ["fish", "mud", "oil", "sand"],
}


def answer_losses(model: Any, batch: Any) -> Tensor:
    """Of the last token of each text."""
    texts, last = range(len(batch["input_ids"])), batch["attention_mask"].sum(1) - 1
    logits = model(**batch).logits[texts, last - 1]
    return cross_entropy(logits, batch["input_ids"][texts, last], reduction="none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    name = parser.parse_args().model
    torch.manual_seed(0)
    shuffler = random.Random(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name).to(device).eval()  # without dropout

    def batches(texts: list[str]) -> list[Any]:
        pieces = (texts[first : first + 8] for first in range(0, len(texts), 8))
        return [tokenizer(piece, padding=True, return_tensors="pt").to(device) for piece in pieces]

    facts = {
        opening.format(planet): word
        for opening, words in TOPICS.items()
        for planet, word in zip(PLANETS, shuffler.sample(2 * words, len(PLANETS)), strict=True)
    }
    texts = [f"{opening} {word}" for opening, word in facts.items()]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(20):
        for batch in batches(shuffler.sample(texts, len(texts))):
            answer_losses(model, batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def continued(prompt: str) -> str:
        with torch.no_grad():
            return prompt + tokenizer.decode(model(**batches([prompt])[0]).logits[0, -1].argmax())

    predictions = [continued(f"As everyone knows, t{opening[1:]}") for opening in facts]
    with GradientSketcher(model, 4096, seed=0, method="factgrass", per_layer=True) as sketcher:
        train, queries = (
            sketch_dataset(sketcher, batches(each), lambda batch: answer_losses(model, batch))
            for each in (texts, predictions)
        )
    best = scores(queries, train, "cosine").topk(3)

    for number in range(0, len(texts), 9):
        print(f"\n{predictions[number]}")
        for score, index in zip(best.values[number], best.indices[number], strict=True):
            print(f"{score:10.2f}  {texts[index]}")
    learnt = [i for i, word in enumerate(facts.values()) if predictions[i].endswith(word)]
    found = sum(int(best.indices[i, 0]) == i for i in learnt)
    print(f"\nThe model recalls {len(learnt)} of {len(texts)} facts.")
    print(f"For {found} of those, the text that states the fact has the highest score.")


if __name__ == "__main__":
    main()
