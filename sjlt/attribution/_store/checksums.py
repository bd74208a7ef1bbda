"""Checksums of tensors, computed where the tensors are, and the same on every device."""

import functools
import hashlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from sjlt._integers import ceil_div, round_up

WORDS_PER_BLOCK = 2**16
# Blocks that are summed at once. A few stay in a CPU's cache, and many keep a GPU busy.
BLOCKS_ON_CPU = 4
BLOCKS_ON_GPU = 256


def checksum(tensor: Tensor) -> str:
    """Of its dtype, shape and bits. Integer sums do not depend on their order, as floats would."""
    return start_checksum(tensor)()


def start_checksum(tensor: Tensor) -> Callable[[], str]:
    """Queues the work on the tensor as it is now. Only the returned function waits for the GPU."""
    kind = f"{tensor.dtype} {list(tensor.shape)}".encode()
    sums = []
    for part in _dense_parts(tensor.detach()):
        flat = part.resolve_conj().resolve_neg().contiguous()
        # A single element counts as contiguous with any stride, which view() would refuse.
        data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
        at_once = BLOCKS_ON_CPU if data.is_cpu else BLOCKS_ON_GPU
        sums += [_block_sums(piece) for piece in data.split(4 * WORDS_PER_BLOCK * at_once)]

    def result() -> str:
        data = torch.cat(sums).cpu().numpy().tobytes() if sums else b""
        return hashlib.sha256(kind + data).hexdigest()[:16]

    return result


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


def _block_sums(data: Tensor) -> Tensor:
    width = min(WORDS_PER_BLOCK, ceil_div(len(data), 4))
    padding = round_up(len(data), 4 * width) - len(data)
    if padding or data.storage_offset() % 4:  # pad() copies, which also aligns the words
        data = pad(data, (0, padding))
    words = data.view(torch.int32).view(-1, width)
    return (words * _multipliers(data.device)[:width]).sum(1)


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    stream = hashlib.shake_128(b"sjlt").digest(8 * WORDS_PER_BLOCK)
    return torch.frombuffer(bytearray(stream), dtype=torch.int64).to(device)
