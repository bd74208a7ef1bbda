"""Selects the chats that most help each of two tasks, as the method LESS does.

It warms a LoRA adapter up on some chats, and keeps a checkpoint after each epoch. At each one, it
sketches the step that Adam would take on each chat, and the gradient of each task's examples. A
chat's score for a task is its mean cosine with those, summed over checkpoints by learning rate.

It needs transformers, peft and accelerate, and downloads distilgpt2 (350 MB) unless given another
model. It works in the folder "selection". If it is stopped, run it again.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor

from sjlt.attribution import (
    GradientSketcher,
    next_token_losses,
    scores,
    sketch_dataset,
    sketch_to_store,
)

FOLDER, EPOCHS, SELECTED = Path("selection"), 3, 20
WORDS = ["river", "candle", "window", "garden", "pencil", "mirror", "bridge", "forest", "letter"]
# For a model that has no template of its own.
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

Chat = list[dict[str, str]]


def made_up_chats(kind: str, count: int, chance: random.Random) -> list[Chat]:
    """Put your own data here."""
    chats = []
    for _ in range(count):
        a, b, words = chance.randrange(50), chance.randrange(50), chance.sample(WORDS, 3)
        question, answer = {
            "sums": (f"What is {a} plus {b}?", f"That makes {a + b}."),
            "lists": (f"Sort {', '.join(words)}.", f"In order: {', '.join(sorted(words))}."),
            "talk": (f"Do you like my {words[0]}?", f"Yes, and your {words[1]} is lovely too."),
        }[kind]
        chats.append(
            [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        )
    return chats


def encoded(tokenizer: Any, chat: Chat) -> dict[str, list[int]]:
    """Only the last reply has labels."""
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


def trainer_of(model: Any, chats: list[Any], collate: Any) -> hf.Trainer:
    options = {"learning_rate": 1e-3, "num_train_epochs": EPOCHS, "save_strategy": "epoch"}
    arguments = hf.TrainingArguments(str(FOLDER), report_to="none", warmup_steps=2, **options)
    return hf.Trainer(model, arguments, data_collator=collate, train_dataset=chats)


def checkpoints() -> list[Path]:
    """The Trainer writes this file last."""
    found = (each.parent for each in FOLDER.glob("checkpoint-*/trainer_state.json"))
    return sorted(found, key=lambda each: int(each.name.split("-")[1]))


def cosines_at(
    checkpoint: Path, name: str, pool: list[Any], tasks: list[list[Any]], collate: Any
) -> Tensor:
    """(tasks, chats)."""
    base = hf.AutoModelForCausalLM.from_pretrained(name)
    model = PeftModel.from_pretrained(base, checkpoint, is_trainable=True).eval()
    trainer = trainer_of(model, pool, collate)  # which moves the model, and groups its parameters
    trainer.create_optimizer()
    trainer.optimizer.load_state_dict(torch.load(checkpoint / "optimizer.pt", map_location="cpu"))

    def loss(batch: Any) -> Tensor:
        ids, mask = (batch[key].to(model.device) for key in ("input_ids", "attention_mask"))
        logits = model(ids, attention_mask=mask, use_cache=False).logits
        # Adam's step depends on the loss's scale, and training took the mean over tokens.
        return next_token_losses(logits, batch["labels"], attention_mask=mask, reduction="mean")

    steps = GradientSketcher(model, 8192, seed=0, optimizer=trainer.optimizer)
    lengths = [len(each["input_ids"]) for each in pool]
    options: Any = {"collate_fn": collate, "lengths": lengths, "max_tokens": 1024, "batch_size": 64}
    store = sketch_to_store(steps, pool, loss, checkpoint / "sketches", **options)
    gradients = GradientSketcher(model, 8192, seed=0)
    queries = sketch_dataset(gradients, map(collate, tasks), loss, progress=False)
    cosines = scores(queries, store, "cosine").split([len(each) for each in tasks])
    return torch.stack([each.mean(0) for each in cosines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    name, chance = parser.parse_args().model, random.Random(0)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.chat_template = tokenizer.chat_template or TEMPLATE
    collate = hf.DataCollatorForSeq2Seq(tokenizer)

    kinds = [kind for kind in ("sums", "lists", "talk") for _ in range(40)]
    pool = [encoded(tokenizer, made_up_chats(kind, 1, chance)[0]) for kind in kinds]
    tasks = {
        kind: [encoded(tokenizer, chat) for chat in made_up_chats(kind, 5, chance)]
        for kind in ("sums", "lists")
    }
    if len(checkpoints()) < EPOCHS:
        torch.manual_seed(0)
        config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        model = get_peft_model(hf.AutoModelForCausalLM.from_pretrained(name), config)
        trainer_of(model, chance.sample(pool, 32), collate).train()

    totals = torch.zeros(len(tasks), len(pool))
    for epoch, checkpoint in enumerate(checkpoints()):
        rate = 1 - (epoch + 0.5) / EPOCHS  # the mean of the Trainer's linear schedule in that epoch
        totals += rate * cosines_at(checkpoint, name, pool, list(tasks.values()), collate)
    for task, rows in zip(tasks, totals.topk(SELECTED).indices.tolist(), strict=True):
        alike = sum(kinds[row] == task for row in rows)
        print(f"\nFor {task}, {alike} of the {SELECTED} selected chats are of that kind. The best:")
        print(tokenizer.decode(pool[rows[0]]["input_ids"]))


if __name__ == "__main__":
    main()
