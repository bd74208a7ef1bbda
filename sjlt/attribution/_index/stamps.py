"""Tells whether the work that a file holds is the work that is wanted now."""

import hashlib
import json
from typing import Any, NamedTuple

import numpy


class Stamp(NamedTuple):
    key: str  # a digest of the settings
    # Numbers that the user's code gave for some samples, and the share by which they may round.
    probe: list[float]
    tolerance: float

    def matches(self, other: "Stamp | None") -> bool:
        if other is None or other.key != self.key or len(other.probe) != len(self.probe):
            return False
        distance = numpy.linalg.norm(numpy.subtract(self.probe, other.probe))
        return bool(distance <= self.tolerance * numpy.linalg.norm(self.probe))


def digest(*settings: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:32]
