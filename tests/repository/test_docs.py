"""Every block of Python in the manual runs."""

import ast
import itertools
import textwrap

import manual
import pytest
import torch
import transformers
from manual import BLOCKS, DEVICE, language_names, run, section
from torch import nn
from torch.utils.data import DataLoader

from sjlt.attribution import (
    Curvature,
    GradientSketcher,
    Index,
    next_token_losses,
    sketch_dataset,
    sketch_to_store,
)

# On these pages each block continues the one before. Elsewhere only those under one heading do.
CONTINUED = {"tutorial.md", "compression.md"}


def sketcher_names():
    model = nn.Linear(4, 3, device=DEVICE)
    dataset = list(torch.randn(6, 4))
    return {
        "sketcher": GradientSketcher(model, 8, seed=0),
        "loss": lambda batch: model(batch.to(DEVICE)).square().sum(1),
        "dataset": dataset,
        "batches": DataLoader(dataset, 3),
    }


def write_store(names, path):
    return sketch_to_store(names["sketcher"], names["dataset"], names["loss"], path, batch_size=3)


def folder_names():
    names = sketcher_names()
    write_store(names, "sketches/may")
    write_store(names | {"dataset": names["dataset"][:3]}, "jobs/0")
    new_samples = list(torch.randn(5, 4))
    return names | {"new_samples": new_samples, "stream": iter(new_samples), "job": 1, "jobs": 2}


def held_store_names():
    store = write_store(sketcher_names(), "sketches")
    Curvature(store).save("curvature.safetensors")
    return {"query": store[0]}


def index_names(path="index"):
    names = language_names()
    model, tokenizer, texts = names["model"].eval(), names["tokenizer"], names["texts"]
    tokenizer.pad_token = tokenizer.eos_token

    def loss(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        logits = model(**batch).logits
        return next_token_losses(logits, batch.input_ids, attention_mask=batch.attention_mask)

    index = Index.build(path, model, texts, loss, batch_size=32, proj_dim=64)
    return names | {"index": index, "question": names["questions"][0], "text": texts[0]}


def checkpoint_names():
    first, second = index_names("first"), index_names("second")
    return {"indices": [first["index"], second["index"]], "questions": first["questions"]}


def t5_names():
    config = transformers.T5Config(
        vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return {"model": transformers.T5ForConditionalGeneration(config).to(DEVICE).eval()}


def trl_names():
    pytest.importorskip("trl")
    return run(section("recipes.md", "Hugging Face's Trainer")[:1], language_names())


# What the prose around a block takes as given.
GIVEN = {
    ("attribution.md", "The loss"): t5_names,
    ("attribution.md", "With torch.compile"): sketcher_names,
    ("explanations.md", "Explanations"): index_names,
    # Texts of two lengths fill their batches, which makes the 16,384 rows of H quick.
    ("recipes.md", "A language model"): lambda: language_names(128, lengths=(3, 4)),
    ("recipes.md", "Several checkpoints"): checkpoint_names,
    ("recipes.md", "Choosing layers"): language_names,
    ("recipes.md", "Packed texts"): language_names,
    ("recipes.md", "Hugging Face's Trainer"): language_names,
    ("recipes.md", "TRL's packed batches"): trl_names,
    ("recipes.md", "Diffusion models"): manual.diffusion_names,
    ("store.md", "Several folders as one"): folder_names,
    ("store.md", "Holding a store in memory"): held_store_names,
}


def place_of(block):
    return block.page, None if block.page in CONTINUED else block.heading


PYTHON = [block for block in BLOCKS if block.language == "python"]
EXAMPLES = {place: list(blocks) for place, blocks in itertools.groupby(PYTHON, place_of)}


@pytest.fixture(autouse=True)
def _isolated(tmp_path):
    with manual.isolated(tmp_path):
        yield


@pytest.mark.parametrize("place", EXAMPLES, ids=lambda place: ": ".join(filter(None, place)))
def test_example(place):
    names = GIVEN.get(place, dict)()
    # Other tests try the default compiler, which would take as long as all the examples.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        run(EXAMPLES[place], names)


def test_no_block_of_python_is_missed():
    assert sum(map(len, EXAMPLES.values())) == len(PYTHON)
    for block in BLOCKS:
        if block.language not in ("python", "sh"):
            with pytest.raises(SyntaxError):
                ast.parse(textwrap.dedent(block.code))


def test_the_loss_of_an_encoder_decoder():
    """Its block only defines it."""
    names = run(section("attribution.md", "The loss"), t5_names())
    model, loss = names["model"], names["loss"]
    ids, labels = torch.randint(1, 9, (2, 3, 5), device=DEVICE)
    labels[0, 3:] = -100
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}
    torch.testing.assert_close(loss(batch).sum() / (labels >= 0).sum(), model(**batch).loss)
    assert sketch_dataset(GradientSketcher(model, 8, seed=0), [batch], loss).shape == (3, 8)
