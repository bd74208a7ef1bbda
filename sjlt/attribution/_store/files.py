"""Writing a file whole or not at all, and opening one without leaving the folder."""

import contextlib
import errno
import os
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PARTIAL = ".sjlt-{}.partial"


def write_whole(path: Path, *parts: Any) -> None:
    """The file gets its name only once its bytes are on the disk."""
    partial = path.with_name(PARTIAL.format(uuid.uuid4().hex))
    try:
        with partial.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextlib.contextmanager
def open_plain(path: Path) -> Iterator[tuple[int, int]]:
    """Its descriptor and size. A link could lead out of the folder, and a pipe could block."""
    try:
        file = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise ValueError(f"{path} must be a regular file, not a link") from None
        raise
    try:
        status = os.fstat(file)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} must be a regular file")
        yield file, status.st_size
    finally:
        os.close(file)
