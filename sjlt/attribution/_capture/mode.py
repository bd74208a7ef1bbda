"""The capture: it sees each operation of a forward pass, and puts a tap after those with a rule.

A use of a parameter that it cannot tap is left to autograd, so that its gradient arrives at the
parameter itself. Such a gradient is called stray, and is never missed.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from sjlt.attribution._capture import sources
from sjlt.attribution._capture.broadcasts import REPEATS, broadcast_operands, sample_dims
from sjlt.attribution._capture.calls import READERS
from sjlt.attribution._capture.sites import Computed, Key, Site, Target
from sjlt.attribution._capture.sources import Parameter, Recipe, Tracked
from sjlt.attribution._capture.tap import CompiledTap, Fork, Tap, outside_checkpoints
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._torch_private import allowing_side_effects, in_func_transform

# An input is shrunk before it is saved if that gains this much. Several layers may share the input.
MIN_SHRINKAGE = 3
TRANSPOSES = {Tensor.T.__get__, Tensor.mT.__get__} | {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis")
}

Receiver = Callable[[Site, Tensor, list[Tensor]], None]


class Capture(TorchFunctionMode):
    """Subclasses say how parameters are found, and whether they also get their usual gradients."""

    attribute = "_sjlt_source"  # under which a tensor holds its source
    keeps_gradients = False

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.anchor = torch.empty((), device=plan.parameters[0].device, requires_grad=True)
        self.receiver: Receiver | None = None  # of the taps' reports
        self.input_shapes: list[tuple[int, ...]] = []  # of the model
        self.batch = 0  # the first dimension of its first input: a guess at the number of samples
        self.seen: set[tuple[Key, tuple[int, ...]]] = set()  # sites, with their rows
        self.has_moved_samples = False  # from the first dimension to another
        self.casts: dict[tuple[int, torch.dtype], Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_compiling = torch.compiler.is_compiling()
        if is_compiling and sources.name_of(func) == "tag_activation_checkpoint":
            return func(self._capturing(args[0]), *args[1:], **kwargs)
        tensors = sources.tensors_in(args, kwargs)
        for tensor in tensors:
            if self.may_have_source(tensor):
                return self.handle(func, args, kwargs, tensors)
        if is_compiling:
            return func(*args, **kwargs)
        if func is torch.autograd.backward:
            # A checkpoint runs the model again, and must find us as it did the first time. Given
            # edges, the function does not come back here.
            edges = [get_gradient_edge(each) for each in args[0]]
            with self:
                return func(edges, **kwargs)
        result = func(*args, **kwargs)
        if func in TRANSPOSES:
            self._note_transpose(args[0], result)
        return result

    def may_have_source(self, tensor: Tensor) -> bool:
        return hasattr(tensor, self.attribute)

    def source_of(self, tensor: Tensor) -> sources.Source | None:
        source: sources.Source | None = getattr(tensor, self.attribute, None)
        return source

    def stand_in(self, parameter: Tensor, index: int) -> Tensor:
        """Has the parameter's value and needs a gradient, but is not the parameter."""
        raise NotImplementedError

    def note_inputs(self, shapes: list[tuple[int, ...]]) -> None:
        if shapes:
            self.input_shapes, self.batch = shapes, shapes[0][0]

    def receive(self, site: Site, delta: Tensor, saved: list[Tensor]) -> None:
        if self.receiver:
            self.receiver(site, delta, saved)

    def shrink(self, index: int, x: Tensor, dim: int) -> Tensor:
        projector = self.plan.projectors[index]
        assert projector
        return projector.shrink(x, dim)

    @contextlib.contextmanager
    def reporting_to(self, receiver: Receiver | None) -> Iterator[None]:
        previous, self.receiver = self.receiver, receiver
        try:
            yield
        finally:
            self.receiver = previous

    def handle(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        """Runs a call in which some of the tensors may have a source."""
        pairs = [(tensor, self.source_of(tensor)) for tensor in tensors if tensor.requires_grad]
        tracked = [
            (tensor, source)
            for tensor, source in pairs
            if source is not None and (isinstance(source, Parameter) or source.is_valid())
        ]
        name = sources.name_of(func)
        is_recorded = torch.is_grad_enabled() and not in_func_transform()
        if tracked and is_recorded:
            is_shared = len(tracked) == len(pairs)
            reader = READERS.get(func)
            call = reader(*args, **kwargs) if reader else None
            recipe = Recipe(func, args, kwargs, tracked, call=call) if call else None
            if recipe and (output := self._run_rule(recipe, [])) is not None:
                if is_shared and self._may_be_shared(recipe):
                    setattr(output, self.attribute, recipe)
                return output
            output = self._broadcast(func, name, args, kwargs, tensors, tracked, is_shared)
            if output is not None:
                return output
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling() and func in TRANSPOSES:
            if not any(isinstance(source, Parameter) for _, source in tracked):
                self._note_transpose(args[0], result)
        if sources.changes_in_place(name, args, kwargs, result):
            self._spoil(tensors[:1] + sources.tensors_in((kwargs.get("out"),), {}))
        elif tracked and is_recorded and is_shared:
            self._record(result, Recipe(func, args, kwargs, tracked), name)
        return result

    def _capturing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The compiler hands us a checkpoint as one call, and would run its function without us."""

        def captured(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return lambda *args, **kwargs: allowing_side_effects(captured, *args, **kwargs)

    def _note_transpose(self, before: Tensor, after: Tensor) -> None:
        if before.shape[:1] == (self.batch,) and before.layout == torch.strided:
            self.has_moved_samples |= after.stride(0) != before.stride(0)

    def _spoil(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if isinstance(source := self.source_of(tensor), Recipe):
                source.spoil()

    def _record(self, result: Any, recipe: Recipe, name: str) -> None:
        inputs = [tensor for tensor, _ in recipe.inputs]
        is_many = type(result) in (list, tuple) or name == "var_mean" or name == "std_mean"
        for number, output in enumerate(result if is_many else [result]):
            if not isinstance(output, Tensor) or not output.requires_grad:
                continue
            if (same := _find(recipe.inputs, output)) is not None:
                if torch.compiler.is_compiling():  # which takes it for another object
                    setattr(output, self.attribute, same[1])
            elif recipe.depth > sources.MAX_DEPTH:
                self._spoil(inputs)  # a change to the output may change them, and would go unseen
            elif not any([word in name for word in sources.RANDOM]):
                own = Recipe(recipe.func, recipe.args, recipe.kwargs, recipe.inputs, number)
                setattr(output, self.attribute, own if is_many else recipe)

    def _may_be_shared(self, recipe: Recipe) -> bool:
        assert recipe.call is not None
        shape = recipe.call.x.shape
        if self.batch < 2 or recipe.depth > sources.MAX_DEPTH:
            return False
        # With as many tokens as samples, positions look like the samples' own ids.
        is_square = recipe.call.rule[0] == "Embedding" and shape[1:2] in ((), (self.batch,))
        return is_square or len(shape) == 0 or shape[0] != self.batch

    # Operations with a rule.

    def _run_rule(self, recipe: Recipe, sizes: list[int]) -> Tensor | None:
        """Runs and taps the operation. With `sizes`, its output gains those leading dimensions."""
        assert recipe.call is not None
        rule, x, weight, bias, buffers = recipe.call
        found = [_find(recipe.inputs, each) for each in (weight, bias)]
        found = [each if each and self._can_reach(each) else None for each in found]
        if not any(found) or x is weight or x is bias or x.layout != torch.strided or x.is_nested:
            return None
        if not self.input_shapes and x.dim():
            self.note_inputs([tuple(x.shape)])
        dtype = _autocast_dtype(x) if rule[0] in ("Linear", "Convolution") else None
        old = [each[0] for each in found if each]
        new = [self._operand(each, dtype, bool(sizes)) for each in found if each]
        shared = _find(recipe.inputs, x) if sizes else None

        def run(value: Tensor) -> Tensor:
            output: Tensor = sources.call_with(
                recipe.func, recipe.args, recipe.kwargs, [*old, x], [*new, value]
            )
            return output

        value = self._repeated(shared, sizes) if shared else x
        value = value if dtype is None else value.to(dtype)  # once, for the operation and the tap
        output = _mapped(run, sizes)(value) if shared else run(value)
        if sizes and not shared:
            output, value = (each.expand(*sizes, *each.shape) for each in (output, value))
        return self._tap(output, rule, found[0], found[1], [value.detach(), *buffers])

    def _can_reach(self, tracked: Tracked) -> bool:
        """Whether a gradient for this weight or bias can be taken back to the parameters."""
        source = tracked[1]
        if isinstance(source, Parameter) or sources.as_parameter(tracked):
            return True
        return not source.has_tap and not torch.compiler.is_compiling()

    def _operand(self, tracked: Tracked, dtype: torch.dtype | None, is_copy: bool) -> Tensor:
        tensor, source = tracked
        is_attached = self.keeps_gradients and not is_copy
        value = self._attached(tracked) if is_attached else tensor.detach()
        if dtype is None or is_copy or isinstance(source, Recipe) or torch.compiler.is_compiling():
            return value
        # Autocast would cast a stand-in again at each use, and save each copy.
        if (source.index, dtype) not in self.casts:
            self.casts[source.index, dtype] = value.to(dtype)
        return self.casts[source.index, dtype]

    def _attached(self, tracked: Tracked) -> Tensor:
        """The tensor again, computed from stand-ins and without taps."""
        tensor, source = tracked
        if isinstance(source, Parameter):
            return self.stand_in(tensor, source.index)
        if source.attached is None:
            values = [self._attached(each) for each in source.inputs]
            with outside_checkpoints():
                source.attached = source.run(*values)
        return source.attached

    def _tap(
        self,
        output: Tensor,
        rule: tuple[Any, ...],
        weight: Tracked | None,
        bias: Tracked | None,
        saved: list[Tensor],
    ) -> Tensor:
        direct = sources.as_parameter(weight) if weight else None
        if direct and (rule[0] == "Linear" or not direct[1]):
            weight, rule = direct[0], ("Linear", 1 - rule[1]) if direct[1] else rule
        direct = sources.as_parameter(bias) if bias else None
        bias = direct[0] if direct else bias
        if weight and rule[0] == "Linear" and not self.keeps_gradients:
            saved = [self._shrunk(saved[0], weight[1], rule[1])]
        saved = saved if weight else []
        tapped: Tensor
        if torch.compiler.is_compiling():
            keys = [getattr(each[1], "key") if each else None for each in (weight, bias)]  # noqa: B009
            tapped = CompiledTap.apply(output, self.anchor, repr(rule), *keys, *saved)
            return tapped
        site = Site(rule, self._target(weight), self._target(bias), output.shape)
        self.seen.add((site.key, site.rows))
        tapped = Tap.apply(output, self.anchor, self, site, saved)
        return tapped

    def _shrunk(self, x: Tensor, weight: sources.Source, dim: int) -> Tensor:
        if isinstance(weight, Recipe) or not weight.shrunk_shape:
            return x
        size = weight.shrunk_shape[dim]
        if x.shape[-1] < MIN_SHRINKAGE * size:
            return x
        if not torch.compiler.is_compiling():
            return self.shrink(weight.index, x, dim)
        shrunk: Tensor = torch.ops.sjlt_private.shrink(x, weight.key, dim, size)
        return shrunk

    def _target(self, tracked: Tracked | None) -> Target:
        if tracked is None:
            return None
        if isinstance(tracked[1], Parameter):
            return tracked[1].index
        return Computed(self._attached(tracked), dict(self._inputs_of(tracked)))

    def _inputs_of(self, tracked: Tracked) -> Iterator[tuple[int, Tensor]]:
        tensor, source = tracked
        if isinstance(source, Parameter):
            yield source.index, self.stand_in(tensor, source.index)
        else:
            for each in source.inputs:
                yield from self._inputs_of(each)

    # Operations that repeat a shared tensor for each sample.

    def _broadcast(
        self,
        func: Any,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        tracked: list[Tracked],
        is_shared: bool,
    ) -> Tensor | None:
        """Runs the call with a copy of each shared operand for every sample, if it has any."""
        from_parameters = not any(
            [isinstance(each, Recipe) and each.has_tap for _, each in tracked]
        )
        if from_parameters and len(tracked) == len(tensors) and name not in REPEATS:
            return None
        operands, shape = broadcast_operands(func, name, args, kwargs, tensors)
        if shape and not self.input_shapes:
            self.note_inputs([shape])
        old, new = [], []
        for operand in operands if self.batch else []:
            own = _find(tracked, operand)
            dims = sample_dims(operand, shape, self.batch, not is_shared) if own else []
            if own and dims:
                old.append(operand)
                new.append(self._per_sample(own, shape, dims, tensors))
        if not old:
            return None
        if name in REPEATS:
            return new[0].expand(shape).clone() if name == "repeat" else new[0].expand(shape)
        output: Tensor = sources.call_with(func, args, kwargs, old, new)
        if output is tensors[0]:
            self._spoil([output])
        return output

    def _per_sample(
        self, tracked: Tracked, shape: tuple[int, ...], dims: list[int], tensors: list[Tensor]
    ) -> Tensor:
        operand = tracked[0]
        padded = [1] * (len(shape) - operand.dim()) + list(operand.shape)
        copies = self._repeated(tracked, [shape[dim] for dim in dims])
        # The sampled dimensions come first. Each takes the place of a dimension of size 1.
        others = [size for dim, size in enumerate(padded) if dim not in dims]
        copies = copies.reshape(*copies.shape[: len(dims)], *others)
        copies = copies.movedim(list(range(len(dims))), dims)
        if self.keeps_gradients:
            copies = Fork.apply(self._attached(tracked).expand(shape), copies.expand(shape))
        if operand.dim() == 0:  # a scalar has no say in the result's dtype
            dtypes = [each.dtype for each in tensors if each.dim() and each.is_floating_point()]
            return copies.to(dtypes[0]) if dtypes else copies
        return copies

    def _repeated(self, tracked: Tracked, sizes: list[int]) -> Tensor:
        """The tensor with these leading dimensions added, computed through taps that see them."""
        tensor, source = tracked
        if isinstance(source, Parameter):
            copies = tensor.detach().expand(*sizes, *tensor.shape)
            return self._tap(copies, ("Repeat", tensor.dim()), None, tracked, [])
        if source.call is not None:
            output = self._run_rule(source, sizes)
            assert output is not None
            return output
        inputs = [self._repeated(each, sizes) for each in source.inputs]
        return _mapped(source.run, sizes)(*inputs)


def _find(tracked: list[Tracked], tensor: Tensor | None) -> Tracked | None:
    for each in tracked:
        if each[0] is tensor:
            return each
    return None


def _mapped(function: Callable[..., Tensor], sizes: list[int]) -> Callable[..., Tensor]:
    for _ in sizes:
        function = torch.vmap(function)
    return function


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else None
