"""Finds a change under noise that cannot be replayed, as from a generator of the user's.

If nothing has changed, a stored batch and two new sketches of it are three draws of one kind. So
the stored one is the odd one out in at most a third of the batches, whatever the noise is.
"""

import math

import numpy

from sjlt.attribution._store.shards import Array

BATCHES = 24  # that are sketched twice
FALSE_ALARMS = 1e-6  # the chance that an unchanged job is refused


def is_odd_one_out(stored: Array, first: Array, second: Array, rounding: float) -> bool:
    """Each holds the records of one batch."""
    nearest = min(_distance(stored, first), _distance(stored, second))
    return nearest > _distance(first, second) + rounding


def is_beyond_chance(odd_batches: int, batches: int) -> bool:
    counts = range(odd_batches, batches + 1)
    outcomes = sum(math.comb(batches, count) * 2 ** (batches - count) for count in counts)
    return bool(outcomes / 3**batches < FALSE_ALARMS)


def _distance(ours: Array, theirs: Array) -> float:
    """The rows' mean relative distance, so that a few large ones do not decide."""
    pair = numpy.stack([ours["sums"], theirs["sums"]]).astype(float)
    pair = numpy.nan_to_num(pair, posinf=0, neginf=0)
    gaps = numpy.linalg.norm(pair[0] - pair[1], axis=1)
    sizes = numpy.linalg.norm(pair, axis=2).mean(0)
    return float((gaps / numpy.where(sizes > 0, sizes, 1)).mean())
