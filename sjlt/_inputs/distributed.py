"""DTensors: each rank projects its own shards at their columns, and the ranks add the results."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import Placement

from sjlt._backend.torch_private import assert_async
from sjlt._core.matrix import Matrix
from sjlt._inputs.lists import Pieces

# The most numbers of a shard that are copied at once, unless one row of it has more.
NUMBERS_PER_COPY = 2**24
# Reading all of the tables could take longer than projecting a shard.
COMPARED_COLUMNS = 4096


class _Placed(NamedTuple):
    tensor: Tensor
    start: int


def project(pieces: Pieces, matrix: Matrix) -> Tensor:
    """The unrounded sums over the dense tensors, the same on every rank."""
    by_mesh: dict[DeviceMesh, list[_Placed]] = {}
    whole: list[_Placed] = []  # the plain tensors, which every rank holds
    for tensor, start in zip(pieces.tensors, pieces.starts, strict=True):
        _refuse_derivative(tensor)
        if isinstance(tensor, DTensor):
            by_mesh.setdefault(tensor.device_mesh, []).append(_Placed(tensor, start))
        else:
            whole.append(_Placed(tensor, start))
    first = pieces.tensors[0]
    device = matrix.device or (first.to_local() if isinstance(first, DTensor) else first).device
    are_stages = any(mesh.get_coordinate() is None for mesh in by_mesh)
    if are_stages:
        _check_stages(list(by_mesh))

    total = _Sums(pieces, matrix, device)
    for mesh, placed in by_mesh.items():
        if mesh.get_coordinate() is None:
            continue
        own = _Sums(pieces, matrix, device)
        axes = _add_shards(own, mesh, placed, over_all_axes=are_stages)
        groups = [distributed.group.WORLD] if are_stages else [mesh.get_group(a) for a in axes]
        # Offloaded shards are on the CPU, where the mesh's back end may be unable to add them.
        sums = own.result()
        sums = sums if sums.device.type == mesh.device_type else sums.to(mesh.device_type)
        total.sums += _add_over_ranks(sums, groups, matrix).to(device)
    for tensor, start in whole:
        total.add(tensor, start)
    return total.result()


def _add_over_ranks(sums: Tensor, groups: list[Any], matrix: Matrix) -> Tensor:
    """The matrix's fingerprint travels with the sums, since FSDP2 leaves each rank its own seed."""
    if not groups:
        return sums
    shifts = torch.arange(64, device=sums.device)
    bits = (_fingerprint(matrix, sums.device) >> shifts & 1).to(sums.dtype)
    message = torch.cat([sums.flatten(), bits])
    for group in groups:
        distributed.all_reduce(message, group=group)
    ranks = math.prod(distributed.get_world_size(group) for group in groups)
    assert_async(
        (message[-64:] == ranks * bits).all(),
        "sjlt: the ranks have different matrices. Give them all the same seed or tables.",
    )
    return message[:-64].view(sums.shape)


def _fingerprint(matrix: Matrix, device: torch.device) -> Tensor:
    """The seed, or a sum over the tables' first columns, as one int64."""
    if matrix.tables is not None:
        rows, signs = (table[:COMPARED_COLUMNS].flatten() for table in matrix.tables)
        places = torch.arange(1, len(rows) + 1, device=rows.device)
        return ((rows + 1) * signs * places).sum().to(device)
    if matrix.seed_tensor is not None:
        return matrix.seed_tensor[-1].to(device)
    return torch.full((), matrix.seed, device=device)


class _Sums:
    """Adds up projections. Tensors that need no copy wait for one shared call."""

    def __init__(self, pieces: Pieces, matrix: Matrix, device: torch.device) -> None:
        dtype = torch.promote_types(pieces.dtype, torch.float32)
        self.sums = torch.zeros(pieces.batch, matrix.k, dtype=dtype, device=device)
        self._matrix = matrix
        self._waiting: list[_Placed] = []

    def add(self, tensor: Tensor, start: int) -> None:
        sums = self.sums
        is_too_coarse = sums.dtype == torch.float64 != tensor.dtype
        if tensor.device == sums.device and not is_too_coarse:
            self._waiting.append(_Placed(tensor, start))
        else:
            self.add_now(tensor, start, slice(None))

    def add_now(self, tensor: Tensor, start: int, samples: slice, weight: float = 1) -> None:
        sums = self.sums
        tensor = tensor.to(sums.device, sums.dtype if sums.dtype == torch.float64 else tensor.dtype)
        sums[samples].add_(self._matrix.project_pieces([tensor], [start]), alpha=weight)

    def result(self) -> Tensor:
        if self._waiting:
            tensors, starts = zip(*self._waiting, strict=True)
            self.sums += self._matrix.project_pieces(list(tensors), list(starts))
            self._waiting = []
        return self.sums


