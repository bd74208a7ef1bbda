"""Sketches one batch of a data set: on the fast path if that is proved, and else on a slow one."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._batches.passes import NeedsPlainAutograd, Passes, add_whole
from sjlt.attribution._batches.slow import Failure, Splitter, backward_for_each
from sjlt.attribution._batches.splitting import Split, shapes_in
from sjlt.attribution._capture.sites import Site
from sjlt.attribution._methods.plan import Sums
from sjlt.attribution._model import preserved_gradients
from sjlt.attribution._proof.graph import COMPILED, Graph
from sjlt.attribution._proof.probe import Proof, prove
from sjlt.attribution._proof.rule_check import RuleCheck

INTERACTION = (
    "a sample by itself has another loss or gradient than in its batch, so samples have no "
    "gradients of their own. They may interact in the model or the loss, or the loss may be a mean "
    "or hold a term such as weight decay. Return each sample's own loss, as a vector"
)

MAX_TRACED_LOSSES = 8

# A (layers, samples, k) tensor, or the sums that are still to give one.
Result = Tensor | Sums


@dataclass
class Verdict:
    """What the checks found for one kind of batch."""

    reading: int  # which of the candidates is the number of samples
    proof: Proof
    strays: set[int]
    split: Split | None = None

    @property
    def slow(self) -> set[int]:
        """The parameters that the fast path cannot serve."""
        return self.strays | {index for key in self.proof.refused for index in key[1]}


class _Surprise(Exception):
    """A trusted backward pass met something that the proof did not, inside a checkpoint."""


class BatchSketcher:
    def __init__(
        self, passes: Passes, verdicts: dict[Hashable, Verdict], check: RuleCheck, loss: Hashable
    ) -> None:
        self._passes, self._verdicts, self._check, self._loss = passes, verdicts, check, loss
        self._has_seen_vector = False
        self._by_rows: dict[Hashable, bool] = {}  # for vectors of losses with another length
        self._latest = Verdict(0, Proof(), set())
        self.slow: set[int] = set()  # so far
        self.has_seen_mean = False

    def sketch(self, batch: Any, samples: int | None = None) -> Result:
        """`samples` is their number, if the caller knows it."""
        for _ in range(2):
            try:
                return self._attempt(batch, samples)
            except _Surprise:
                continue
            except NeedsPlainAutograd:
                break
        self._passes.uses_taps = False
        return self._attempt(batch, samples)

    def _attempt(self, batch: Any, samples: int | None) -> Result:
        run = _Run(self._passes, batch, self._has_seen_vector, samples)
        if run.is_in_doubt:
            run.settle_doubt(self._by_rows, self._check)
        self._has_seen_vector |= run.is_vector and run.counts[0] > 1
        self.has_seen_mean |= run.is_mean
        if not run.counts[0]:
            return Sums(self._passes.plan, 0).stacked()
        signature = self._loss, run.signature()
        verdict = self._verdicts.pop(signature, None)
        if verdict and not run.fits(verdict):
            verdict = None
        is_new = verdict is None
        verdict = verdict or run.examine(0, self._check)
        is_compiled = run.graph.has(COMPILED) and not self._passes.tapper.acts_compiled
        if is_compiled and verdict.slow and run.counts[verdict.reading] > 1:
            # Samples cannot be selected inside compiled code, which may hold the sum of the losses.
            del run
            result = self._attempt_eagerly(batch, samples)
            verdict = self._latest
        elif is_new or (known := run.follow(verdict)) is None:
            verdict, result = run.decide(
                verdict if is_new else run.examine(0, self._check), self._check
            )
        else:
            result = known
        self._latest = verdict
        self.slow |= verdict.slow
        if verdict.proof.is_reusable or (verdict.slow and verdict.proof.dim is not None):
            self._verdicts[signature] = verdict
        return result

    def _attempt_eagerly(self, batch: Any, samples: int | None) -> Result:
        tapper = self._passes.tapper
        tapper.acts_compiled = True
        try:
            with torch.compiler.set_stance("force_eager"):
                return self._attempt(batch, samples)
        finally:
            tapper.acts_compiled = False


class _Run:
    """One forward pass, and what can be done with its graph."""

    def __init__(
        self, passes: Passes, batch: Any, expects_vector: bool, samples: int | None
    ) -> None:
        self._passes, self._batch, self.tapper = passes, batch, passes.tapper
        self._losses = passes.forward(batch)
        self.graph = Graph([self._losses])
        self._leaves = self.graph.leaves()
        in_batch = [shape for shape in shapes_in(batch) if shape]
        shapes = [*self.tapper.input_shapes, *in_batch, (*self._losses.shape, 1)]
        self._input_shape, self._lengths = shapes[0], {shape[0] for shape in in_batch}
        # `counts` has the candidates for the number of samples, with 0 for none.
        self.is_in_doubt = False
        if self._losses.shape[:1] == (samples,) == (self._losses.numel(),):
            self.is_vector, self.counts = True, [len(self._losses)]
        elif samples == 1 and shapes[0][0]:
            self.is_vector, self.counts = False, [1, 0, 0]
        elif self._has_one_loss_each(shapes, expects_vector):
            self.is_vector, self.counts = True, [len(self._losses)]
            self.is_in_doubt = self._may_be_of_rows(expects_vector)
        else:
            self.is_vector, self.counts = False, self._counts_in_sum(shapes[0])
        self.is_mean = not self.is_vector and self.counts[0] > 1 and self.graph.ends_in_mean()

    def settle_doubt(self, known: dict[Hashable, bool], check: RuleCheck) -> None:
        """A vector such as `losses[mask]` counts as its sum, with a sample for each input row."""
        rows, losses = self._input_shape[0], len(self._losses)
        fits_second, fits_batch = self._input_shape[1:2] == (losses,), losses in self._lengths
        key = self.graph.kinds, fits_second, fits_batch, rows == 1
        as_vector, self.counts, self.is_vector = self.counts, [rows, 0, 0], False
        if (by_rows := known.get(key)) is None:
            traced = self._rows_behind_losses(rows)
            reached = [row for own in traced for row in own]
            # Pairs and graphs have several rows for each loss. Losses that share rows are terms
            # of a sum, unless the rows are tokens, or an input that is the same for all samples.
            are_terms = len(set(reached)) < len(reached) and not (fits_second or fits_batch)
            by_rows = are_terms or all(len(own) <= 1 for own in traced)
            if by_rows and rows > 1 and self.examine(0, check).slow:
                may_split = not fits_batch and bool(reached or not fits_second)
                by_rows = may_split and not isinstance(self._splitter(rows).search(), Failure)
            if reached or not by_rows:
                known[key] = by_rows
        if not by_rows:
            self.counts, self.is_vector = as_vector, True

    def signature(self) -> Hashable:
        """Batches that agree in this share a verdict. Their sizes and lengths may differ."""
        sites = frozenset(key for key, _ in self.tapper.seen)
        reached = frozenset(id(leaf) for leaf in self._leaves if self.tapper.source_of(leaf))
        ones = tuple(count == 1 for count in self.counts)
        return self.graph.kinds, sites, reached, self.is_vector, ones[:2]

    def fits(self, verdict: Verdict) -> bool:
        samples = self.counts[verdict.reading]
        return samples == 1 or (samples > 0 and verdict.proof.fits(self.tapper, samples))

    def follow(self, verdict: Verdict) -> Result | None:
        """None if the verdict does not hold for this batch."""
        samples = self.counts[verdict.reading]
        if samples == 1 or not verdict.slow:
            return self._fast(verdict)
        if self.is_mean:
            return None
        if verdict.split is not None:
            result = self._splitter(samples).run(verdict.split)
            return result if isinstance(result, Tensor) else None
        if verdict.proof.dim is None:
            return None
        cut = self.graph.cut(samples, verdict.proof.dim)
        with preserved_gradients(self._passes.others(self._leaves)):
            return backward_for_each(self._passes, self._losses, cut, samples)

    def examine(self, reading: int, check: RuleCheck) -> Verdict:
        strays: set[int] = set()

        def backward() -> None:
            self._passes.backward(self._losses, None, lambda index, _: strays.add(index), True)

        may_be_second = not self.is_vector and (reading > 0 or self.tapper.has_moved_samples)
        dims = (1,) if reading == 1 else (0, 1) if may_be_second else (0,)
        with preserved_gradients(self._passes.others(self._leaves)):
            proof = prove(self.tapper, self.graph, self.counts[reading], dims, backward, check)
        if check.failures():
            raise NeedsPlainAutograd
        return Verdict(reading, proof, strays)

    def decide(self, first: Verdict, check: RuleCheck) -> tuple[Verdict, Result]:
        """Takes the first reading that the fast path or a split bears out."""
        undecided = []
        for reading, samples in enumerate(self.counts):
            if not samples or samples in self.counts[:reading]:
                continue
            verdict = self.examine(reading, check) if reading else first
            if samples == 1 or not verdict.slow:
                return verdict, self._fast(verdict)
            if self.is_mean:
                raise ValueError(
                    "the loss is a mean, which the slow path cannot scale as the fast one does: "
                    "return each sample's loss, or their sum"
                )
            found = self._search_split(samples)
            if not isinstance(found, Failure):
                verdict.split, result = found
                return verdict, result
            is_sure = found is Failure.OTHER_LOSSES and not self.graph.has_16_bits()
            differs = found in (Failure.OTHER_LOSSES, Failure.OTHER_SKETCH)
            if not (is_sure or (differs and verdict.proof.has_mixed_rows)):
                undecided.append(verdict)
            if found is Failure.RANDOM:
                break
        # Another reading is no excuse for samples that interact, unless its rows do not mix.
        plausible = [
            each
            for each in undecided
            if each is first
            or ((each.proof.layouts or each.proof.refused) and not each.proof.has_mixed_rows)
        ]
        for verdict in sorted(plausible, key=lambda each: each.proof.has_mixed_rows):
            if (slow := self.follow(verdict)) is not None:
                return verdict, slow
        raise RuntimeError(INTERACTION)

    def _fast(self, verdict: Verdict) -> Sums:
        plan, samples = self._passes.plan, self.counts[verdict.reading]
        # Compiled code reuses the memory of the factors as soon as it has reported them.
        sums = Sums(plan, samples, postpones=not self.graph.has(COMPILED))

        def add(site: Site, delta: Tensor, saved: list[Tensor]) -> None:
            if arrange := verdict.proof.arrangement(site, samples):
                site.add_to(sums, plan, arrange, delta, saved)
            elif delta.numel():
                raise _Surprise

        def add_stray(index: int, gradient: Tensor) -> None:
            if samples > 1:
                raise _Surprise
            add_whole(sums, index, gradient)

        self._passes.backward(self._losses, add, add_stray, keep=False)
        return sums

    def _splitter(self, samples: int, as_sum: bool = False) -> Splitter:
        is_vector, rough = self.is_vector and not as_sum, self.graph.has_16_bits()
        return Splitter(self._passes, self._batch, self._losses, samples, is_vector, rough)

    def _search_split(self, samples: int) -> tuple[Split, Tensor] | Failure:
        found = self._splitter(samples).search()
        may_be_chance = self.is_vector and samples == self._input_shape[0]
        if may_be_chance and found in (Failure.NOT_RUN, Failure.OTHER_LOSSES):
            # The losses may be sorted, or be those of as many tokens as there are samples.
            as_sum = self._splitter(samples, as_sum=True).search()
            return found if isinstance(as_sum, Failure) else as_sum
        return found

    def _may_be_of_rows(self, expects_vector: bool) -> bool:
        (rows, *rest), losses = self._input_shape, len(self._losses)
        if rows in (0, losses) or (losses in self._lengths and rows not in self._lengths):
            return False
        has_tokens_first = self._passes.has_tokens_first or (rows == 1 and expects_vector)
        return not (has_tokens_first and rest[:1] == [losses])

    def _rows_behind_losses(self, rows: int) -> list[set[int]]:
        """For some of the losses, the input rows on which each depends in its last steps."""
        losses, inputs = len(self._losses), self.graph.cut(rows, 0)
        backward = self.graph.repeatable(
            lambda: self._passes.backward(self._losses, lambda *_: None, lambda *_: None, True)
        )
        traced = []
        for number in range(0, losses, losses // MAX_TRACED_LOSSES + 1):
            with (
                preserved_gradients(self._passes.others(self._leaves)),
                self.graph.cut(losses, 0).keeping(torch.arange(losses) == number),
            ):
                traced.append(inputs.reached(backward))
        return traced

    def _has_one_loss_each(self, shapes: list[tuple[int, ...]], expects_vector: bool) -> bool:
        """Not so for a sum, also one of shape (1,), or for a loss for each token."""
        losses, first = self._losses, shapes[0]
        if not losses.dim() or losses.shape[1:].numel() != 1:
            return False
        if len(losses) == 1 and first[0] > 1 and not expects_vector:
            is_batched = any(shape[0] % first[0] == 0 for shape in self.graph.summands())
            return not is_batched or (first[1:2] == (1,) and len(first) < 4)
        return len(losses) <= first[0] or any(len(losses) in shape[:2] for shape in shapes[:-1])

    def _counts_in_sum(self, first: tuple[int, ...]) -> list[int]:
        """The input's first dimension, its second, and the first of what the loss adds up."""
        summands = self.graph.summands()
        # Without a sign of that layout, samples that interact would pass for tokens.
        second = first[1] if len(first) > 1 and self._passes.has_tokens_first else 0
        return [first[0], second, summands[0][0] if summands and summands[0][0] < first[0] else 0]
