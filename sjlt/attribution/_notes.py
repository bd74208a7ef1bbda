"""Says what sjlt was doing when the user's code failed."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def noting(text: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if add_note := getattr(error, "add_note", None):  # from Python 3.11 on
            add_note(text)
        raise
