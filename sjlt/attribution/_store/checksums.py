"""Checksums of tensors, computed where the tensors are, and the same on every device.

Every call reads every byte, as nothing tells of a write through `.data`. csrc/core/block_sums.h
defines the sums that a checksum is made from.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sjlt._backend.extension import native
from sjlt._backend.fallback import with_kernels
from sjlt._integers import ceil_div

WORDS_PER_BLOCK = 2**16
BLOCK_BYTES = 4 * WORDS_PER_BLOCK


def checksum(tensor: Tensor) -> str:
    """Of its dtype, shape and bits. Integer sums do not depend on their order, as floats would."""
    return Checksums({"": tensor.detach()})[""]


class Checksums(Mapping[str, str]):
    """Of detached tensors as they are now, by name. Only reading one waits for the GPU."""

    def __init__(
        self, tensors: Mapping[str, Tensor], gather: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`gather` makes a tensor whole. It gets one at a time, as all may not fit in memory."""
        self._queues: dict[torch.device, _Queue] = {}
        self._entries: dict[str, _Entry] = {}
        by_place: dict[Hashable, _Entry] = {}  # so that tied weights are read once
        for name, tensor in tensors.items():
            place = _place_of(tensor)
            if place not in by_place:
                parts = _dense_parts(gather(tensor) if gather else tensor)
                spans = [self._add(part, tensor) for part in parts]
                by_place[place] = _Entry(f"{tensor.dtype} {list(tensor.shape)}", spans)
            self._entries[name] = by_place[place]
        for queue in self._queues.values():
            queue.flush()

    def __getitem__(self, name: str) -> str:
        kind, spans = self._entries[name]
        sums = b"".join(queue.sums[8 * first : 8 * stop] for queue, first, stop in spans)
        return hashlib.sha256(kind.encode() + sums).hexdigest()[:16]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _add(self, part: Tensor, source: Tensor) -> tuple["_Queue", int, int]:
        if part.is_conj() or part.is_neg() or not part.is_contiguous():
            part = part.resolve_conj().resolve_neg().contiguous()
        if type(part) is not Tensor:  # it may have no memory of its own
            flat = part.as_strided((part.numel(),), (1,))
            part = torch.empty(flat.shape, dtype=flat.dtype, device=flat.device).copy_(flat)
        part = with_kernels(part)
        if part.device not in self._queues:
            self._queues[part.device] = _Queue()
        queue = self._queues[part.device]
        first = queue.blocks
        queue.add(part)
        if part is not source:  # a copy, whose memory is then free again
            queue.flush()
        return queue, first, queue.blocks


class _Entry(NamedTuple):
    kind: str
    spans: list[tuple["_Queue", int, int]]  # where the blocks of each part start and stop


class _Queue:
    """Sums the blocks of contiguous tensors on one device, many of them in one call."""

    def __init__(self) -> None:
        self.blocks = 0
        self._waiting: list[Tensor] = []
        self._sums: list[Tensor] = []

    def add(self, tensor: Tensor) -> None:
        self._waiting.append(tensor)
        self.blocks += ceil_div(tensor.nbytes, BLOCK_BYTES)

    def flush(self) -> None:
        if self._waiting:
            multipliers = _multipliers(self._waiting[0].device)
            self._sums.append(native._block_sums(self._waiting, multipliers))
            self._waiting = []

    @functools.cached_property
    def sums(self) -> bytes:
        return torch.cat(self._sums).cpu().numpy().tobytes()


def _place_of(tensor: Tensor) -> Hashable:
    """Equal only for tensors that show the same memory in the same way."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _dense_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_meta or not tensor.numel():
        return []
    if flatten := getattr(tensor, "__tensor_flatten__", None):  # as in torchao's quantised weights
        names = flatten()[0]
        return [part for name in names for part in _dense_parts(getattr(tensor, name))]
    if tensor.layout == torch.strided:
        return [tensor.dequantize() if tensor.is_quantized else tensor]
    entries = tensor.to_sparse_coo().coalesce()
    return _dense_parts(entries.indices()) + _dense_parts(entries.values())


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    stream = hashlib.shake_128(b"sjlt").digest(8 * WORDS_PER_BLOCK)
    return torch.frombuffer(bytearray(stream), dtype=torch.int64).to(device)
