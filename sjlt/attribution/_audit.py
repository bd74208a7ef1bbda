"""Makes sure that all of a parameter's gradient comes through the taps.

The forward pass is searched for other uses, which gives an early error. That search cannot see the
loss, so the backward pass also compares what reaches each parameter with what its layers sent.

The search costs the host time, and comparing sums makes it wait for a GPU. So those two stop once a
batch of the same size has passed them.
"""

import functools
import re
from collections import defaultdict
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from sjlt.attribution._plan import ADVICE
from sjlt.attribution._tap import Tap

# What may take the output of a call that was repeated for each sample.
BROADCASTS = re.compile(r"(Add|Sub|Mul|Div|Expand|NativeDropout)Backward\d")
COPIES = re.compile(r"(ToCopy|Clone)Backward\d")


class Audit:
    def __init__(self, names: dict[Tensor, str]) -> None:
        self._names = names
        # Marks in the nodes' metadata, which does not keep a graph alive as a set of nodes would.
        self._searched, self._watched = object(), object()
        self._passed: set[int] = set()
        self.batch: int | None = None  # of the passes at hand
        self.reset()

    def reset(self) -> None:
        self._sent: dict[tuple[int, Tensor], list[Tensor]] = defaultdict(list)
        self._differs: list[tuple[Tensor, Tensor | bool]] = []

    def search(self, tensor: Tensor) -> None:
        """Follows the graph back from `tensor`, as far as the taps and what was searched before."""
        if self.batch in self._passed:
            return
        if tensor in self._names:
            self._refuse(tensor)
        pending: list[tuple[Any, Any]] = [(tensor.grad_fn, None)]
        while pending:
            node, taker = pending.pop()
            if getattr(node, "_forward_cls", None) is Tap:
                if node.repeats is not None and taker and not BROADCASTS.fullmatch(taker.name()):
                    raise RuntimeError(
                        f"cannot sketch {node.repeats}: all samples share its output, which must "
                        f"then be broadcast as it is, but goes into {taker.name()}. {ADVICE}"
                    )
            elif hasattr(node, "variable"):
                if node.variable in self._names:
                    self._refuse(node.variable)
            elif node is not None and self._searched not in node.metadata:
                node.metadata[self._searched] = True
                taker = taker if COPIES.fullmatch(node.name()) else node
                pending += ((earlier, taker) for earlier, _ in node.next_functions)

    def watch_call(self, x: Tensor, output: Tensor) -> list[Any]:
        """Notes what one call of a layer sends to its parameters, and returns their nodes."""
        leaves = []
        pending: list[Any] = [output.grad_fn]
        while pending:
            node = pending.pop()
            if node is None or node is x.grad_fn:
                continue
            fed = {}
            for slot, (earlier, _) in enumerate(node.next_functions):
                if not hasattr(earlier, "variable"):
                    pending.append(earlier)
                elif earlier.variable in self._names:
                    fed[slot] = earlier.variable
                    leaves.append(earlier)
            # Under autocast, calls share the node that casts a weight.
            if fed and self._watched not in node.metadata:
                node.metadata[self._watched] = True
                node.register_hook(functools.partial(self._note_sent, fed))
        return leaves

    def watch_parameter(self, parameter: Tensor) -> RemovableHandle:
        handle: RemovableHandle = parameter.register_hook(
            functools.partial(self._compare, parameter)
        )
        # Ahead of the user's hooks, which may change the gradient.
        hooks: Any = parameter._backward_hooks
        for key in list(hooks)[:-1]:
            hooks[key] = hooks.pop(key)
        return handle

    def finish(self, batch: int) -> None:
        """Raises if any gradient since the last reset came another way."""
        for parameter, differs in self._differs:
            if differs:
                self._refuse(parameter)
        self._passed.add(batch)

    def _note_sent(self, fed: dict[int, Tensor], gradients: Any, _: Any) -> None:
        for slot, parameter in fed.items():
            if gradients[slot] is not None:
                self._sent[torch._C._current_graph_task_id(), parameter].append(gradients[slot])

    def _compare(self, parameter: Tensor, total: Tensor | None) -> None:
        sent = self._sent.pop((torch._C._current_graph_task_id(), parameter), [])
        if total is None or (len(sent) == 1 and total is sent[0]):
            return
        if len(sent) < 2:
            self._differs.append((parameter, True))
        elif self.batch not in self._passed and not any(each.is_sparse for each in sent):
            # Added in the same order, the bits agree. One element of each row is enough.
            total, *sent = (each[:, 0] if each.dim() > 1 else each for each in (total, *sent))
            excess = total - functools.reduce(torch.add, sent)
            self._differs.append((parameter, (excess.abs() > 0).any()))

    def _refuse(self, parameter: Tensor) -> NoReturn:
        raise RuntimeError(
            f"cannot sketch {self._names[parameter]}, which is used other than by calling its "
            f"layer, or by code that was compiled before the sketcher was made. {ADVICE}"
        )


def gets_gradient(leaf: Any) -> bool:
    """In the backward pass that is running."""
    try:
        return bool(torch._C._will_engine_execute_node(leaf))
    except RuntimeError:  # it refuses to say for the leaves that torch.autograd.grad was asked for
        return True
