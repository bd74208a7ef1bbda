"""What a call of the loss is for."""

import dataclasses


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


TRAINING = Purpose(keeps_weights=True, in_training=True, is_uncompiled=True)
PLAIN = Purpose(uses_taps=False, is_uncompiled=True)
