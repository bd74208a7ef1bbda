"""Proves a ride at the end of its forward pass, from the outputs, as the loss is still to come."""

import contextlib
from collections.abc import Hashable

import torch
from torch import Tensor

from sjlt.attribution._model import preserved_gradients
from sjlt.attribution._proof.graph import REENTRANT, Graph
from sjlt.attribution._proof.probe import Proof, prove
from sjlt.attribution._proof.rule_check import RuleCheck
from sjlt.attribution._riding.ledger import Ledger
from sjlt.attribution._riding.ride import Ride
from sjlt.attribution._torch_private import grad_through_checkpoints


class RideProver:
    def __init__(self, ledger: Ledger, check: RuleCheck) -> None:
        self._ledger, self._check = ledger, check
        self._proofs: dict[Hashable, tuple[int, Proof]] = {}

    def prove(self, ride: Ride, outputs: list[Tensor]) -> None:
        counts = _sample_counts(ride, outputs)
        ride.samples = counts[0]
        if not ride.samples or not ride.seen:
            return
        signature = frozenset(key for key, _ in ride.seen), tuple(count == 1 for count in counts)
        reading, proof = self._proofs.get(signature, (0, None))
        if proof is None or not proof.fits(ride, counts[reading]):
            # Other outputs, such as a shared bias, may have nothing to do with the loss.
            roots = [each for each in outputs if counts[0] in each.shape[:2]]
            if not roots and not (ride.is_whole_model and outputs):
                return
            proofs = [self._probe(ride, roots or outputs, count) for count in counts]
            reading = min(range(len(counts)), key=lambda each: proofs[each].has_mixed_rows)
            proof = proofs[reading]
            if proof.is_reusable and not proof.refused:
                self._proofs[signature] = reading, proof
        ride.samples, ride.proof = counts[reading], proof

    def _probe(self, ride: Ride, roots: list[Tensor], samples: int) -> Proof:
        graph = Graph(roots)
        generator = torch.Generator().manual_seed(0)
        gradients = [
            (torch.rand(root.shape[-1:], generator=generator) + 0.5).to(root).expand_as(root)
            for root in roots
        ]
        inputs = [ride.anchor]
        with contextlib.ExitStack() as stack:
            if graph.has(REENTRANT):
                inputs += [leaf for leaf in graph.leaves() if not ride.source_of(leaf)]
                stack.enter_context(grad_through_checkpoints())
                stack.enter_context(preserved_gradients(ride.plan.parameters))
            stack.enter_context(self._ledger.closed())

            def backward() -> None:
                torch.autograd.grad(roots, inputs, gradients, retain_graph=True, allow_unused=True)

            dims = (0, 1) if ride.has_moved_samples and ride.is_whole_model else (0,)
            proof = prove(ride, graph, samples, dims, backward, self._check)
        failed = self._check.failures()
        proof.refused |= {key for key in proof.layouts if failed.intersection(key[1])}
        proof.layouts = {
            key: each for key, each in proof.layouts.items() if key not in proof.refused
        }
        return proof


def _sample_counts(ride: Ride, outputs: list[Tensor]) -> list[int]:
    """The input's first dimension, unless the outputs show that the samples lie elsewhere."""
    shapes = [each.shape for each in outputs if each.numel() > 1]
    if not ride.is_whole_model or not shapes or any(ride.batch in shape[:2] for shape in shapes):
        return [ride.batch]
    own = shapes[0][0]
    is_plausible = own < ride.batch or own in ride.input_shapes[0][:2]
    return [own, ride.batch] if is_plausible else [ride.batch]
