"""Makes the backward pass of a custom Function repeatable.

Some write over their saved tensors or their gradient, unseen by autograd. So they get copies.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


@contextlib.contextmanager
def repeatable(node: Any) -> Iterator[None]:
    kind: Any = type(node)
    attributes = dict(vars(node))

    def before(gradients: Any) -> Any:
        vars(node).update({name: _copied(each) for name, each in attributes.items()})
        return _copied(gradients)

    def after(*gradients: Any) -> None:
        vars(node).update(attributes)

    node.__class__ = _copying(kind)
    try:
        with node.register_prehook(before), node.register_hook(after):
            yield
    finally:
        node.__class__ = kind
        after()


@functools.lru_cache(maxsize=256)
def _copying(kind: Any) -> type:
    def saved_tensors(node: Any) -> Any:
        return _copied(kind.saved_tensors.__get__(node))

    return type(kind.__name__, (kind,), {"saved_tensors": property(saved_tensors)})


def _copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)
