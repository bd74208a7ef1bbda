"""Finds where each site's shares belong: in which layer, and at which positions."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sjlt.attribution._capture import rules
from sjlt.attribution._capture.arguments import Args, Kwargs, name_of
from sjlt.attribution._capture.sites import Site
from sjlt.attribution._explaining.labels import CONSTANT, Label, Shape, Stream, without_ones
from sjlt.attribution._explaining.names import LayerNames
from sjlt.attribution._explaining.operations import KINDS, Kind
from sjlt.attribution._explaining.tracker import Tracker
from sjlt.attribution._torch_private import in_transform, no_torch_dispatch

# The rules whose rows are whole images, with the channels first.
OF_IMAGES = rules.Convolution, rules.ChannelNorm, rules.ChannelSlopes


class Positions(NamedTuple):
    """Shares can be added only if these are equal."""

    stream: Stream | None
    shape: Shape


NO_POSITIONS = Positions(None, ())


class Place(NamedTuple):
    """Later calls may still change the label, so it is read when the pass is over."""

    order: int  # among the sites, in the forward pass
    layers: dict[int, str]  # by the index of each parameter
    label: Label
    rows: Shape
    overhang: int  # the last positions of a causal convolution, which lie past the input's end

    def positions(self) -> Positions:
        label = self.label
        if label.shape == () or label.is_lost or (label.is_table and label.stream.is_of_pairs):
            return NO_POSITIONS
        is_pooled = label.picks and not any(pick.is_put_back for pick in label.picks)
        if is_pooled and math.prod(self.rows) == 1:
            return NO_POSITIONS
        return Positions(label.stream.root(), label.shape)

    def ids(self) -> Tensor | None:
        """The position of each share, unless there is one for each position, in order."""
        ids = self.label.ids
        if ids is None:
            return None
        leading_dims = len(self.rows)
        return ids.as_strided(self.rows, ids.stride()[:leading_dims]).reshape(-1)


class Places:
    """The observer of a forward pass."""

    def __init__(self, names: LayerNames, buffers: Iterable[Tensor]) -> None:
        self.of_site: dict[Site, Place] = {}
        self._names = names
        self._tracker = Tracker(buffers)
        self._site: Site | None = None

    def note_site(self, site: Site) -> None:
        self._site = site

    def note_call(
        self, func: Any, args: Args, kwargs: Kwargs, operands: list[Tensor], result: Any
    ) -> None:
        site, self._site = self._site, None
        kind = KINDS.get(name_of(func), Kind.OTHER)
        if site is not None and site.rule.is_lookup:
            kind = Kind.LOOKUP
        if kind is Kind.SCATTER and result is None:
            result = operands[0]
        results = _results_to_label(result)
        if results and operands and kind is not Kind.FACTORY and not in_transform():
            with no_torch_dispatch():
                self._tracker.follow(kind, (func, args, kwargs), operands, results)
        if site is not None:
            layers = {index: self._names.of_use(index) for index in site.parameters}
            with no_torch_dispatch():
                label = self._label_of(site, result)
            self.of_site[site] = Place(len(self.of_site), layers, label, site.rows, _overhang(site))

    def _label_of(self, site: Site, output: Tensor) -> Label:
        label = self._tracker.labels.get_or_start(output)
        if label is CONSTANT:
            return label
        if isinstance(site.rule, rules.Batched) and site.rule.has_columns:
            output = output.mT
            label = label.with_ids(None if label.ids is None else label.ids.mT)
            self._tracker.labels.set(output, label)
        leading_dims = len(site.rows)
        pixels = tuple(output.shape[leading_dims + 1 :])
        if isinstance(site.rule, OF_IMAGES) and pixels:
            if math.prod(pixels) == 1:  # as after pooling
                pixels = ()
            return Label(label.stream, without_ones(site.rows) + pixels)
        if isinstance(site.rule, rules.SharedSlope) and label.ids is None:
            return CONSTANT  # nothing shows which dimension holds the features
        return self._tracker.rows_of(output, leading_dims)


def _overhang(site: Site) -> int:
    rule = site.rule
    if not isinstance(rule, rules.Convolution) or rule.is_transposed or rule.stride != (1,):
        return 0
    reach = rule.dilation[0] * (rule.kernel[0] - 1)
    return reach if rule.padding == (reach,) and math.prod(site.rows) == 1 else 0


def _results_to_label(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result] if _holds_features(result) else []
    if type(result) in (list, tuple) and all([_holds_features(each) for each in result]):
        return list(result)
    return []


def _holds_features(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    return value.layout == torch.strided and not value.is_nested
