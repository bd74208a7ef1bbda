"""Explains one sample's score, with one forward and one backward pass."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from sjlt.attribution._capture.purpose import PLAIN, Purpose
from sjlt.attribution._capture.tap import NeedsSlowPath
from sjlt.attribution._dataset import checked_state
from sjlt.attribution._engine import errors
from sjlt.attribution._engine.forward import Loss
from sjlt.attribution._engine.passes import OwnPass
from sjlt.attribution._engine.rounding import tolerance
from sjlt.attribution._explaining.consumer import ShareConsumer
from sjlt.attribution._explaining.names import LayerNames
from sjlt.attribution._explaining.places import Places
from sjlt.attribution._explaining.totals import add_up
from sjlt.attribution._explanation import Explanation
from sjlt.attribution._methods.plan import Plan
from sjlt.attribution._ranks.torch_private import ddp_without_collectives
from sjlt.attribution._sketcher import GradientSketcher
from sjlt.attribution._sketching.history import History
from sjlt.attribution._sketching.replay import Replay
from sjlt.attribution._weights import names_without_wrappers


def explain(sketcher: GradientSketcher, direction: Tensor, batch: Any, loss: Loss) -> Explanation:
    """Splits direction · (the sketch of the batch's only sample) by layer and position."""
    state = checked_state(sketcher)
    _check(state.plan, direction)
    # Sizes are put back on the host, in float64, so that no device's dtype has to hold them.
    scale = float(direction.abs().max()) or 1.0
    if not math.isfinite(scale):
        raise ValueError("cannot explain this score, as the query's sketch is not finite")

    with state.watching(loss) as (trainable, loss_in_lockstep), ddp_without_collectives():
        plan = state.plan
        direction = (direction.detach().double() / scale).to(plan.devices[0])
        with state.sharding.whole_parameters():
            names = LayerNames(state.model, plan.parameters, names_without_wrappers(state.model))
        places = Places(names, state.model.buffers())
        state.sharding.start_batch()
        replay = Replay(trainable, loss_in_lockstep, batch, History("never"))
        tapped = Purpose(is_uncompiled=True, has_one_sample=True, observer=places)
        reason = None
        try:
            with names.watching():
                consumer, dtypes = _run(plan, direction, replay, tapped)
        except NeedsSlowPath as error:
            reason = str(error)
        if reason is not None:  # outside the `except`, whose traceback holds the graph
            consumer, dtypes = _run(plan, direction, replay, PLAIN)
            warnings.warn(f"this explanation has no positions, as {reason}", stacklevel=3)

    sketch = consumer.sketching.finish()[0].flatten()
    totals = add_up(consumer.terms, places.of_site, names, plan.factors)
    total = sum(float(each.sum()) for each in totals.layers.values())
    _check_total(total, totals.size, direction * sketch, tolerance(dtypes))
    layers = {name: torch.from_numpy(each).mul_(scale) for name, each in totals.layers.items()}
    return Explanation(layers, totals.groups)


def _check(plan: Plan, direction: Tensor) -> None:
    settings = plan.settings
    if settings.per_layer or plan.adam or settings.method not in ("exact", "twosided"):
        raise ValueError(
            "only the methods 'exact' and 'twosided' can be explained, without per_layer or an "
            "optimizer"
        )
    if direction.shape != (settings.matrix.k,):
        raise ValueError(
            f"direction must have the shape [{settings.matrix.k}], but has {list(direction.shape)}"
        )


def _run(
    plan: Plan, direction: Tensor, replay: Replay, purpose: Purpose
) -> tuple[ShareConsumer, set[torch.dtype]]:
    """With one sample, no row needs an owner, and a stray gradient is the sample's own."""
    forward = replay.forward(purpose)
    if forward.samples != 1:
        raise ValueError(
            f"explain takes one sample, but loss returned {forward.samples} losses for it"
        )
    consumer = ShareConsumer(plan, direction)
    on_site = consumer.take if purpose.uses_taps else None
    backward = OwnPass(forward, on_site, consumer.take_stray, keeps_graph=False)
    backward.run(torch.ones_like(forward.losses))
    if not consumer.terms:
        raise RuntimeError(errors.UNREACHED)
    return consumer, forward.dtypes | {parameter.dtype for parameter in plan.parameters}


def _check_total(total: float, size: float, products: Tensor, allowed: float) -> None:
    """Each side rounds by a share of its terms, which may be far larger than their sum."""
    expected, products_size = torch.stack([products.sum(), products.norm()]).tolist()
    if not (math.isfinite(total) and math.isfinite(expected)):
        raise ValueError("cannot explain this score, as the sample's gradient is not finite")
    sizes = size + products_size + abs(expected)
    error = abs(total - expected)
    if error > allowed * sizes:
        raise RuntimeError(
            f"the shares miss the score of the sample's sketch by {error / sizes:.2g} of their "
            "size, which is more than rounding. This is a fault in sjlt"
        )
