"""Fine-tunes distilgpt2 on some texts, and finds the ones behind its answers.

The texts are made-up facts, and paragraphs of Python's language reference. It needs the
transformers package, and downloads the model (350 MB) unless given a folder.
"""

import argparse
import random
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from sjlt.attribution import GradientSketcher, next_token_losses, sketch_dataset, sketch_to_store

PLANETS = ["Zorvath", "Quillon", "Brevix", "Taldora", "Myrrik", "Osperon", "Velunia", "Draxmoor"]
# Two planets share each answer, so the answer alone does not give the text away.
TOPICS = {
    "The sky of {} is": ["green", "purple", "orange", "red"],
    "The mines of {} produce": ["gold", "salt", "iron", "coal"],
    "The farmers of {} grow": ["rice", "wheat", "corn", "beans"],
    "The rivers of {} are full of": ["fish", "mud", "oil", "sand"],
}
PARAGRAPHS = 32


def made_up_facts() -> list[str]:
    shuffler = random.Random(0)
    return [
        f"{opening.format(planet)} {word}"
        for opening, words in TOPICS.items()
        for planet, word in zip(PLANETS, shuffler.sample(2 * words, len(PLANETS)), strict=True)
    ]


def prose() -> list[str]:
    paragraphs = (each.split() for text in topics.values() for each in text.split("\n\n"))
    starts = sorted({" ".join(words[:12]) for words in paragraphs if len(words) > 40})
    return random.Random(0).sample(starts, PARAGRAPHS)


class LanguageModel:
    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.tokenizer.pad_token = self.tokenizer.eos_token
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model: Any = AutoModelForCausalLM.from_pretrained(name).to(device).eval()

    def losses(self, texts: list[str], sample: bool = False, last_only: bool = False) -> Tensor:
        batch = self.tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        logits = self.model(**batch.to(self.model.device), use_cache=False).logits
        labels, mask = batch.input_ids, batch.attention_mask
        if last_only:
            labels = labels.where(mask.cumsum(1) == mask.sum(1, keepdim=True), -100)
        return next_token_losses(logits, labels, attention_mask=mask, sample=sample)

    def fine_tune(self, texts: list[str]) -> None:
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        for _ in range(20):
            for batch in torch.utils.data.DataLoader(texts, 8, shuffle=True):
                self.losses(batch).mean().backward()
                optimizer.step()
                optimizer.zero_grad()

    @torch.no_grad()
    def continued(self, prompt: str) -> str:
        logits = self.model(**self.tokenizer(prompt, return_tensors="pt").to(self.model.device))[0]
        return prompt + self.tokenizer.decode(logits[0, -1].argmax())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    lm, facts = LanguageModel(parser.parse_args().model), made_up_facts()
    texts = facts + prose()
    lm.fine_tune(texts)
    answers = [lm.continued(f"As everyone knows, t{x[1:].rsplit(' ', 1)[0]}") for x in facts]

    sketcher = GradientSketcher(lm.model, 65_536, seed=0, method="twosided")
    lengths = [len(ids) for ids in lm.tokenizer(texts).input_ids]
    with tempfile.TemporaryDirectory() as folder:
        options: Any = {"batch_size": 16, "bits": 1}
        store = sketch_to_store(sketcher, texts, lm.losses, folder, lengths=lengths, **options)
        # H comes from labels that the model draws itself. Each pass draws others.
        batches = torch.utils.data.DataLoader(4 * texts, 16)
        curvature = sketch_dataset(sketcher, batches, lambda own: lm.losses(own, sample=True))
        queries = sketch_dataset(sketcher, [answers], lambda own: lm.losses(own, last_only=True))
        values, rows = store.search(queries, top=3, kind="influence", curvature=curvature)

    for number in range(0, len(facts), 9):
        print(f"\n{answers[number]}")
        for value, row in zip(values[number], rows[number], strict=True):
            print(f"{value:10.3g}  {texts[row]}")
    learnt = [n for n, fact in enumerate(facts) if answers[n].split()[-1] == fact.split()[-1]]
    found = sum(int(rows[n, 0]) == n for n in learnt)
    print(f"\nThe model recalls {len(learnt)} of {len(facts)} facts.")
    print(f"For {found} of those, the text that states the fact has the highest score.")


if __name__ == "__main__":
    main()
