"""The gradient sketcher: hooks that turn an ordinary backward pass into per-sample sketches."""

import functools
from collections import defaultdict
from typing import Any, NoReturn, SupportsIndex

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sjlt import _checks, _masks
from sjlt._matrix import Matrix
from sjlt.attribution import _blocks, _graph, _plan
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
        self._visitor = object()
        self._reset()

        self._hooks = [each.register_hook(self._arrival_hook(each)) for each in self._blocks]
        for layer in dict.fromkeys(layer for layers in users.values() for layer in layers):
            tap = functools.partial(self._tap, layer)
            self._hooks.append(
                layer.module.register_forward_hook(tap, prepend=True, with_kwargs=True)
            )
        self._hooks.append(model.register_forward_pre_hook(self._before_model, with_kwargs=True))
        self._hooks.append(model.register_forward_hook(self._after_model))

    def collect(self) -> Any:
        """Returns the sketches of all backward passes since the last call, added up.

        That is a (batch, proj_dim) tensor in at least float32, or with `per_layer` a dict of them.
        """
        batch, missed = self._sketched_batch, self._arrived - self._reported
        taken = [(part.layer, part.block.take()) for part in self._parts]
        self._reset()
        if missed:
            self._refuse_use(missed.pop())
        if batch is None:
            raise RuntimeError(
                "there is nothing to collect: run a forward and a backward pass first"
            )
        now = _trainable(self._model)
        if changed := [(now | self._names)[each] for each in now.keys() ^ self._names.keys()]:
            raise RuntimeError(
                f"{changed[0]} was replaced, frozen or unfrozen: make a new sketcher"
            )

        first = self._parts[0].parameters[0]
        dtype = torch.promote_types(first.dtype, torch.float32)
        zeros = functools.partial(first.new_zeros, (batch, self.proj_dim), dtype=dtype)
        sketches: dict[str, Tensor] = {}
        for name, sums in taken:
            key = name if self._per_layer else ""
            sketches[key] = _blocks.plus(sketches.get(key), zeros() if sums is None else sums)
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
        self._arrived: set[Tensor] = set()  # parameters that got a gradient
        self._reported: set[Tensor] = set()  # and those that got one through a layer
        for part in self._parts:
            part.block.take()

    def _arrival_hook(self, parameter: Tensor) -> Any:
        return lambda gradient: None if gradient is None else self._arrived.add(parameter)

    def _before_model(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        self._input_shape = next((each.shape for each in tensors if each.dim()), None)
        for name, norm in self._batch_norms.items() if torch.is_grad_enabled() else ():
            if norm.training or norm.running_mean is None:
                raise RuntimeError(
                    f"{name} normalises over the batch, so samples have no gradients of their own: "
                    "call model.eval(), with running statistics"
                )

    def _after_model(self, model: nn.Module, args: Any, output: Any) -> None:
        for tensor in tree_leaves(output):
            if isinstance(tensor, Tensor) and torch.is_grad_enabled():
                self._check_uses(tensor)

    def _check_uses(self, tensor: Tensor) -> None:
        for leaf in _graph.untapped_leaves(tensor, self._visitor):
            if leaf in self._blocks:
                self._refuse_use(leaf)

    def _refuse_use(self, parameter: Tensor) -> NoReturn:
        raise RuntimeError(
            f"cannot sketch {self._names[parameter]}, which is used other than by calling its layer. "
            "Freeze it with requires_grad_(False), or project the result of vmap(grad(...)) instead."
        )

    def _tap(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return None
        x, *others = *args, *kwargs.values()
        if others or not isinstance(x, Tensor) or not isinstance(output, Tensor):
            raise RuntimeError(f"cannot sketch {layer.name}: it must take and return one tensor")
        self._check_uses(x)
        if self._input_shape is None:  # the model was entered other than by calling it
            self._input_shape = x.shape
        x, output = _one_row_per_sample(layer, x.detach(), output, self._input_shape)
        return _graph.Tap.apply(output, x, functools.partial(self._report, layer))

    def _report(self, layer: Layer, x: Tensor, delta: Tensor) -> None:
        if not self._hooks:
            return
        if self._sketched_batch not in (None, len(x)):
            raise RuntimeError(
                f"a batch of {len(x)} followed one of {self._sketched_batch}: call collect() after "
                "each batch"
            )
        self._sketched_batch = len(x)
        by_block: dict[_blocks.Block, dict[Tensor, Gradient]] = defaultdict(dict)
        with torch.no_grad(), torch.autocast(delta.device.type, enabled=False):
            for name, gradient in layer.rule(layer.module, x, delta).items():
                if (parameter := getattr(layer.module, name, None)) in self._blocks:
                    by_block[self._blocks[parameter]][parameter] = gradient
                    self._reported.add(parameter)
            for block, gradients in by_block.items():
                block.add(gradients)


def _trainable(model: nn.Module) -> dict[Tensor, str]:
    return {each: name for name, each in model.named_parameters() if each.requires_grad}


def _one_row_per_sample(
    layer: Layer, x: Tensor, output: Tensor, input_shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Repeats a call that all samples share, such as that of a position embedding."""
    batch = input_shape[0]
    if isinstance(layer.module, nn.Embedding) and x.dim() == 1:
        # One id for each sample, or the positions of all. With as many tokens as samples, the ids
        # themselves have to tell.
        is_square = 1 < len(x) == batch and input_shape[1:2] == (batch,)
        if is_square and x.equal(torch.arange(batch, device=x.device)):
            raise RuntimeError(
                f"cannot tell whether the ids of {layer.name} are positions or one for each sample: "
                "give them the shape (1, tokens) or (batch, 1), or change the batch size"
            )
        if len(x) != batch:
            x, output = x[None], output[None]
    if x.dim() and output.dim() > 1 and len(x) == len(output) and len(x) in (1, batch):
        if len(x) == batch:
            return x, output
        return x.expand(batch, *x.shape[1:]), output.expand(batch, *output.shape[1:]).contiguous()
    raise RuntimeError(
        f"cannot sketch {layer.name}: its input must have the batch size, {batch}, or 1 as its first "
        f"dimension, but has shape {list(x.shape)}"
    )
