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
from sjlt._integers import ceil_div

# The most numbers of a shard that are copied at once, unless one row of it has more.
NUMBERS_PER_COPY = 2**24
# Ranks compare only this much of their tables, since reading all could outlast the projection.
COMPARED_COLUMNS = 4096
_FINGERPRINT_BITS = 64
# How far the ranks' plain tensors may lie from their mean, as each may have rounded in its own way.
_MOST_SPREAD = 0.02


class _Placed(NamedTuple):
    tensor: Tensor
    start: int


def project(pieces: Pieces, matrix: Matrix) -> Tensor:
    """The unrounded sums over the dense tensors, the same on every rank."""
    by_mesh: dict[DeviceMesh, list[_Placed]] = {}
    plain_tensors: list[_Placed] = []  # every rank holds the whole of these
    for tensor, start in zip(pieces.tensors, pieces.starts, strict=True):
        _refuse_derivative(tensor)
        if isinstance(tensor, DTensor):
            by_mesh.setdefault(tensor.device_mesh, []).append(_Placed(tensor, start))
        else:
            plain_tensors.append(_Placed(tensor, start))
    device = matrix.device or _local_device(pieces.tensors[0])
    # Under pipeline parallelism each stage has its mesh, and a rank is outside all the others.
    meshes_are_stages = any(mesh.get_coordinate() is None for mesh in by_mesh)
    if meshes_are_stages:
        _check_stages(list(by_mesh))

    plain = _Sums(pieces, matrix, device)
    for tensor, start in plain_tensors:
        plain.add(tensor, start)
    total = plain.result()
    compared = total if plain_tensors else total[:, :0]
    for mesh, placed in by_mesh.items():
        if mesh.get_coordinate() is None:
            continue
        if meshes_are_stages:
            axes = list(range(mesh.ndim))
            groups = [distributed.group.WORLD]
        else:
            axes = _unreplicated_axes(mesh, placed)
            groups = [mesh.get_group(axis) for axis in axes]
        local_sums = _Sums(pieces, matrix, device)
        for tensor, start in placed:
            _add_shard(local_sums, tensor, start, mesh, axes)
        sums = local_sums.result()
        # Offloaded shards are on the CPU, where the mesh's back end may be unable to add them.
        if sums.device.type != mesh.device_type:
            sums = sums.to(mesh.device_type)
        total = total + _add_over_ranks(sums, groups, matrix, compared.to(sums.device)).to(device)
    return total


def _local_device(tensor: Tensor) -> torch.device:
    return tensor.to_local().device if isinstance(tensor, DTensor) else tensor.device


def _add_over_ranks(sums: Tensor, groups: list[Any], matrix: Matrix, plain_sums: Tensor) -> Tensor:
    """What must be the same on all ranks travels with the sums, to be compared.

    FSDP2 leaves each rank its own seed, and its own gradient of a parameter that it ignores.
    """
    if not groups:
        return sums
    fingerprint = _fingerprint(matrix, sums.device)
    shifts = torch.arange(_FINGERPRINT_BITS, device=sums.device)
    bits = ((fingerprint >> shifts) & 1).to(sums.dtype)
    parts = [sums.flatten(), bits, plain_sums.flatten(), plain_sums.square().sum(1)]
    message = torch.cat(parts)
    for group in groups:
        distributed.all_reduce(message, group=group)
    ranks = math.prod(distributed.get_world_size(group) for group in groups)
    sizes = [len(part) for part in parts]
    total_sums, total_bits, total_plain, total_squares = torch.split(message, sizes)
    assert_async(
        (total_bits == ranks * bits).all(),
        "sjlt: the ranks have different matrices. Give them all the same seed or tables.",
    )
    if plain_sums.numel():
        _check_spread(total_plain.view(plain_sums.shape) / ranks, total_squares / ranks)
    return total_sums.view(sums.shape)


def _check_spread(means: Tensor, mean_squares: Tensor) -> None:
    """Both are means over the ranks, so that all of them fail or none does."""
    variances = mean_squares - means.square().sum(1)
    underflow = means.shape[1] * torch.finfo(means.dtype).tiny
    assert_async(
        ~(variances > _MOST_SPREAD**2 * mean_squares + underflow).any(),  # a NaN shows nothing
        "sjlt: the plain tensors beside the DTensors differ between the ranks. All-reduce them "
        "first, or make them DTensors.",
    )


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
        needs_cast = self.sums.dtype == torch.float64 and tensor.dtype != torch.float64
        if tensor.device == self.sums.device and not needs_cast:
            self._waiting.append(_Placed(tensor, start))
        else:
            self.add_now(tensor, start, slice(None))

    def add_now(self, tensor: Tensor, start: int, samples: slice, weight: float = 1) -> None:
        dtype = torch.float64 if self.sums.dtype == torch.float64 else tensor.dtype
        tensor = tensor.to(self.sums.device, dtype)
        projected = self._matrix.project_pieces([tensor], [start], unrounded=True)
        self.sums[samples].add_(projected, alpha=weight)

    def result(self) -> Tensor:
        if self._waiting:
            tensors, starts = zip(*self._waiting, strict=True)
            self.sums += self._matrix.project_pieces(list(tensors), list(starts), unrounded=True)
            self._waiting = []
        return self.sums


