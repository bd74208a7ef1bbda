"""The manual's recipes for Hugging Face's Trainer and TRL, against plain autograd."""

import copy

import manual
import pytest
import torch
import transformers
from manual import language_names, run, section
from reference import Matrix
from torch.nn.functional import cross_entropy

from sjlt.attribution import GradientSketcher

K, SEED, EPOCHS = 32, 5, 2
# A gradient passes through some tens of roundings in float32, and the sketch's sums cancel.
TOLERANCE = 1024 * torch.finfo(torch.float32).eps
TRAINER = "recipes.md", "Hugging Face's Trainer"


@pytest.fixture(autouse=True)
def _isolated(tmp_path):
    with manual.isolated(tmp_path):
        yield


class Snapshots(transformers.TrainerCallback):
    def __init__(self):
        self.by_step = {}

    def on_step_begin(self, args, state, control, model, **others):
        self.by_step[state.global_step] = copy.deepcopy(model.state_dict())


def options_for(device, has_checkpoints):
    return {
        "output_dir": "run",
        "use_cpu": device.type == "cpu",
        "bf16": False,
        "gradient_checkpointing": has_checkpoints,
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",  # Adam would magnify the rounding of gradients near 0
        "learning_rate": 0.3,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }


def true_sketch(model, ids):
    ids = torch.tensor(ids)
    loss = cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum")
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    whole = torch.cat([each.flatten() for each in gradients])[None]
    return Matrix.seeded(whole.shape[1], K, 1, SEED).project(whole).value[0]


def check_sketches(trainer, snapshots, all_ids):
    rows = torch.cat([rows for _, rows, _ in trainer.recorded])
    first_epoch, second_epoch = rows.view(EPOCHS, -1).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(len(all_ids)))
    assert first_epoch != second_epoch
    model = manual.make_language_model("cpu").double()
    for step, rows, sketches in trainer.recorded:
        model.load_state_dict(snapshots.by_step[step])
        for row, sketch in zip(rows.tolist(), sketches, strict=True):
            expected = true_sketch(model, all_ids[row])
            assert (sketch - expected).norm() <= TOLERANCE * expected.norm()


def check_same_training(trainer, plain):
    for own, other in zip(trainer.model.parameters(), plain.model.parameters(), strict=True):
        assert (own - other).norm() <= TOLERANCE * other.norm()
    for name in ("loss", "eval_loss"):
        own, other = (
            [entry[name] for entry in each.state.log_history if name in entry]
            for each in (trainer, plain)
        )
        assert len(own) == trainer.state.global_step
        assert own == pytest.approx(other, rel=TOLERANCE)


def trained(kind, model, arguments, **options):
    trainer = kind(model, arguments, **options)
    trainer.train()
    return trainer


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_the_trainer(device, has_checkpoints):
    names = run(section(*TRAINER)[:1], language_names(19, device=device))  # 4 + 4, 4 + 4, and 3
    model, tokenizer = names["model"], names["tokenizer"]
    tokenizer.pad_token = tokenizer.eos_token
    all_ids = tokenizer(names["texts"]).input_ids
    samples = [{"input_ids": ids, "labels": ids, "row": row} for row, ids in enumerate(all_ids)]
    data = {"train_dataset": samples, "eval_dataset": samples[:5]}
    data["data_collator"] = transformers.DataCollatorForSeq2Seq(tokenizer)
    options = options_for(device, has_checkpoints)

    arguments = transformers.TrainingArguments(**options)
    plain = trained(transformers.Trainer, copy.deepcopy(model), arguments, **data)
    arguments = transformers.TrainingArguments(**options, remove_unused_columns=False)
    snapshots = Snapshots()
    extras = {"sketcher": GradientSketcher(model, K, seed=SEED), "callbacks": [snapshots]}
    trainer = trained(names["RecordingTrainer"], model, arguments, **data, **extras)

    check_sketches(trainer, snapshots, all_ids)
    check_same_training(trainer, plain)


def test_trls_packed_batches(device):
    trl = pytest.importorskip("trl")
    names = run(section(*TRAINER)[:1], language_names(1))
    run(section("recipes.md", "TRL's packed batches"), names)
    model, tokenizer = manual.make_language_model(device), names["tokenizer"]
    texts = [*manual.make_texts(21, range(4, 10)), "a", "a b " * 9]  # one has no loss; one is cut
    packs = names["packed"](texts, 16)
    assert not names["collate"](list(packs))["is_real"].all()
    assert len(packs) % 4
    data = {"train_dataset": packs, "eval_dataset": packs, "processing_class": tokenizer}
    options = options_for(device, has_checkpoints=True)  # as TRL has by default
    options["dataset_kwargs"] = {"skip_prepare_dataset": True}

    plain = trained(trl.SFTTrainer, copy.deepcopy(model), trl.SFTConfig(**options), **data)
    arguments = trl.SFTConfig(**options, remove_unused_columns=False)
    snapshots = Snapshots()
    extras = {"sketcher": GradientSketcher(model, K, seed=SEED), "callbacks": [snapshots]}
    extras["data_collator"] = names["collate"]
    trainer = trained(names["RecordingSFTTrainer"], model, arguments, **data, **extras)

    check_sketches(trainer, snapshots, [ids[:16] for ids in tokenizer(texts).input_ids])
    check_same_training(trainer, plain)