def _refuse_derivative(tensor: Tensor) -> None:
    has_tangent = forward_ad.unpack_dual(tensor).tangent is not None
    if has_tangent or (tensor.requires_grad and torch.is_grad_enabled()):
        raise ValueError("a projection of DTensors has no gradient: detach them first")


def _check_stages(meshes: list[DeviceMesh]) -> None:
    """Only if each rank is in exactly one mesh do all ranks see that the meshes are apart."""
    ranks = sorted(rank for mesh in meshes for rank in mesh.mesh.flatten().tolist())
    if ranks != list(range(distributed.get_world_size())):
        raise ValueError(
            "this rank must be part of every DTensor's mesh, or each rank of exactly one, but "
            f"the meshes are {meshes}"
        )


def _add_shards(
    sums: _Sums, mesh: DeviceMesh, placed: list[_Placed], over_all_axes: bool
) -> list[int]:
    """Adds this rank's share. Returns the axes of the mesh over which the shares add up."""
    axes = [
        axis
        for axis in range(mesh.ndim)
        if over_all_axes or any(not _placements(each)[axis].is_replicate() for each, _ in placed)
    ]
    for tensor, start in placed:
        assert isinstance(tensor, DTensor)
        placements = _placements(tensor)
        is_gathered = placements != tensor.placements
        shard = (tensor.full_tensor() if is_gathered else tensor.to_local()).detach()
        ranges = _ranges(tensor.shape, shard.shape, placements, mesh)
        # Of the ranks that hold the same copy, one counts it.
        is_copy = any(
            placements[axis].is_replicate() and mesh.get_local_rank(axis) for axis in axes
        )
        if is_copy or not shard.numel():
            continue
        means = [mesh.size(axis) for axis, each in enumerate(placements) if each == Partial("avg")]
        first = start + (ranges[1].start * math.prod(tensor.shape[2:]) if shard.dim() > 1 else 0)
        is_stretch = (shard.shape[0], shard.shape[2:]) == (tensor.shape[0], tensor.shape[2:])
        if is_stretch and not (means or is_gathered):
            sums.add(shard, first)
            continue
        for part, skipped in _stretches(shard, tensor.shape, ranges):
            sums.add_now(part, first + skipped, ranges[0], 1 / math.prod(means))
    return axes


def _placements(tensor: Tensor) -> tuple[Placement, ...]:
    """The tensor's own, or those that it has once gathered, if its shards are not plain blocks."""
    assert isinstance(tensor, DTensor)
    # Exact types, because their subclasses lay the data out in other ways.
    is_plain = all(
        type(each) in (Shard, Replicate)
        or (type(each) is Partial and each.reduce_op in ("sum", "avg"))
        for each in tensor.placements
    )
    return tensor.placements if is_plain else (Replicate(),) * len(tensor.placements)


def _ranges(
    shape: torch.Size, shard_shape: torch.Size, placements: tuple[Placement, ...], mesh: DeviceMesh
) -> list[slice]:
    """Where this rank's shard lies along each dimension."""
    firsts, sizes = [0] * len(shape), list(shape)
    for axis, placement in enumerate(placements):
        if isinstance(placement, Shard):  # cut as torch.chunk does
            dim = placement.dim
            chunk = -(-sizes[dim] // mesh.size(axis))
            skipped = min(sizes[dim], chunk * mesh.get_local_rank(axis))
            firsts[dim], sizes[dim] = firsts[dim] + skipped, min(chunk, sizes[dim] - skipped)
    if list(shard_shape) != sizes:
        raise ValueError(
            f"this rank's shard of a DTensor of shape {list(shape)} must have shape {sizes}, "
            f"but has {list(shard_shape)}"
        )
    return [slice(first, first + size) for first, size in zip(firsts, sizes, strict=True)]


def _stretches(
    shard: Tensor, shape: torch.Size, ranges: list[slice]
) -> Iterator[tuple[Tensor, int]]:
    """The shard as runs of neighbouring columns, each with its distance from the first.

    Zeros fill the other ranks' places, which is quicker than a call for each row of the shard.
    """
    if shard.shape[2:] == shape[2:]:
        yield shard, 0
        return
    row = math.prod(shape[2:])
    step = max(1, NUMBERS_PER_COPY // (len(shard) * row))
    for index, rows in enumerate(shard.split(step, 1)):
        padded = rows.new_zeros(*rows.shape[:2], *shape[2:])
        padded[(slice(None), slice(None), *ranges[2:])] = rows
        yield padded, index * step * row
