"""Compares a site's rule and projector with plain autograd, on random rows of the site's shape."""

from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.sites import Site
from sjlt.attribution._capture.tap import outside_checkpoints
from sjlt.attribution._methods.gradients import Dense, Gradient
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._methods.sums import LayerSum
from sjlt.attribution._torch_private import no_autocast, no_torch_function

SAMPLES, ROWS = 2, 2
# TensorFloat-32 rounds to about 1e-3, and a wrong rule errs by about 1.
TOLERANCE = 2e-2


class RuleCheck:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._waiting: dict[Any, tuple[Site, torch.Size, list[Tensor]]] = {}
        self._passed: set[Any] = set()

    def note(self, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        """Sites with one rule, shapes and kind of projector run the same code: one is checked."""
        kinds = tuple(
            (self._plan.parameters[index].shape, type(self._plan.projectors[index]))
            for index in site.parameters
        )
        if (key := (site.description, kinds)) not in self._passed:
            row_shape = (saved[0] if saved else delta).shape[len(site.rows) :]
            self._waiting[key] = site, row_shape, saved[1:]

    def failures(self) -> set[int]:
        """Checks what was noted, and returns the parameters of the sites that disagree."""
        failed: set[int] = set()
        with no_torch_function(), no_autocast(), torch.enable_grad(), outside_checkpoints():
            while self._waiting:
                key, (site, row_shape, buffers) = self._waiting.popitem()
                if self._agrees(site, row_shape, buffers):
                    self._passed.add(key)
                else:
                    failed.update(site.parameters)
        return failed

    def _agrees(self, site: Site, row_shape: torch.Size, buffers: list[Tensor]) -> bool:
        device = self._plan.parameters[site.parameters[0]].device
        generator = torch.Generator(device).manual_seed(0)
        options: dict[str, Any] = {"device": device, "dtype": torch.float32}
        rule, buffers = site.rule, [buffer.float() for buffer in buffers]
        pairs: list[tuple[Any, Gradient, Tensor]] = []
        if site.weight is None:
            output = torch.zeros(SAMPLES * ROWS, *row_shape, **options)
        else:
            shape = site.weight_shape(self._plan)
            if site.key[0] == "Embedding":
                x = torch.randint(shape[0], (SAMPLES * ROWS,), generator=generator, device=device)
            else:
                row_shape = row_shape if rule.input_dim is None else shape[rule.input_dim :][:1]
                x = torch.randn(SAMPLES * ROWS, *row_shape, generator=generator, **options)
            weight = torch.ones((), **options).expand(shape).requires_grad_()
            output = torch.cat([rule.apply(own, weight, *buffers) for own in x.split(ROWS)])
        delta = torch.randn(output.shape, generator=generator, **options)
        # With unequal weights, the weighted sum of the sketches tests each of them.
        weights = torch.arange(1, SAMPLES + 1, **options)
        weighted = (delta.movedim(0, -1) * weights.repeat_interleave(ROWS)).movedim(-1, 0)
        delta = delta.unflatten(0, (SAMPLES, ROWS))
        if site.weight is not None:
            gradient = rule.of_weight(x.unflatten(0, (SAMPLES, ROWS)), delta, shape, *buffers)
            pairs.append((site.weight, gradient, torch.autograd.grad(output, weight, weighted)[0]))
        if site.bias is not None:
            gradient = Dense(rule.of_bias(delta))
            bias = torch.zeros_like(gradient.values[0], requires_grad=True)
            biased = rule.add_bias(output.detach(), bias)
            pairs.append((site.bias, gradient, torch.autograd.grad(biased, bias, weighted)[0]))
        return all(self._match(*pair, weights) for pair in pairs)

    def _match(self, target: Any, fast: Gradient, plain: Tensor, weights: Tensor) -> bool:
        if isinstance(target, int):
            result, expected = self._sketch(target, fast), self._sketch(target, Dense(plain[None]))
        else:
            result, expected = fast.dense().flatten(1), plain.flatten()[None]
        error = (weights.to(result) @ result - expected[0]).norm()
        return bool(error <= TOLERANCE * (result.norm() + plain.norm() / plain.numel() ** 0.5))

    def _sketch(self, index: int, gradient: Gradient) -> Tensor:
        total = LayerSum(self._plan.formed_bytes)
        if projector := self._plan.projectors[index]:
            projector.add(gradient, total)
        result = total.result()
        return torch.zeros(len(gradient[0]), 1) if result is None else result
