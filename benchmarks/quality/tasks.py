"""The tasks. Each has a model, a way to train it, and samples that are the rows of a tensor."""

import copy
import re
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from sjlt.attribution import next_token_losses

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Task:
    stores: tuple[
        tuple[int, int | None], ...
    ]  # the k and bits of those that an index is set beside
    epochs: int
    training_batch: int
    batch_size: int  # for sketching
    rate: float
    decay = 0.0
    repeats = 1  # of the training on each half, whose losses are averaged

    def __init__(self, model: nn.Module, train: Tensor, queries: Tensor) -> None:
        self.model, self.train, self.queries = model.to(DEVICE).eval(), train, queries
        self._start = copy.deepcopy(model.state_dict())

    def losses(self, batch: Tensor, sample: bool = False) -> Tensor:
        """With `sample`, for labels that the model draws itself."""
        logits = self.model(self.features(batch[:, :-1].to(DEVICE)))
        labels = batch[:, -1].to(DEVICE, torch.int64)
        if sample:
            labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
        return functional.cross_entropy(logits, labels, reduction="none")

    def features(self, columns: Tensor) -> Tensor:
        return columns

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.model.parameters(), weight_decay=self.decay, fused=True)

    def fit(self, rows: Tensor, seed: int) -> None:
        """Trains from the start on these rows."""
        self.model.load_state_dict(self._start)
        optimizer, generator = self.optimizer(), torch.Generator().manual_seed(seed)
        order = [rows[torch.randperm(len(rows), generator=generator)] for _ in range(self.epochs)]
        batches = torch.cat(order).to(DEVICE).split(self.training_batch)
        train = self.train.to(DEVICE)
        for step, batch in enumerate(batches):
            share = min((step + 1) / 10, 1 - step / len(batches))
            optimizer.param_groups[0]["lr"] = self.rate * share
            (self.losses(train[batch]).sum() / self.training_batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    def half(self, number: int) -> Tensor:
        generator = torch.Generator().manual_seed(1000 + number)
        return torch.randperm(len(self.train), generator=generator)[: len(self.train) // 2]

    def losses_after(self, number: int) -> Tensor:
        """Those of the queries, after training on a half."""
        total = torch.zeros(len(self.queries))
        for repeat in range(self.repeats):
            self.fit(self.half(number), 1 + number * self.repeats + repeat)
            with torch.no_grad():
                total += torch.cat([*map(self.exact_losses, self.queries.split(32))]).cpu()
        return total / self.repeats

    def exact_losses(self, batch: Tensor) -> Tensor:
        return self.losses(batch)


class Digits(Task):
    """scikit-learn's 8 × 8 digits, and a network with 9,610 parameters."""

    stores = (1280, None), (9216, 4), (16_384, 2)
    epochs, training_batch, batch_size, rate, decay = 200, 1400, 256, 2e-2, 1e-3

    def __init__(self, split: int) -> None:
        from sklearn.datasets import load_digits

        pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
        torch.manual_seed(split)
        rows = torch.cat([pixels / 16, digits[:, None]], 1).float()[torch.randperm(len(digits))]
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        super().__init__(model, rows[:1400], rows[1400:])

    def fit(self, rows: Tensor, seed: int) -> None:
        self.training_batch = len(rows)
        super().fit(rows, seed)


class Letters(Task):
    """Predicts a text's next letter from the six before it, with many more samples than k."""

    stores = (3584, None), (16_384, 4), (28_672, 4)
    epochs, training_batch, batch_size, rate, decay, repeats = 8, 256, 1024, 1e-2, 1e-4, 2
    CONTEXT, KINDS, SAMPLES, QUERIES = 6, 32, 48_000, 400

    def __init__(self, text: Path, split: int) -> None:
        letters = torch.tensor(list(text.read_text().lower().encode()))
        codes = torch.full((256,), self.KINDS - 1)  # the last stands for all rare letters
        codes[letters.bincount().topk(self.KINDS - 1).indices] = torch.arange(self.KINDS - 1)
        windows = codes[letters].unfold(0, self.CONTEXT + 1, self.CONTEXT + 1)
        torch.manual_seed(split)
        rows = windows[torch.randperm(len(windows))[: self.SAMPLES + self.QUERIES]]
        layers = nn.Linear(self.CONTEXT * self.KINDS, 128), nn.GELU(), nn.Linear(128, self.KINDS)
        super().__init__(nn.Sequential(*layers), rows[self.QUERIES :], rows[: self.QUERIES])

    def features(self, columns: Tensor) -> Tensor:
        return functional.one_hot(columns, self.KINDS).flatten(1).float()


class Language(Task):
    """Fine-tunes a causal model on six sevenths of some articles. The others give the queries."""

    stores = ((262_144, 1),)
    bergson_sides: tuple[int, ...] = 26, 64  # the first takes about the bytes of an index's row
    epochs, training_batch, batch_size, rate = 3, 16, 32, 5e-5
    TOKENS = 256

    def __init__(self, name: str, text: Path, split: int, rounds_weights: bool = False) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name)
        # An article starts with a heading as in WikiText, or after two empty lines.
        texts = re.split(r"\n(?= = [^=].* = \n)|\n\n\n", text.read_text())
        articles = [tokenizer(x, verbose=False)["input_ids"] for x in texts if len(x) > 500]
        order = torch.randperm(len(articles), generator=torch.Generator().manual_seed(split))
        queries, train = (
            torch.tensor([token for number in own for token in articles[number]])
            .unfold(0, self.TOKENS, self.TOKENS)
            .contiguous()
            for own in order.tensor_split([len(order) // 7])
        )
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        if rounds_weights:
            round_weights(model)
        known = model.config.vocab_size  # an odd size would slow the last product down
        table = model.resize_token_embeddings(known, 64, mean_resizing=False).weight.data
        table[known:] = table[:known].mean(0)
        super().__init__(model, train, queries)

    def losses(self, batch: Tensor, sample: bool = False) -> Tensor:
        ids = batch.to(DEVICE)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            logits = self.model(ids, use_cache=False).logits
        return next_token_losses(logits, ids, sample=sample)

    def exact_losses(self, batch: Tensor) -> Tensor:
        return next_token_losses(self.model(batch.to(DEVICE), use_cache=False).logits, batch)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), weight_decay=0.01, fused=True)


class ShortTexts(Language):
    """The same articles in texts half as long, with four times the batch and the learning rate."""

    training_batch, batch_size, rate = 64, 64, 2e-4
    bergson_sides = (26,)
    TOKENS = 128


@torch.no_grad()
def round_weights(model: nn.Module) -> None:
    """To 16 even levels for each 32 entries of a matrix. GPT-2's positions keep 16 bits."""
    for name, weight in model.named_parameters():
        if weight.dim() != 2 or "wpe" in name:
            weight.copy_(weight.half())
            continue
        groups = weight.view(-1, 32)
        lowest, highest = groups.aminmax(dim=1, keepdim=True)
        steps = ((highest - lowest) / 15).clamp_min(1e-6).half().float()
        lowest = lowest.half().float()
        levels = ((groups - lowest) / steps).round().clamp(0, 15)
        groups.copy_(levels * steps + lowest)
