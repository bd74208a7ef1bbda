"""Finds the training texts behind two questions, for distilgpt2 with LoRA.

Run it with python, or with `torchrun --nproc-per-node 2`. If it is stopped, run it again. It needs
the transformers and peft packages, downloads the model (350 MB), and writes the folder "sketches".
"""

import os

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from sjlt.attribution import GradientSketcher, next_token_losses, sketch_dataset, sketch_to_store

PEOPLE = ["The baker", "My old teacher", "A sailor from Lisbon", "The queen", "Our neighbour"]
DEEDS = ["plays the violin.", "keeps bees on the roof.", "is afraid of dogs.", "collects stamps."]
texts = [f"{person} {deed}" for person in PEOPLE for deed in DEEDS]
questions = ["They say the queen keeps bees.", "Is the sailor from Lisbon afraid of dogs?"]

device = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu"
if "RANK" in os.environ:  # under torchrun. Copies of a model need no NCCL.
    torch.distributed.init_process_group("gloo")
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
torch.manual_seed(0)  # every process and run needs the same adapter; or load your trained one
model = get_peft_model(model, LoraConfig(fan_in_fan_out=True)).to(device).eval()


def loss(batch: list[str]) -> torch.Tensor:
    padded = tokenizer(batch, padding=True, return_tensors="pt").to(device)
    logits = model(**padded, use_cache=False).logits
    return next_token_losses(logits, padded.input_ids, attention_mask=padded.attention_mask)


with GradientSketcher(model, 4096, seed=0, method="twosided") as sketcher:
    store = sketch_to_store(sketcher, texts, loss, "sketches", batch_size=8)
    queries = sketch_dataset(sketcher, [questions], loss, progress=False)
if os.environ.get("RANK", "0") == "0":
    _, rows = store.search(queries.to(device), top=3, kind="cosine")
    for question, found in zip(questions, rows.tolist(), strict=True):
        print(question, *(texts[row] for row in found), sep="\n    ")
