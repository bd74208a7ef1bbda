"""Runs operations that have a rule, and taps their outputs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sjlt.attribution._capture import sources
from sjlt.attribution._capture.calls import Call
from sjlt.attribution._capture.sites import Computed, Key, Site, Target, parameter_site
from sjlt.attribution._capture.sources import Parameter, Recipe, Tracked
from sjlt.attribution._capture.tap import CompiledTap, apply_tap, outside_checkpoints
from sjlt.attribution._methods.plan import Plan

# An input is shrunk before it is saved if that gains this much. Several layers may share the input.
MIN_SHRINKAGE = 3

Receiver = Callable[[Site, Tensor, list[Tensor]], None]


class Tapper:
    """Subclasses say how parameters are found, and whether they also get their usual gradients."""

    attribute = "_sjlt_source"  # under which a tensor holds its source

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.anchor = torch.empty((), device=plan.parameters[0].device, requires_grad=True)
        self.receiver: Receiver | None = None  # of the taps' reports
        self.input_shapes: list[tuple[int, ...]] = []  # of the model
        self.batch = 0  # the first dimension of its first input: a guess at the number of samples
        self.has_moved_samples = False  # from the first dimension to another
        self.acts_compiled = False  # make the sites that compiled code would
        self.seen: set[tuple[Key, tuple[int, ...]]] = set()  # sites, with their rows
        self.casts: dict[tuple[int, torch.dtype], Tensor] = {}

    def may_track(self, tensors: list[Tensor]) -> bool:
        for tensor in tensors:  # noqa: SIM110 (this runs for every operation)
            if hasattr(tensor, self.attribute):
                return True
        return False

    def source_of(self, tensor: Tensor) -> sources.Source | None:
        source: sources.Source | None = getattr(tensor, self.attribute, None)
        return source

    def stand_in(self, parameter: Tensor, index: int) -> Tensor:
        """Has the parameter's value and needs a gradient, but is not the parameter."""
        raise NotImplementedError

    def operand(self, tracked: Tracked) -> Tensor:
        """What a tapped operation gets in place of this weight or bias."""
        return tracked[0].detach()

    def usual_value(self, tracked: Tracked) -> Tensor | None:
        """A shared tensor that passes its usual gradient on, if the parameters keep theirs."""
        return None

    def note_inputs(self, shapes: list[tuple[int, ...]]) -> None:
        if shapes:
            self.input_shapes, self.batch = shapes, shapes[0][0]

    def note_transpose(self, before: Tensor, after: Tensor) -> None:
        if before.shape[:1] == (self.batch,) and before.layout == torch.strided:
            self.has_moved_samples |= after.stride(0) != before.stride(0)

    def receive(self, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        if self.receiver:
            self.receiver(site, delta, saved)

    def watch(self, tap: Any, other_inputs: list[object]) -> None:
        """Comes before `receive`. Between these lie the operation's own uses of its parameters."""

    @contextlib.contextmanager
    def reporting_to(self, receiver: Receiver | None) -> Iterator[None]:
        previous, self.receiver = self.receiver, receiver
        try:
            yield
        finally:
            self.receiver = previous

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
        weight, bias = self._target_of(tracked, old_weight), self._target_of(tracked, old_bias)
        if not (weight or bias) or x is old_weight or x is old_bias:
            return None
        # The compiler fuses the plain gradient of a scale, which beats our kernel.
        if rule[0] == "Scale" and (self.acts_compiled or compiling):
            return None
        if x.layout != torch.strided or x.is_nested:
            return None
        if not self.input_shapes and x.dim():
            self.note_inputs([tuple(x.shape)])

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
        # Shrinking comes first, while the input is still in the GPU's cache.
        saved = [self._shrunk(value.detach(), weight[1], rule), *buffers] if weight else []

        if repeated_x is not None:
            output = sources.mapped(
                lambda own: _run_with(func, args, kwargs, call, new_weight, new_bias, own), sizes
            )(value)
        elif new_weight is old_weight and new_bias is old_bias and value is x:
            output = func(*args, **kwargs)
        else:
            output = _run_with(func, args, kwargs, call, new_weight, new_bias, value)
        if sizes and repeated_x is None:
            output = output.expand(*sizes, *output.shape)
            saved[:1] = [each.expand(*sizes, *each.shape) for each in saved[:1]]
        others = [value, None if weight else old_weight, None if bias else old_bias]
        return self.tap(output, rule, weight, bias, saved, [] if sizes else others)

    def tap(
        self,
        output: Tensor,
        rule: tuple[Any, ...],
        weight: Tracked | None,
        bias: Tracked | None,
        saved: list[Tensor],
        others: list[Tensor | None],
    ) -> Tensor:
        """`others` are the remaining inputs of the operation, if it is the model's own."""
        if is_compiling():
            keys = [each[1].key if each else None for each in (weight, bias)]
            tapped: Tensor = CompiledTap.apply(output, self.anchor, repr(rule), *keys, *saved)
            return tapped
        targets = self._target(weight), self._target(bias)
        make = Site if Computed in map(type, targets) else parameter_site
        site = make(rule, *targets, output.shape)
        self.seen.add((site.key, site.rows))
        # The graph knows a tensor by the node that made it, or by the id of a leaf.
        origins: list[object] = [each.grad_fn or id(each) for each in others if each is not None]
        return apply_tap(output, self.anchor, self, site, saved, origins)

    def attached(self, tracked: Tracked) -> Tensor:
        """The tensor again, computed from stand-ins and without taps."""
        tensor, source = tracked
        if isinstance(source, Parameter):
            return self.stand_in(tensor, source.index)
        if source.attached is None:
            values = [self.attached(each) for each in source.inputs]
            with outside_checkpoints():
                source.attached = source.run(*values)
        return source.attached

    def _target_of(self, tracked: list[Tracked], tensor: Tensor | None) -> Tracked | None:
        """A weight or a bias, if its gradient can be taken back to the parameters."""
        found = sources.find(tracked, tensor)
        if found is None or isinstance(found[1], Parameter) or sources.as_parameter(found):
            return found
        return None if found[1].has_tap or is_compiling() or self.acts_compiled else found

    def _operand(self, tracked: Tracked, dtype: torch.dtype | None, is_copy: bool) -> Tensor:
        tensor, source = tracked
        value = tensor.detach() if is_copy else self.operand(tracked)
        if dtype is None or is_copy or isinstance(source, Recipe):
            return value
        # Autocast would cast a stand-in again at each use, and save each copy.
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

    def _target(self, tracked: Tracked | None) -> Target:
        if tracked is None:
            return None
        if isinstance(tracked[1], Parameter):
            return tracked[1].index
        return Computed(self.attached(tracked), dict(self._stand_ins_of(tracked)))

    def _stand_ins_of(self, tracked: Tracked) -> Iterator[tuple[int, Tensor]]:
        tensor, source = tracked
        if isinstance(source, Parameter):
            yield source.index, self.stand_in(tensor, source.index)
        else:
            for each in source.inputs:
                yield from self._stand_ins_of(each)


def _run_with(
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    call: Call,
    weight: Tensor | None,
    bias: Tensor | None,
    x: Tensor,
) -> Tensor:
    """The call, with these operands in place of its own."""
    _, old_x, old_weight, old_bias, _ = call
    new = [
        weight if arg is old_weight else bias if arg is old_bias else x if arg is old_x else arg
        for arg in (*args, *kwargs.values())
    ]
    named = {name: new[place] for place, name in enumerate(kwargs, len(args))}
    output: Tensor = func(*new[: len(args)], **named)
    return output


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else x.device.type
    is_cast = torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else None
