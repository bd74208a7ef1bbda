"""The private names of FSDP2 and DistributedDataParallel that we need, each with its reason."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sjlt.attribution._model import replaced

# The parameters that one call of fully_shard took, and that one all-gather brings together.
Unit = Any


def _states(model: nn.Module) -> list[Any]:
    """Importing FSDPModule would take every user's time."""
    modules: list[Any] = [each for each in model.modules() if hasattr(each, "_get_fsdp_state")]
    return list(dict.fromkeys(module._get_fsdp_state() for module in modules))


def fsdp_units(model: nn.Module) -> list[Unit]:
    units = [state._fsdp_param_group for state in _states(model) if state._fsdp_param_group]
    if units and not hasattr(units[0], "_all_gather_comm"):
        raise RuntimeError(f"FSDP2 sketching needs PyTorch 2.11, but this is {torch.__version__}")
    return units


def whole_and_shard(unit: Unit) -> dict[Tensor, Tensor]:
    """From its first all-gather on, FSDP2 keeps each whole parameter, and frees only its memory."""
    return {each.unsharded_param: each.sharded_param for each in unit.fsdp_params}


@contextlib.contextmanager
def showing_whole_parameters(unit: Unit) -> Iterator[None]:
    """Puts them in their modules, with no values. `unshard()` would need the memory for all."""
    unit.reshard()
    for each in unit.fsdp_params:
        each._setattr_on_modules(
            each.unsharded_param.requires_grad_(each.sharded_param.requires_grad)
        )
    try:
        yield
    finally:
        for each in unit.fsdp_params:
            each._setattr_on_modules(each.sharded_param)


@contextlib.contextmanager
def routing_all_gathers(
    units: list[Unit], route: Callable[[int | None, Callable[[], Any]], Any]
) -> Iterator[Callable[[int], None]]:
    """Hands `route` each all-gather of FSDP2, and the number of its unit. There is no hook for it.

    Gives a function that takes part in a unit's all-gather for the sake of other ranks alone.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group

    home: Any = _fsdp_param_group
    all_gather = home.foreach_all_gather
    numbers = {id(unit.fsdp_params): number for number, unit in enumerate(units)}

    def routed(parameters: Any, *rest: Any) -> Any:
        return route(numbers.get(id(parameters)), lambda: all_gather(parameters, *rest))

    def contribute(number: int) -> None:
        unit = units[number]
        group = unit.mesh_info.shard_process_group
        stream = unit.device_handle.current_stream()
        with contextlib.ExitStack() as stack, torch.no_grad():
            for each in unit.fsdp_params:  # it refuses to read the shard while it has the whole
                sharded = _fsdp_param.ShardedState.SHARDED
                stack.enter_context(replaced(each, "sharded_state", sharded))
            is_async = False
            comm = unit._all_gather_comm
            all_gather(unit.fsdp_params, group, is_async, stream, stream, unit.device, comm)

    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(home, "foreach_all_gather", routed))
        for unit in units:
            # Under reshard_after_forward=n, a rank would need shards that the others have dropped.
            if unit._use_post_forward_mesh:
                full = unit.mesh_info
                stack.enter_context(replaced(unit, "post_forward_mesh_info", full))
        yield contribute


def fsdp_resetter(model: nn.Module) -> Callable[[], None]:
    """The function ends a pass that stopped part of the way. FSDP2 would think it still runs."""
    states = _states(model)

    def reset() -> None:
        for state in states:
            if not state._is_root:
                continue
            root = state._modules[0]
            if hasattr(root, "reset_iter_state"):
                root.reset_iter_state()
            else:  # PyTorch 2.11 has no public way
                state._state_ctx.iter_forward_root = None
                state._root_post_backward_final_callback()

    return reset


def sync_ddp_buffers(model: nn.Module) -> None:
    """As DDP's next forward pass would."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel) and module.broadcast_buffers:
            module._assign_modules_buffers()  # which leaves out those that it was told to ignore
            if module.modules_buffers:  # a broadcast of none fails
                module._sync_buffers()


def ddp_without_collectives() -> contextlib.AbstractContextManager[None]:
    """Even under no_sync(), DDP's next forward pass waits for all ranks, and some may have none.

    It changes the class, as the loss may call a wrapper that the sketcher's model does not hold.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return contextlib.nullcontext()
    return replaced(DistributedDataParallel, "forward", _forward_without_collectives)


def _forward_without_collectives(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids and (args or kwargs):
        device = torch.device(wrapper.device_type, wrapper.device_ids[0])
        (args,), (kwargs,) = torch.distributed.utils._to_kwargs(args, kwargs, device, False)
    return wrapper.module(*args, **kwargs)
