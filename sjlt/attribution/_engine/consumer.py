"""What the engine hands its findings to."""

from typing import Protocol

from torch import Tensor

from sjlt.attribution._capture.rows import Rows
from sjlt.attribution._capture.sites import Site


class Consumer(Protocol):
    """Its methods are called one at a time, on the CUDA streams that the caller had."""

    # If so, `Rows` has one group for each sample, even if that takes much padding.
    needs_all_samples: bool
    # About how much memory the engine may use to save launches.
    max_bytes: int

    def compact(self, site: Site, delta: Tensor) -> Tensor:
        """The gradient of the site's output, with rows as short as `take` can use them."""

    def take(self, site: Site, rows: Rows, delta: Tensor, saved: list[Tensor]) -> None:
        """`saved` holds the site's input and its buffers, if it has a weight.

        Compiled code may overwrite the tensors after the call.
        """
