"""Lets a sketcher that release 0.2.0 pickled open. It names helpers that are gone.

Such a sketcher had no hooks once unpickled, so its helpers need only take what the pickle holds.
"""

import sys
from typing import Any


class Retired:
    def __new__(cls, *fields: Any) -> "Retired":
        return super().__new__(cls)

    def _compare(self) -> None:
        """The parameters' hooks were bound to this."""


Audit = Exact = Factored = Masked = Matrix = Part = Pattern = Selection = Retired


def register() -> None:
    helpers = [f"attribution.{name}" for name in ("_audit", "_blocks", "_gradients", "_plan")]
    for name in ("_matrix", "_pattern", *helpers):
        sys.modules[f"sjlt.{name}"] = sys.modules[__name__]
