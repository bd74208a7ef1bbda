"""Data attribution: from a model to one short vector per example, and from those to scores."""

from sjlt.attribution import _old_pickles
from sjlt.attribution._curvature import Curvature
from sjlt.attribution._dataset import sketch_dataset
from sjlt.attribution._explanation import Explanation
from sjlt.attribution._index.index import Index
from sjlt.attribution._losses import next_token_losses
from sjlt.attribution._scores import scores, self_scores
from sjlt.attribution._sketch_store import SketchStore
from sjlt.attribution._sketcher import GradientSketcher
from sjlt.attribution._to_store import sketch_to_store
from sjlt.attribution._trak import TRAKProjector

__all__ = [
    "Curvature",
    "Explanation",
    "GradientSketcher",
    "Index",
    "SketchStore",
    "TRAKProjector",
    "next_token_losses",
    "scores",
    "self_scores",
    "sketch_dataset",
    "sketch_to_store",
]

_old_pickles.register()
