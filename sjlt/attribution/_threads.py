"""Keeps small copies on the calling thread.

While a GPU runs the model, PyTorch's threads on the host fall asleep. Waking them for each batch
can take milliseconds, which is longer than such a copy takes.
"""

import contextlib
from collections.abc import Iterator

from sjlt._backend.extension import native

MAX_SERIAL_BYTES = 2**23


@contextlib.contextmanager
def threads_for_copy(size: int) -> Iterator[None]:
    """For a block that copies so many bytes."""
    if size > MAX_SERIAL_BYTES:
        yield
        return
    earlier = native._set_own_threads(1)
    try:
        yield
    finally:
        native._set_own_threads(earlier)
