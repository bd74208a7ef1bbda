"""Checksums of tensors, computed where the tensors are, and the same on every device.

Every call reads every byte, as nothing tells of a write through `.data`. To need few kernels, it
joins small tensors, with zeros between them so that each starts a block.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sjlt._integers import ceil_div, round_up
from sjlt.attribution._torch_private import no_autocast

WORDS_PER_BLOCK = 2**16
BLOCK_BYTES = 4 * WORDS_PER_BLOCK
# Blocks that are summed at once. A few stay in a CPU's cache, and many keep a GPU busy.
BLOCKS_ON_CPU = 4
BLOCKS_ON_GPU = 256
JOINED_AS_THEY_ARE = torch.float32, torch.bfloat16, torch.float16  # others are joined as bytes


def checksum(tensor: Tensor) -> str:
    """Of its dtype, shape and bits. Integer sums do not depend on their order, as floats would."""
    return Checksums({"": tensor.detach()})[""]


class Checksums(Mapping[str, str]):
    """Of detached tensors as they are now, by name. Only reading one waits for the GPU."""

    def __init__(
        self, tensors: Mapping[str, Tensor], gather: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`gather` makes a tensor whole. It gets one at a time, as all may not fit in memory."""
        self._queues: dict[Hashable, _Queue] = {}
        self._entries: dict[str, _Entry] = {}
        by_place: dict[Hashable, _Entry] = {}  # so that tied weights are read once
        with no_autocast():
            for name, tensor in tensors.items():
                place = _place_of(tensor)
                if place not in by_place:
                    parts = _dense_parts(gather(tensor) if gather else tensor)
                    spans = [self._add(part) for part in parts]
                    by_place[place] = _Entry(f"{tensor.dtype} {list(tensor.shape)}", spans)
                self._entries[name] = by_place[place]
            for queue in self._queues.values():
                queue.finish()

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

    def _add(self, part: Tensor) -> tuple["_Queue", int, int]:
        if part.is_conj() or part.is_neg() or not part.is_contiguous():
            part = part.resolve_conj().resolve_neg().contiguous()
        # A single element counts as contiguous with any stride, which view() would refuse.
        flat = part.as_strided((part.numel(),), (1,))
        if flat.dtype not in JOINED_AS_THEY_ARE:
            flat = flat.view(torch.uint8)
        key = flat.device, flat.dtype
        if key not in self._queues:
            self._queues[key] = _Queue(BLOCKS_ON_CPU if flat.is_cpu else BLOCKS_ON_GPU)
        queue = self._queues[key]
        first = queue.blocks
        queue.add(flat)
        return queue, first, queue.blocks


class _Entry(NamedTuple):
    kind: str
    spans: list[tuple["_Queue", int, int]]  # where the blocks of each part start and stop


class _Queue:
    """Sums the blocks of flat tensors that have one dtype and device."""

    def __init__(self, blocks_at_once: int) -> None:
        self.blocks = 0
        self._blocks_at_once = blocks_at_once
        self._flushed_blocks = 0
        self._waiting: list[Tensor] = []
        self._sums: list[Tensor] = []
        self._gaps: dict[int, Tensor] = {}  # by their bytes

    def add(self, flat: Tensor) -> None:
        most = self._blocks_at_once * BLOCK_BYTES // flat.itemsize
        for piece in flat.split(most) if flat.numel() > most else [flat]:
            blocks = ceil_div(piece.nbytes, BLOCK_BYTES)
            if self.blocks + blocks - self._flushed_blocks > self._blocks_at_once:
                self._flush()
            self._fill_block()
            self._waiting.append(piece)
            self.blocks += blocks

    def finish(self) -> None:
        self._flush()
        self._gaps.clear()

    def _flush(self) -> None:
        if len(self._waiting) > 1:
            self._fill_block()
            self._waiting = [torch.cat(self._waiting)]
        self._sums += map(_block_sums, self._waiting)
        self._waiting = []
        self._flushed_blocks = self.blocks

    def _fill_block(self) -> None:
        """Adds zeros after the last piece that is waiting."""
        gap = -self._waiting[-1].nbytes % BLOCK_BYTES if self._waiting else 0
        if not gap:
            return
        if gap not in self._gaps:
            last = self._waiting[-1]
            self._gaps[gap] = last.new_zeros(gap // last.itemsize)
        self._waiting.append(self._gaps[gap])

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


def _block_sums(flat: Tensor) -> Tensor:
    width = min(WORDS_PER_BLOCK, ceil_div(flat.nbytes, 4))
    padding = round_up(flat.nbytes, 4 * width) - flat.nbytes
    if padding or flat.storage_offset() * flat.itemsize % 4:
        flat = pad(flat.view(torch.uint8), (0, padding))  # it copies, which also aligns the words
    words = flat.view(torch.int32).view(-1, width)
    multipliers = _multipliers(flat.device, width)
    if words.is_cpu:  # this takes fewer passes, but a GPU has no such product of integers
        return words.long() @ multipliers
    return (words * multipliers).sum(1)


def _multipliers(device: torch.device, count: int) -> Tensor:
    multipliers = _all_multipliers(device)
    return multipliers if count == WORDS_PER_BLOCK else multipliers[:count]


@functools.cache
def _all_multipliers(device: torch.device) -> Tensor:
    stream = hashlib.shake_128(b"sjlt").digest(8 * WORDS_PER_BLOCK)
    return torch.frombuffer(bytearray(stream), dtype=torch.int64).to(device)
