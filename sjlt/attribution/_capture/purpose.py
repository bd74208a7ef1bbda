"""What a call of the loss is for."""

import dataclasses
from typing import Any, Protocol

from torch import Tensor

from sjlt.attribution._capture.arguments import Args, Kwargs
from sjlt.attribution._capture.sites import Site


class Observer(Protocol):
    """Follows the calls that uncompiled code makes."""

    def note_site(self, site: Site) -> None:
        """The call that is running has this site, which no other call shares."""

    def note_call(
        self, func: Any, args: Args, kwargs: Kwargs, operands: list[Tensor], result: Any
    ) -> None: ...


@dataclasses.dataclass(frozen=True)
class Purpose:
    # Without taps, the graph is that of plain autograd.
    uses_taps: bool = True
    # The graph can also give the ordinary gradients. If not, each tapped weight is detached, which
    # saves memory. Compiled code always detaches them.
    keeps_weights: bool = False
    # The graph is the user's: dropout is allowed, and `.grad` must come out as it would without us.
    in_training: bool = False
    # Compiled code runs uncompiled.
    is_uncompiled: bool = False
    # Only the sites that compiled code would have get taps.
    mimics_compiler: bool = False
    # No tensor is repeated for each sample. A parameter that is broadcast gets a stray gradient.
    has_one_sample: bool = False
    observer: Observer | None = None


TRAINING = Purpose(keeps_weights=True, in_training=True, is_uncompiled=True)
PLAIN = Purpose(uses_taps=False, is_uncompiled=True)
