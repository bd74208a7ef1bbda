"""The gradient sketcher: hooks that turn an ordinary backward pass into per-sample sketches."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sjlt import _checks
from sjlt._core import masks as _masks
from sjlt._core.matrix import Matrix
from sjlt.attribution import _audit, _blocks, _plan, _tap
from sjlt.attribution._gradients import Gradient
from sjlt.attribution._plan import Layer


class GradientSketcher:
    """Sketches each sample's gradient of a model's trainable parameters, during `backward()`.

    The hooks are on from construction until `close()`, or the end of a `with` block. Batches come
    first in every layer's input, and the loss should be a sum over samples.

    Args:
        model: made of linear, embedding, convolution and normalisation layers.
        proj_dim: k, the size of a sketch.
        c: entries per column of the projection.
        seed: with the model's shapes and the other arguments, it fixes the sketch for good.
        method: "exact" projects the whole gradient. "grass" and "factgrass" keep only some entries.
        per_layer: give a dict with one sketch for each layer, by name.
        mask_size: the entries kept, 4k by default: in all for "grass" without `per_layer`, and
            otherwise in each layer.
        rescale: scale what is kept, so that inner products are unbiased.
    """

    def __init__(
        self,
        model: nn.Module,
        proj_dim: SupportsIndex,
        c: SupportsIndex = 1,
        *,
        seed: SupportsIndex,
        method: str = "exact",
        per_layer: bool = False,
        mask_size: SupportsIndex | None = None,
        rescale: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, but is {type(model).__name__}")
        if method not in _plan.METHODS:
            raise ValueError(f"method must be one of {_plan.METHODS}, but is {method!r}")
        _, self.proj_dim, c = _checks.matrix_sizes(1, proj_dim, c)
        matrix = Matrix(self.proj_dim, c, _checks.signed_seed(seed))
        mask_size = min(4 * self.proj_dim, _masks.MAX_SIZE) if mask_size is None else mask_size
        mask_size = _checks.in_range("mask_size", mask_size, 1, _masks.MAX_SIZE)
        self._model, self._per_layer = model, per_layer
        self._names = _trainable(model)
        if not self._names:
            raise ValueError("the model must have a trainable parameter, but all are frozen")
        users = _plan.find_layers(model, self._names)
        settings = _plan.Settings(matrix, method, per_layer, mask_size, rescale)
        self._parts = _plan.make_parts(users, settings)
        self._blocks = {each: part.block for part in self._parts for each in part.parameters}
        self._batch_norms = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, nn.modules.batchnorm._BatchNorm)
        }
        self._audit = _audit.Audit(self._names)
        self._reset()

        self._hooks = [self._audit.watch_parameter(each) for each in self._blocks]
        for layer in dict.fromkeys(layer for layers in users.values() for layer in layers):
            hook = _Hook(functools.partial(self._after_layer, layer))
            self._hooks.append(
                layer.module.register_forward_hook(hook, prepend=True, with_kwargs=True)
            )
        self._hooks.append(
            model.register_forward_pre_hook(_Hook(self._before_model), with_kwargs=True)
        )
        self._hooks.append(model.register_forward_hook(_Hook(self._after_model)))

    def collect(self) -> Any:
        """Returns the sketches of all backward passes since the last call, added up.

        That is a (batch, proj_dim) tensor in at least float32, or with `per_layer` a dict of them.
        """
        batch = self._sketched_batch
        taken = [(part.layer, part.block.take()) for part in self._parts]
        try:
            if batch is None:
                raise RuntimeError("there is nothing to collect: run a forward and a backward pass")
            self._audit.finish(batch)
        finally:
            self._reset()
        now = _trainable(self._model)
        if changed := [(now | self._names)[each] for each in now.keys() ^ self._names.keys()]:
            raise RuntimeError(
                f"{changed[0]} was replaced, frozen or unfrozen: make a new sketcher"
            )

        first = self._parts[0].parameters[0]
        dtype = torch.promote_types(first.dtype, torch.float32)
        zeros = functools.partial(first.new_zeros, (batch, self.proj_dim), dtype=dtype)
        terms: dict[str, list[Tensor]] = defaultdict(list)
        for name, sums in taken:
            terms[name if self._per_layer else ""].append(
                zeros() if sums is None else sums.to(first.device)
            )
        sketches = {name: torch.stack(own).sum(0) for name, own in terms.items()}
        return sketches if self._per_layer else sketches[""]

    def close(self) -> None:
        """Removes every hook. What has been sketched can still be collected."""
        while self._hooks:
            self._hooks.pop().remove()

    def __enter__(self) -> "GradientSketcher":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _reset(self) -> None:
        self._input_shape: torch.Size | None = None
        self._sketched_batch: int | None = None
        self._audit.reset()
        for part in self._parts:
            part.block.take()

    def _before_model(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self._input_shape = next(
            (each.shape for each in _tensors((args, kwargs)) if each.dim()), None
        )
        for name, norm in self._batch_norms.items():
            if norm.training or norm.running_mean is None:
                raise RuntimeError(
                    f"{name} normalises over the batch, so samples have no gradients of their own: "
                    "call model.eval(), with running statistics"
                )

    def _after_model(self, model: nn.Module, args: Any, output: Any) -> None:
        for tensor in _tensors(output):
            self._audit.search(tensor)

    def _after_layer(self, layer: Layer, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        inputs = [*args, *kwargs.values()]
        if len(inputs) != 1 or not isinstance(inputs[0], Tensor) or not isinstance(output, Tensor):
            raise RuntimeError(
                f"cannot sketch {layer.name}: it must take and return one tensor. {_plan.ADVICE}"
            )
        x = inputs[0]
        if self._input_shape is None:  # the model was entered other than by calling it
            self._input_shape = x.shape
        self._audit.batch = self._input_shape[0]
        self._audit.search(x)
        report = functools.partial(self._report, layer, self._audit.watch_call(x, output))
        return _tap.tapped(layer, x, output, self._input_shape, report)

    def _report(self, layer: Layer, leaves: list[Any], x: Tensor, delta: Tensor) -> None:
        if self._hooks and torch.is_grad_enabled():
            raise RuntimeError("cannot sketch a backward pass with create_graph=True")
        # A pass for the gradient of the model's input alone does not count.
        if not self._hooks or not any(map(_audit.gets_gradient, leaves)):
            return
        if self._sketched_batch not in (None, len(x)):
            raise RuntimeError(
                f"a batch of {len(x)} followed one of {self._sketched_batch}: call collect() after "
                "each batch"
            )
        self._sketched_batch = len(x)
        by_block: dict[_blocks.Block, dict[Tensor, Gradient]] = defaultdict(dict)
        with torch._C._DisableAutocast():  # far quicker than torch.autocast(enabled=False)
            for name, gradient in layer.rule(layer.module, x, delta).items():
                if (parameter := getattr(layer.module, name, None)) in self._blocks:
                    by_block[self._blocks[parameter]][parameter] = gradient
            for block, gradients in by_block.items():
                block.add(gradients)


class _Hook:
    """Runs only under ordinary autograd. In a copy or pickle of the model, it does nothing."""

    def __init__(self, call: Callable[..., Any] | None = None) -> None:
        self._call = call and torch.compiler.disable(call)

    def __call__(self, *arguments: Any) -> Any:
        is_recorded = torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active()
        return self._call(*arguments) if self._call and is_recorded else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()


def _trainable(model: nn.Module) -> dict[Tensor, str]:
    return {each: name for name, each in model.named_parameters() if each.requires_grad}


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]
