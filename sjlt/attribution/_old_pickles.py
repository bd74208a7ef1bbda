"""Lets models and sketchers that earlier releases pickled open. They name helpers that are gone."""

import sys
from typing import Any


class Hook:
    """Up to release 0.3, a sketcher left these on its model's modules."""

    def __call__(self, *arguments: Any) -> None:
        pass


class Retired:
    """The helpers of a 0.2.0 sketcher need only take what the pickle holds."""

    def __new__(cls, *fields: Any) -> "Retired":
        return super().__new__(cls)

    def _compare(self) -> None:
        """The parameters' hooks were bound to this."""


Audit = Exact = Factored = Masked = Matrix = Part = Pattern = Selection = Retired


def register() -> None:
    helpers = [f"attribution.{name}" for name in ("_audit", "_blocks", "_gradients", "_plan")]
    for name in ("_matrix", "_pattern", *helpers):
        sys.modules[f"sjlt.{name}"] = sys.modules[__name__]
