"""Runs operations that have a rule, and taps their outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from sjlt.attribution._capture import arguments, merged, sources, tap
from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._capture.calls import Call
from sjlt.attribution._capture.compiled import CompiledTap
from sjlt.attribution._capture.purpose import Purpose
from sjlt.attribution._capture.rules import Batched, Product, Rule
from sjlt.attribution._capture.sites import (
    Computed,
    Factor,
    Merged,
    Site,
    Target,
    parameter_site,
)
from sjlt.attribution._capture.sources import Parameter, Recipe, Source, Tracked
from sjlt.attribution._capture.trainable import Trainable
from sjlt.attribution._torch_private import base_of

# An input is shrunk before it is saved if that gains this much. Several layers may share the input.
MIN_SHRINKAGE = 3


class Tapper:
    """It serves one call of the loss. The compiler traces it, so it keeps to simple Python."""

    def __init__(self, trainable: Trainable, purpose: Purpose) -> None:
        self.trainable = trainable
        self.purpose = purpose
        # The length of the model's first input, or 0. Only the speed depends on this guess.
        self.batch_size = 0
        self._casts: dict[tuple[int, torch.dtype], Tensor] = {}

    def note_model_input(self, model: nn.Module, args: Args, kwargs: Kwargs) -> None:
        for tensor in arguments.tensors_in((*args, *kwargs.values())):
            if tensor.dim() and not tensor.is_nested:
                self.batch_size = tensor.shape[0]
                return

    def guess_batch_size(self, shape: tuple[int, ...]) -> None:
        """For a loss that calls the model's parts, and not the model."""
        if not self.batch_size and len(shape) > 0:
            self.batch_size = shape[0]

    def drop_casts(self) -> None:
        self._casts.clear()

    def keeps_weights(self) -> bool:
        return not is_compiling() and self.purpose.keeps_weights

    def run(
        self,
        func: Any,
        args: Args,
        kwargs: Kwargs,
        call: Call,
        tracked: list[Tracked],
        copies: tuple[int, ...] = (),
        repeated_x: Tensor | None = None,
    ) -> Tensor | None:
        """Returns None, having run nothing, if the call has no parameter to tap.

        With `copies`, the output gains those leading dimensions, which `repeated_x` has already.
        """
        weight = self.target_of(tracked, call.weight)
        bias = self.target_of(tracked, call.bias)
        if (weight is None and bias is None) or not self._can_tap(call, tracked):
            return None
        is_traced = is_compiling()
        rule, weight_target, ids = _through_view(call.rule, weight)
        bias_target = None if bias is None else _bias_target(bias)
        if is_traced and (_is_computed(weight_target) or _is_computed(bias_target)):
            return None
        self.guess_batch_size(call.x.shape)

        dtype = _autocast_dtype(call.x) if call.rule.is_autocast else None
        x = self._input(call.rule, call.x if repeated_x is None else repeated_x, dtype)
        is_copy = len(copies) > 0
        new_weight = call.weight if weight is None else self._operand(weight, dtype, is_copy)
        new_bias = call.bias if bias is None else self._operand(bias, dtype, is_copy)
        saved = []
        if weight_target is not None:
            # Shrinking comes first, while the input is still in the GPU's cache.
            # The compiler would take the saved input for one that needs a gradient from the tap.
            saved_x = x.detach() if is_traced else x
            saved = [self._shrunk(saved_x, weight_target.source, rule), *call.buffers, *ids]

        def operation(new_x: Tensor) -> Any:
            if new_weight is call.weight and new_bias is call.bias and new_x is call.x:
                return func(*args, **kwargs)
            old = [call.weight, call.bias, call.x]
            return arguments.call_with(func, args, kwargs, old, [new_weight, new_bias, new_x])

        if repeated_x is not None:
            output = mapped(operation, len(copies))(x)
        else:
            output = operation(x)
            if isinstance(rule, Batched):
                output = output.mT if rule.has_columns else output
                # A walk of the graph steps from the output's rows to those of x.
                x = _with_rows_of(output, x.mT if rule.has_columns else x, rule.stack_dim)
                if weight_target is not None:
                    saved[0] = x.detach()
            if is_copy:
                output = output.expand(*copies, *output.shape)
                if weight_target is not None:
                    saved[0] = saved[0].detach().expand(*copies, *saved[0].shape)

        untapped = [x]
        if weight is None and call.weight is not None:
            untapped.append(call.weight)
        if bias is None and call.bias is not None:
            untapped.append(call.bias)
        output = self.add_tap(output, rule, weight_target, bias_target, saved, untapped)
        return output.mT if isinstance(rule, Batched) and rule.has_columns else output

    def add_tap(
        self,
        output: Tensor,
        rule: Rule,
        weight: Tracked | None,
        bias: Tracked | None,
        saved: list[Tensor],
        untapped: list[Tensor],
    ) -> Tensor:
        anchor = self.trainable.anchor
        if is_compiling():
            weight_key = None if weight is None else weight.source.key
            bias_key = None if bias is None else bias.source.key
            text = rule.as_text()
            tapped: Tensor = CompiledTap.apply(output, anchor, text, weight_key, bias_key, *saved)
            return tapped
        observer = self.purpose.observer
        is_unique = observer is not None or _is_computed(weight) or _is_computed(bias)
        make_site = Site if is_unique else parameter_site
        site = make_site(rule, _weight_target(rule, weight), _site_target(bias), output.shape)
        output = tap.apply_tap(output, anchor, self.trainable, self.purpose, site, saved, *untapped)
        if observer is not None:  # only now, as a checkpoint may end its second run in the tap
            observer.note_site(site)
        return output

    def target_of(self, tracked: list[Tracked], tensor: Tensor | None) -> Tracked | None:
        """A weight or a bias, if its gradient can be taken back to the parameters."""
        found = sources.find(tracked, tensor)
        if found is None or isinstance(found.source, Parameter):
            return found
        if not _is_computed(sources.as_view(found).root):
            return found
        if found.source.has_tap or self._is_like_compiler():
            return None
        return found

    def _is_like_compiler(self) -> bool:
        return is_compiling() or self.purpose.mimics_compiler

    def _can_tap(self, call: Call, tracked: list[Tracked]) -> bool:
        x = call.x
        if x is call.weight or x is call.bias or x.layout != torch.strided or x.is_nested:
            return False
        shared_x = sources.find(tracked, x)
        # The compiler fuses the plain gradient of a scale or a shift, which beats our kernel.
        if call.rule.is_left_to_compiler and (shared_x is not None or self._is_like_compiler()):
            return False
        # A product of parameters, as in `b @ a`, computes a weight.
        if shared_x is not None and not shared_x.source.has_tap and call.rule.input_side() == 0:
            return False
        if isinstance(call.rule, Batched) and (shared_x is not None or _is_frozen_weight(x)):
            return False
        return not any([each.tensor.is_complex() for each in tracked])

    def _input(self, rule: Rule, x: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Casts or copies it once, for both the operation and the tap."""
        if dtype is not None and x.dtype != dtype:
            x = x.to(dtype=dtype)  # PyTorch parses the keyword more quickly
        # For other strides, PyTorch would choose its kernel by whether the weight is detached.
        is_strided_batch = rule.input_side() is not None and x.dim() > 2 and not x.is_contiguous()
        if is_strided_batch and not (is_compiling() or self.purpose.in_training):
            x = x.contiguous()
        return x

    def _operand(self, tracked: Tracked, dtype: torch.dtype | None, is_copy: bool) -> Tensor:
        """The weight or the bias that the operation gets."""
        tensor, source = tracked
        if self.keeps_weights() and not is_copy:
            return tensor
        value = tensor.detach()
        if dtype is None or is_copy or is_compiling() or isinstance(source, Recipe):
            return value
        # Autocast would cast a detached weight again at each use, and save each copy.
        key = source.index, dtype
        if key not in self._casts:
            self._casts[key] = value.to(dtype=dtype)
        return self._casts[key]

    def _shrunk(self, x: Tensor, weight: Source, rule: Rule) -> Tensor:
        dim = rule.input_side()
        if dim is None or isinstance(weight, Recipe) or len(weight.shrunk_shape) == 0:
            return x
        size = weight.shrunk_shape[dim]
        # An operation that keeps its weight saves the whole input anyway.
        if x.shape[-1] < MIN_SHRINKAGE * size or self.keeps_weights():
            return x
        if is_compiling():
            shrunk: Tensor = torch.ops.sjlt_private.shrink(x, weight.key, dim, size)
            return shrunk
        return self.trainable.shrinker.shrink(weight.index, x.detach(), dim)


def mapped(function: Callable[..., Tensor], leading_dims: int) -> Callable[..., Tensor]:
    for _ in range(leading_dims):
        function = torch.vmap(function)
    return function


def _is_computed(target: Tracked | None) -> bool:
    return target is not None and isinstance(target.source, Recipe)


def _is_frozen_weight(x: Tensor) -> bool:
    if x.requires_grad:
        return False
    return isinstance(x, nn.Parameter) or isinstance(base_of(x), nn.Parameter)


def _with_rows_of(output: Tensor, x: Tensor, stack_dim: int) -> Tensor:
    """The input of a batched product, which may serve all the matrices."""
    if x.shape[:-1] == output.shape[:-1]:
        return x
    if x.dim() < output.dim():
        x = x.unsqueeze(stack_dim)
    return x.expand(*output.shape[:-1], -1)


def _through_view(rule: Rule, weight: Tracked | None) -> tuple[Rule, Tracked | None, list[Tensor]]:
    """The rule for what the weight is a view of, that tensor, and any ids that chose from it."""
    if weight is None or isinstance(weight.source, Parameter):
        return rule, weight, []
    root, is_transposed, place = sources.as_view(weight)
    ids = [place] if isinstance(place, Tensor) else []
    # Of any other computed tensor, the part that is used has the smaller gradient.
    if _is_computed(root) and len(ids) == 0 and merged.parts_of(root) is None:
        return rule, weight, []
    if not is_transposed and place is None:
        return rule, root, []
    rule_for_view = rule.for_view(is_transposed, place, int(root.tensor.shape[0]))
    if rule_for_view is None:
        return rule, weight, []
    return rule_for_view, root, ids


def _bias_target(bias: Tracked) -> Tracked:
    root = merged.without_casts(bias)
    return bias if _is_computed(root) else root


def _weight_target(rule: Rule, weight: Tracked | None) -> Target:
    parts = None
    if weight is not None and _is_computed(weight) and isinstance(rule, Product):
        parts = merged.parts_of(weight)
    if parts is None:
        return _site_target(weight)
    factors = [
        Factor(_tensor_target(factor), is_left, other.detach(), scale)
        for factor, is_left, other, scale in parts
    ]
    return Merged(factors)


def _site_target(target: Tracked | None) -> Target:
    return None if target is None else _tensor_target(target)


def _tensor_target(target: Tracked) -> int | Computed:
    if isinstance(target.source, Parameter):
        return target.source.index
    values: dict[Source, Tensor] = {}
    # A checkpoint will not repeat this work, so it must not count the tensors that are saved.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        value = _computed_again(target, values)
    inputs = {key.index: each for key, each in values.items() if isinstance(key, Parameter)}
    return Computed(value, inputs)


def _computed_again(tracked: Tracked, values: dict[Source, Tensor]) -> Tensor:
    """The tensor, from stand-ins for the parameters. `values` gets each step's result."""
    tensor, source = tracked
    if source not in values:
        if isinstance(source, Parameter):
            values[source] = tensor.detach().requires_grad_()
        else:
            inputs = [_computed_again(each, values) for each in source.inputs]
            values[source] = source.run(*inputs)
    return values[source]


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device_type = _device_type(x)
    if torch.is_autocast_enabled(device_type) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return None


def _device_type(x: Tensor) -> str:
    """Reading `device.type` takes microseconds."""
    if x.is_cuda:
        return "cuda"
    return "cpu" if x.is_cpu else x.device.type