def _refuse_derivative(tensor: Tensor) -> None:
    has_tangent = forward_ad.unpack_dual(tensor).tangent is not None
    if has_tangent or (tensor.requires_grad and torch.is_grad_enabled()):
        raise ValueError("a projection of DTensors has no gradient: detach them first")


def _check_stages(meshes: list[DeviceMesh]) -> None:
    """Each rank must be in exactly one mesh, or some would not see that the meshes are stages."""
    ranks = sorted(rank for mesh in meshes for rank in mesh.mesh.flatten().tolist())
    if ranks != list(range(distributed.get_world_size())):
        raise ValueError(
            "this rank must be part of every DTensor's mesh, or each rank of exactly one, but "
            f"the meshes are {meshes}"
        )


def _unreplicated_axes(mesh: DeviceMesh, placed: list[_Placed]) -> list[int]:
    """The axes of the mesh along which ranks hold different shares of some tensor."""
    axes = []
    for axis in range(mesh.ndim):
        if not all(_placements(tensor)[axis].is_replicate() for tensor, _ in placed):
            axes.append(axis)
    return axes


def _add_shard(
    sums: _Sums, tensor: Tensor, start: int, mesh: DeviceMesh, summed_axes: list[int]
) -> None:
    """Adds this rank's share of a DTensor. The ranks along `summed_axes` add theirs up later."""
    assert isinstance(tensor, DTensor)
    placements = _placements(tensor)
    is_gathered = placements != tensor.placements
    shard = tensor.full_tensor() if is_gathered else tensor.to_local()
    shard = shard.detach()
    ranges = _ranges(tensor.shape, shard.shape, placements, mesh)
    # Of the ranks that hold the same copy, only the first counts it.
    is_duplicate = any(
        placements[axis].is_replicate() and mesh.get_local_rank(axis) != 0 for axis in summed_axes
    )
    if is_duplicate or not shard.numel():
        return

    first_column = start
    if shard.dim() > 1:
        first_column += ranges[1].start * math.prod(tensor.shape[2:])
    averaged_sizes = [
        mesh.size(axis) for axis, placement in enumerate(placements) if placement == Partial("avg")
    ]
    has_all_samples = shard.shape[0] == tensor.shape[0]
    has_adjacent_columns = shard.shape[2:] == tensor.shape[2:]
    if has_all_samples and has_adjacent_columns and not averaged_sizes and not is_gathered:
        sums.add(shard, first_column)
        return
    weight = 1 / math.prod(averaged_sizes)
    for part, offset in _column_runs(shard, tensor.shape, ranges):
        sums.add_now(part, first_column + offset, ranges[0], weight)


def _placements(tensor: Tensor) -> tuple[Placement, ...]:
    """The tensor's placements, or those after gathering it if its shards are not plain blocks."""
    assert isinstance(tensor, DTensor)
    if all(_is_plain(placement) for placement in tensor.placements):
        return tensor.placements
    return (Replicate(),) * len(tensor.placements)


def _is_plain(placement: Placement) -> bool:
    # Test exact types, because their subclasses lay the data out in other ways.
    if type(placement) is Partial:
        return placement.reduce_op in ("sum", "avg")
    return type(placement) in (Shard, Replicate)


def _ranges(
    shape: torch.Size, shard_shape: torch.Size, placements: tuple[Placement, ...], mesh: DeviceMesh
) -> list[slice]:
    """Where this rank's shard lies along each dimension."""
    firsts = [0] * len(shape)
    sizes = list(shape)
    for axis, placement in enumerate(placements):
        if isinstance(placement, Shard):  # cut as torch.chunk does
            dim = placement.dim
            chunk = ceil_div(sizes[dim], mesh.size(axis))
            skipped = min(sizes[dim], chunk * mesh.get_local_rank(axis))
            firsts[dim] += skipped
            sizes[dim] = min(chunk, sizes[dim] - skipped)
    if list(shard_shape) != sizes:
        raise ValueError(
            f"this rank's shard of a DTensor of shape {list(shape)} must have shape {sizes}, "
            f"but has {list(shard_shape)}"
        )
    return [slice(first, first + size) for first, size in zip(firsts, sizes, strict=True)]


def _column_runs(
    shard: Tensor, shape: torch.Size, ranges: list[slice]
) -> Iterator[tuple[Tensor, int]]:
    """The shard as runs of neighbouring columns, each with its distance from the first.

    Zeros fill the other ranks' places, which is quicker than a call for each row of the shard.
    """
    if shard.shape[2:] == shape[2:]:
        yield shard, 0
        return
    row_width = math.prod(shape[2:])
    step = max(1, NUMBERS_PER_COPY // (len(shard) * row_width))
    for index, rows in enumerate(shard.split(step, 1)):
        padded = rows.new_zeros(*rows.shape[:2], *shape[2:])
        padded[(slice(None), slice(None), *ranges[2:])] = rows
        yield padded, index * step * row_width
