"""DTensors: each rank projects its own shards at their columns, and the ranks add the results."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import Placement

from sjlt._core.matrix import Matrix
from sjlt._inputs.lists import Pieces


def project(pieces: Pieces, matrix: Matrix) -> Tensor:
    """The unrounded sums, the same on every rank."""
    mesh = _common_mesh(pieces.tensors)
    placements = [_placements(tensor, mesh) for tensor in pieces.tensors]
    shared_out = [
        axis
        for axis in range(mesh.ndim)
        if any(not each[axis].is_replicate() for each in placements)
    ]
    shards, starts, device = [], [], matrix.device
    for tensor, start, own in zip(pieces.tensors, pieces.starts, placements, strict=True):
        shard = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
        device = device or shard.device
        # Of the ranks that hold the same copy, one counts it.
        is_copy = any(own[axis].is_replicate() and mesh.get_local_rank(axis) for axis in shared_out)
        if math.prod(shard.shape[1:]) and not is_copy:
            shards.append(shard.to(device))
            starts.append(start + _first_column(tensor.shape, shard.shape, own, mesh))

    dtype = torch.promote_types(pieces.dtype, torch.float32)
    sums = torch.zeros(pieces.batch, matrix.k, dtype=dtype, device=device)
    if shards:
        sums += matrix.project_pieces(shards, starts)
    for axis in shared_out:
        distributed.all_reduce(sums, group=mesh.get_group(axis))
    return sums


def _common_mesh(tensors: list[Tensor]) -> DeviceMesh:
    first, *others = [tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor)]
    for mesh in others:
        if mesh != first:
            raise ValueError(f"the DTensors must share one mesh, but are on {first} and {mesh}")
    if first.get_coordinate() is None:
        raise ValueError(f"this rank must be part of the DTensors' mesh, {first}")
    return first


def _placements(tensor: Tensor, mesh: DeviceMesh) -> Sequence[Placement]:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError("a projection of DTensors has no gradient: detach them first")
    if not isinstance(tensor, DTensor):
        return [Replicate()] * mesh.ndim
    for placement in tensor.placements:
        # Exact types, because their subclasses lay the data out in other ways.
        is_sum = type(placement) is Partial and placement.reduce_op == "sum"
        is_stretch = type(placement) is Shard and placement.dim == 1
        if not (is_sum or is_stretch or placement.is_replicate()):
            raise ValueError(
                "a (batch, ...) DTensor must be placed as Shard(1), Replicate() or Partial(), but "
                f"one of shape {list(tensor.shape)} has {placement!r}. Pass a gradient from FSDP2 "
                "as g[None], and redistribute any other."
            )
    return tensor.placements


def _first_column(
    shape: torch.Size, shard_shape: torch.Size, placements: Sequence[Placement], mesh: DeviceMesh
) -> int:
    if len(shape) == 1:
        return 0
    first, size = 0, shape[1]
    for axis, placement in enumerate(placements):
        if placement.is_shard():  # cut as torch.chunk does
            chunk = -(-size // mesh.size(axis))
            skipped = min(size, chunk * mesh.get_local_rank(axis))
            first, size = first + skipped, min(chunk, size - skipped)
    if shard_shape[1] != size:
        raise ValueError(
            f"this rank's shard of a DTensor of shape {list(shape)} must have size {size} along "
            f"dimension 1, but has {shard_shape[1]}"
        )
    return first * math.prod(shape[2:])
