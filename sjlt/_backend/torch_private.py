"""The private names of PyTorch that detect transforms, or step outside them and the compiler."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, _compile
from torch.autograd import forward_ad

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Tensors made inside a torch.func transform die with it, and nothing public steps outside one.
outside_transforms = torch._C._DisableFuncTorch
# What `torch.jit.is_tracing` calls, which has no annotations.
is_tracing = torch._C._is_tracing
# Raises on the CPU, and stops a GPU, without making the host wait for it.
assert_async = torch._assert_async


def is_transforming() -> bool:
    """Whether forward mode or a torch.func transform is on. No public function says."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_transformed(tensor: Tensor) -> bool:
    """Whether it has a tangent, or belongs to a torch.func transform. A kernel would miss that."""
    return (
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `torch.compiler.disable`, but spares other programs the import of the compiler."""
    disabled = _compile._disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if "torch._dynamo" in sys.modules:
            return disabled(*arguments, **options)
        return function(*arguments, **options)

    return call
