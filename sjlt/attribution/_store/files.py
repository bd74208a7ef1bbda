"""Finding a folder, writing a file whole or not at all, and opening one."""

import contextlib
import errno
import json
import math
import os
import re
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sjlt._integers import round_up

PARTIAL = ".sjlt-{}.partial"
TYPE_BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1}


def local_path(path: str | os.PathLike[str]) -> Path:
    text = str(path)
    # Match one slash, as pathlib collapses a URL's two.
    if re.match(r"[A-Za-z][\w+.-]+:/", text):
        raise ValueError(
            f"a store must be a folder on a file system, but {text} is a URL: mount it, or copy "
            "the folder"
        )
    return Path(path).expanduser().absolute()


def write_whole(path: Path, *parts: Any) -> None:
    """The file gets its name only once its bytes are on the disk. That replaces any link."""
    partial = path.with_name(PARTIAL.format(uuid.uuid4().hex))
    step = "write"
    try:
        with partial.open("xb") as file:
            file.writelines(parts)
            file.flush()
            step = "fsync"
            os.fsync(file.fileno())
        step = "rename"
        partial.replace(path)
    except OSError as error:
        problem = f"{error.strerror}, in a call of {step} that safe writing needs"
        raise OSError(error.errno, problem, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which says that folders need no syncing here
            raise
    finally:
        os.close(folder)


@contextlib.contextmanager
def open_regular(path: Path) -> Iterator[tuple[int, int]]:
    """The descriptor and size of a regular file. Others are refused, as a pipe could block."""
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        status = os.fstat(file)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} must be a regular file")
        yield file, status.st_size
    finally:
        os.close(file)


def safetensors_header(
    tensors: dict[str, tuple[str, list[int]]], **fields: Any
) -> tuple[bytes, dict[str, int]]:
    """The header, and where in the file each tensor starts and the last one ends."""
    starts = {}
    end = 0
    for name, (dtype, shape) in tensors.items():
        starts[name] = end
        end += TYPE_BYTES[dtype] * math.prod(shape)
        fields[name] = {"dtype": dtype, "shape": shape, "data_offsets": [starts[name], end]}
    starts["end"] = end
    text = json.dumps(fields, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}
