"""A safetensors file that says what kind it is, and ends with a checksum of all its bytes."""

import json
import os
from pathlib import Path

import torch
from torch import Tensor
from zlib_ng.zlib_ng import crc32

from sjlt.attribution._store.files import open_regular, safetensors_header, write_whole

TYPES = {
    torch.float64: "F64",
    torch.int64: "I64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.uint8: "U8",
}
DTYPES = {name: dtype for dtype, name in TYPES.items()}
LENGTH_BYTES = 8  # of the header's length, with which the file starts
CHECKSUM_BYTES = 4


class DamagedFileError(ValueError):
    """Its message is a clause that gives the cause."""


def write(path: Path, kind: str, metadata: dict[str, str], tensors: dict[str, Tensor]) -> None:
    """Whole or not at all."""
    # With the widest first, each starts at a multiple of its element's size.
    named = sorted(tensors.items(), key=lambda pair: -pair[1].itemsize)
    described = {name: (TYPES[tensor.dtype], list(tensor.shape)) for name, tensor in named}
    described["checksum"] = "U8", [CHECKSUM_BYTES]
    header, _ = safetensors_header(described, __metadata__={"kind": kind, **metadata})
    contents = [tensor.cpu().reshape(-1).contiguous().view(torch.uint8) for _, tensor in named]
    parts = [header, *(each.numpy().data for each in contents)]
    checksum = 0
    for part in parts:
        checksum = crc32(part, checksum)
    write_whole(path, *parts, checksum.to_bytes(CHECKSUM_BYTES, "little"))


def read(path: Path, kind: str) -> tuple[dict[str, str], dict[str, Tensor]]:
    """The metadata, and the tensors on the CPU."""
    data = _verified_bytes(path, kind)
    start = LENGTH_BYTES + int.from_bytes(data[:LENGTH_BYTES].numpy().tobytes(), "little")
    header = json.loads(data[LENGTH_BYTES:start].numpy().tobytes())
    metadata = header.pop("__metadata__")
    del header["checksum"]
    tensors = {}
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        flat = _sharing(data[start + first : start + last], DTYPES[entry["dtype"]])
        tensors[name] = flat.view(entry["shape"])
    return metadata, tensors


def _sharing(data: Tensor, dtype: torch.dtype) -> Tensor:
    """With no copy, but a storage of its own: torch.save refuses one that has several dtypes."""
    if not len(data):
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(data.numpy(), dtype=dtype)


def _verified_bytes(path: Path, kind: str) -> Tensor:
    whole_header = json.dumps({"__metadata__": {"kind": kind}}, separators=(",", ":"))
    beginning = whole_header.removesuffix("}}").encode()
    with open_regular(path) as (file, size), open(file, "rb", closefd=False) as stream:
        if os.pread(file, len(beginning), LENGTH_BYTES) != beginning:
            raise DamagedFileError(f"it does not start as a file of the kind {kind!r} does")
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        contents = data.numpy().data
        is_whole = stream.readinto(contents) == size
    stated = int.from_bytes(contents[-CHECKSUM_BYTES:], "little")
    if not is_whole or crc32(contents[:-CHECKSUM_BYTES]) != stated:
        raise DamagedFileError("its bytes do not match their checksum")
    return data
