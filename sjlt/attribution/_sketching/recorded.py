"""The tensors that `record` returns, which show us the start of a backward pass."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sjlt.attribution._capture import tap
from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._capture.mode import BACKWARDS
from sjlt.attribution._sketching.recording import Recording
from sjlt.attribution._torch_private import never_compiled, pytree


class Recorded(Tensor):
    """Recorded losses, and what is computed from them.

    A pass that starts from another tensor gives the same sketches, and only takes longer.
    """

    plain: Tensor
    recordings: list[Recording]

    @staticmethod
    def of(value: Any, recordings: list[Recording]) -> Any:
        if type(value) is not Tensor or value.grad_fn is None or not recordings:
            return value
        recorded = value.as_subclass(Recorded)
        recorded.plain = value
        recorded.recordings = recordings
        return recorded

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        recordings = _pending_recordings((args, kwargs))
        args, plain_kwargs = pytree.tree_map_only(Recorded, _plain, (args, kwargs or {}))
        if func in BACKWARDS:
            return _run_backward(func, args, plain_kwargs, recordings)
        result = func(*args, **plain_kwargs)
        if type(result) is torch.Size:  # which pytree would turn into a tuple
            return result
        return pytree.tree_map(functools.partial(cls.of, recordings=recordings), result)


def _plain(recorded: Recorded) -> Tensor:
    return recorded.plain


def _pending_recordings(arguments: Any) -> list[Recording]:
    found: dict[Recording, None] = {}
    for leaf in pytree.tree_leaves(arguments):
        if isinstance(leaf, Recorded):
            found.update({each: None for each in leaf.recordings if each.is_pending})
    return list(found)


def _run_backward(func: Any, args: Args, kwargs: Kwargs, recordings: list[Recording]) -> Any:
    users_pass = tap.BackwardPass({}, gives_ordinary_gradients=True, gives_sample_gradients=True)
    is_ordinary = (
        func is not torch.autograd.grad and kwargs["inputs"] is None and not kwargs["create_graph"]
    )
    with contextlib.ExitStack() as stack:
        # A checkpoint must run again as it did inside `record`.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(tap.running(users_pass))
        if is_ordinary:
            roots = _nodes_of(args[0])
            for recording in recordings:
                stack.enter_context(recording.offered(roots, users_pass.reports))
        return func(*args, **kwargs)


def _nodes_of(outputs: Any) -> list[Any]:
    if isinstance(outputs, (Tensor, GradientEdge)):
        outputs = [outputs]
    return [each.node if isinstance(each, GradientEdge) else each.grad_fn for each in outputs]
