"""Runs operations that have a rule, and taps their outputs."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.jit import ScriptModule

from sjlt.attribution._capture import sources, tap
from sjlt.attribution._capture.calls import Call
from sjlt.attribution._capture.sites import Computed, Site, Target, parameter_site
from sjlt.attribution._capture.sources import Parameter, Recipe, Tracked
from sjlt.attribution._methods.plan import Plan

# An input is shrunk before it is saved if that gains this much. Several layers may share the input.
MIN_SHRINKAGE = 3


class Tapper:
    """Unless it `keeps_gradients`, it detaches each tapped weight, which saves that gradient."""

    def __init__(self, plan: Plan, keeps_gradients: bool) -> None:
        self.plan, self.keeps_gradients = plan, keeps_gradients
        # A tensor holds its source under this name. Each sketcher that records has its own.
        self.attribute = f"_sjlt_source_{uuid.uuid4().hex if keeps_gradients else ''}"
        self.anchor = torch.empty((), device=plan.parameters[0].device, requires_grad=True)
        self.indices = {id(each): index for index, each in enumerate(plan.parameters)}
        self.reports: dict[Any, tap.Report] = {}
        self.is_own_pass = False  # the backward pass that is running
        self.uses_taps = True
        self.acts_compiled = False  # make the sites that compiled code would
        self.batch = 0  # the length of the model's first input, on which only the speed depends
        self.casts: dict[tuple[int, torch.dtype], Tensor] = {}
        keys = tap.make_keys(self, len(plan.parameters))
        self._sources = [
            Parameter(index, each.shrunk_shape if each and not keeps_gradients else (), keys[index])
            for index, each in enumerate(plan.projectors)
        ]

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Marks the parameters for the time being. An inner `with` leaves that to the outer one."""
        if hasattr(self.plan.parameters[0], self.attribute) and self.keeps_gradients:
            yield
            return
        with contextlib.ExitStack() as stack:
            if not isinstance(model, ScriptModule):
                stack.enter_context(model.register_forward_pre_hook(self._note, with_kwargs=True))
            for parameter, source in zip(self.plan.parameters, self._sources, strict=True):
                setattr(parameter, self.attribute, source)
            try:
                yield
            finally:
                for parameter in self.plan.parameters:
                    source = vars(parameter).pop(self.attribute, None)
                    if source and not self.keeps_gradients:
                        source.spoil()  # a model may keep a recipe, which the next tapper would see

    def _note(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        for tensor in sources.tensors_in(args, kwargs)[::-1]:
            if tensor.dim() and not tensor.is_nested:
                self.batch = tensor.shape[0]

    def may_track(self, tensors: list[Tensor]) -> bool:
        for tensor in tensors:
            if hasattr(tensor, self.attribute):
                return self.uses_taps
        return False

    def source_of(self, tensor: Tensor) -> sources.Source | None:
        return getattr(tensor, self.attribute, None) if self.uses_taps else None

    def shrink(self, index: int, x: Tensor, dim: int) -> Tensor:
        projector = self.plan.projectors[index]
        assert projector
        return projector.shrink(x, dim)

    def run(
        self,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: Call,
        tracked: list[Tracked],
        sizes: tuple[int, ...] = (),
        repeated_x: Tensor | None = None,
    ) -> Tensor | None:
        """Returns None, having run nothing, if the call has no parameter to tap.

        With `sizes`, the output gains those leading dimensions, which `repeated_x` has already.
        """
        rule, x, old_weight, old_bias, buffers = call
        compiling = is_compiling()
        weight, bias = self.target_of(tracked, old_weight), self.target_of(tracked, old_bias)
        if not (weight or bias) or x is old_weight or x is old_bias:
            return None
        # The compiler fuses the plain gradient of a scale or a shift, which beats our kernel.
        is_elementwise, shared = rule[0] in ("Scale", "Repeat"), sources.find(tracked, x)
        if is_elementwise and (self.acts_compiled or compiling or shared):
            return None
        if shared and rule == ("Linear", 0) and not shared[1].has_tap:  # this computes a weight
            return None
        if x.layout != torch.strided or x.is_nested or any([y.is_complex() for y, _ in tracked]):
            return None
        if not self.batch and x.dim():
            self.batch = x.shape[0]

        dtype = _autocast_dtype(x) if rule[0] in ("Linear", "Convolution") else None
        cast_to, is_copy = None if compiling else dtype, len(sizes) > 0
        new_weight = self._operand(weight, cast_to, is_copy) if weight else old_weight
        new_bias = self._operand(bias, cast_to, is_copy) if bias else old_bias
        value = x if repeated_x is None else repeated_x
        if dtype is not None and value.dtype != dtype:
            # Once, for both the operation and the tap. PyTorch parses the keyword more quickly.
            value = value.to(dtype=dtype)
        if weight and isinstance(weight[1], Recipe):
            weight, rule = sources.without_casts(weight, rule)
        if bias and isinstance(bias[1], Recipe):
            bias, _ = sources.without_casts(bias, ("",))
        if compiling and any([isinstance(each[1], Recipe) for each in (weight, bias) if each]):
            return None
        # Shrinking comes first, while the input is still in the GPU's cache.
        saved = [self._shrunk(value.detach(), weight[1], rule), *buffers] if weight else []

        def with_input(own: Tensor) -> Any:
            old, new = [old_weight, old_bias, x], [new_weight, new_bias, own]
            return sources.call_with(func, args, kwargs, old, new)

        if new_weight is old_weight and new_bias is old_bias and value is x:
            output = func(*args, **kwargs)
        else:
            output = sources.mapped(with_input, () if repeated_x is None else sizes)(value)
        if sizes and repeated_x is None:
            output = output.expand(*sizes, *output.shape)
            saved[:1] = [each.expand(*sizes, *each.shape) for each in saved[:1]]
        others = [value, None if weight else old_weight, None if bias else old_bias]
        inputs = [each for each in others if each is not None]
        return self.add_tap(output, rule, [weight, bias], saved, *inputs)

    def add_tap(
        self, output: Tensor, rule: Any, targets: list[Tracked | None], saved: Any, *inputs: Tensor
    ) -> Tensor:
        """`targets` are the weight and the bias."""
        if is_compiling():
            keys = [each[1].key if each else None for each in targets]
            tapped: Tensor = tap.CompiledTap.apply(output, self.anchor, repr(rule), *keys, *saved)
            return tapped
        both = _target(targets[0]), _target(targets[1])
        site = (Site if Computed in map(type, both) else parameter_site)(rule, *both, output.shape)
        return tap.apply_tap(output, self.anchor, self, site, saved, *inputs)

    def target_of(self, tracked: list[Tracked], tensor: Tensor | None) -> Tracked | None:
        """A weight or a bias, if its gradient can be taken back to the parameters."""
        found = sources.find(tracked, tensor)
        if found is None or isinstance(found[1], Parameter) or sources.as_parameter(found):
            return found
        return None if found[1].has_tap or is_compiling() or self.acts_compiled else found

    def _operand(self, tracked: Tracked, dtype: torch.dtype | None, is_copy: bool) -> Tensor:
        tensor, source = tracked
        if self.keeps_gradients and not is_copy:
            return tensor
        value = tensor.detach()
        if dtype is None or is_copy or isinstance(source, Recipe):
            return value
        # Autocast would cast a detached weight again at each use, and save each copy.
        cast = self.casts.get((source.index, dtype))
        if cast is None:
            cast = self.casts[source.index, dtype] = value.to(dtype=dtype)
        return cast

    def _shrunk(self, x: Tensor, weight: sources.Source, rule: tuple[Any, ...]) -> Tensor:
        if rule[0] != "Linear" or isinstance(weight, Recipe) or not weight.shrunk_shape:
            return x
        dim = rule[1]
        size = weight.shrunk_shape[dim]
        if x.shape[-1] < MIN_SHRINKAGE * size:
            return x
        if not is_compiling():
            return self.shrink(weight.index, x, dim)
        shrunk: Tensor = torch.ops.sjlt_private.shrink(x, weight.key, dim, size)
        return shrunk


def _target(tracked: Tracked | None) -> Target:
    if tracked is None:
        return None
    if isinstance(tracked[1], Parameter):
        return tracked[1].index
    values: dict[sources.Source, Tensor] = {}
    with tap.outside_checkpoints():
        value = _computed(tracked, values)
    inputs = {key.index: each for key, each in values.items() if isinstance(key, Parameter)}
    return Computed(value, inputs)


def _computed(tracked: Tracked, values: dict[sources.Source, Tensor]) -> Tensor:
    """The tensor again, from stand-ins for the parameters."""
    tensor, source = tracked
    if source not in values and isinstance(source, Parameter):
        values[source] = tensor.detach().requires_grad_()
    elif source not in values and isinstance(source, Recipe):
        values[source] = source.run(*[_computed(each, values) for each in source.inputs])
    return values[source]


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else x.device.type
    is_cast = torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else None
