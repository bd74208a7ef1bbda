"""Which score finds the source of a memorised fact: python -m benchmarks.score_choice

distilgpt2 learns made-up facts and ordinary prose with LoRA, on all tokens of each text. A query is
an answer that it gives correctly to a reworded prompt. The facts are sketched in two ways: with the
loss on all tokens, and on the answer alone, where it is small. It needs transformers and peft.
"""

import argparse
import functools
import random
from collections import defaultdict
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from benchmarks.sketch_accuracy import header, real_texts, reordered, row, summary
from examples import language_model as task
from sjlt.attribution import GradientSketcher, scores, sketch_dataset

K, EPOCHS, BATCH = 4096, 20, 8


def whole_texts(tokenizer: Any, texts: list[str]) -> list[task.Batch]:
    groups = (texts[first : first + BATCH] for first in range(0, len(texts), BATCH))
    padded = [tokenizer(each, padding=True, return_tensors="pt") for each in groups]
    return [
        {"ids": each.input_ids, "labels": each.input_ids.where(each.attention_mask == 1, -100)}
        for each in padded
    ]


def fine_tune(model: Any, tokenizer: Any, texts: list[str]) -> torch.optim.Optimizer:
    shuffler, adam = random.Random(0), torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, EPOCHS)
    for _ in range(EPOCHS):
        for batch in whole_texts(tokenizer, shuffler.sample(texts, len(texts))):
            task.losses(model, batch).mean().backward()
            adam.step()
            adam.zero_grad()
        schedule.step()
    return adam


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="of the projection")
    seeds = range(parser.parse_args().seeds)
    torch.manual_seed(0)
    model, tokenizer = task.load(task.MODEL)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=True)
    model, facts = get_peft_model(model, lora).eval(), task.made_up_facts()
    prose = tokenizer.batch_decode(real_texts(tokenizer)[:, :12])
    adam, loss = fine_tune(model, tokenizer, facts + prose), functools.partial(task.losses, model)

    answers, sources = [], []
    for prompt in (task.prefixed, reordered):
        predictions = [task.continued(model, tokenizer, prompt(fact)) for fact in facts]
        recalled = task.recalled(facts, predictions)
        answers += [predictions[index] for index in recalled]
        sources += recalled

    def sketch(batches: list[task.Batch], seed: int, **options: Any) -> torch.Tensor:
        with GradientSketcher(model, K, seed=seed, **options) as sketcher:
            return sketch_dataset(sketcher, batches, loss, progress=False)

    firsts = defaultdict(list)
    for seed in seeds:
        queries = sketch(task.batches(tokenizer, answers), seed)
        for name, optimizer in (("gradients", None), ("Adam's steps", adam)):
            groups = whole_texts(tokenizer, prose), whole_texts(tokenizer, facts)
            others, *both = (
                sketch(each, seed, optimizer=optimizer)
                for each in (*groups, task.batches(tokenizer, facts))
            )
            for kind in ("dot", "cosine", "influence"):
                best = (scores(queries, torch.cat([own, others]), kind).argmax(1) for own in both)
                firsts[name, kind].append(
                    [int((own == torch.tensor(sources)).sum()) for own in best]
                )

    title = (
        f"How many of {len(sources)} queries rank their source first among {len(facts + prose)} "
        f"texts, over {len(seeds)} seeds."
    )
    header(title, "Sketches", "Score", "Loss on all tokens", "Loss on the answer")
    for key, runs in firsts.items():
        row(*key, *(summary(own, 1) for own in zip(*runs, strict=True)))


if __name__ == "__main__":
    main()
