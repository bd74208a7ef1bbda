"""Where each parameter's gradient goes in a sketch. Parameters are known by their index."""

from torch import Tensor, nn

from sjlt._core.tokens import SketchSum
from sjlt.attribution._methods.adam import Adam
from sjlt.attribution._methods.assignment import assign_projectors
from sjlt.attribution._methods.gradients import Gradient
from sjlt.attribution._methods.layers import find_layers
from sjlt.attribution._methods.settings import Settings

# Larger pieces of a gradient are quicker to form and project. They take this share of the memory
# that ordinary gradients would, within these bounds.
FORMED_SHARE = 3 / 4
MIN_FORMED_BYTES = 2**25
MAX_FORMED_BYTES = 2**32
MAX_FORMED_BYTES_IN_TRAINING = 2**28  # as the ordinary gradients are there too

Sketch = Tensor | dict[str, Tensor]


class Plan:
    def __init__(
        self, model: nn.Module, trainable: dict[str, Tensor], settings: Settings, adam: Adam | None
    ) -> None:
        self.settings = settings
        self.adam = adam
        self.names = list(trainable)
        self.parameters = list(trainable.values())
        self.devices = list(dict.fromkeys(each.device for each in self.parameters))

        layers = find_layers(model, self.parameters)
        assigned = assign_projectors(self.parameters, layers, settings)
        # None for a parameter of which the method keeps nothing.
        self.projectors = [assigned.get(parameter) for parameter in self.parameters]
        # What each projector makes is multiplied by this.
        self.factors = (
            settings.factors.numbers if settings.factors else (1.0,) * len(self.parameters)
        )

        # A whole sketch counts as one layer, with no name.
        self.layer_names = [""]
        self.layer_of = [0] * len(self.parameters)  # each parameter's place in `layer_names`
        if settings.per_layer:
            self.layer_names = [layer.name for layer in layers]
            places = {
                each: place for place, layer in enumerate(layers) for each in layer.parameters
            }
            self.layer_of = [places.get(parameter, 0) for parameter in self.parameters]

        share = int(sum(each.nbytes for each in self.parameters) * FORMED_SHARE)
        self._formed_bytes = min(max(share, MIN_FORMED_BYTES), MAX_FORMED_BYTES)

    def max_formed_bytes(self, in_training: bool) -> int:
        if in_training:
            return min(self._formed_bytes, MAX_FORMED_BYTES_IN_TRAINING)
        return self._formed_bytes

    def add(self, index: int, gradient: Gradient, total: SketchSum) -> None:
        projector = self.projectors[index]
        if projector is not None:
            projector.add(gradient, total, self.factors[index])

    def sketch(self, index: int, gradient: Gradient, max_bytes: int) -> Tensor:
        """The (samples, k) sketches of this gradient alone. Its parameter must have a projector."""
        total = SketchSum(max_bytes, is_simple=True)
        self.add(index, gradient, total)
        sketches = total.result()
        assert sketches is not None
        return sketches

    def shrunk_shape(self, index: int) -> tuple[int, ...]:
        projector = self.projectors[index]
        return () if projector is None else projector.shrunk_shape

    def shrink(self, index: int, factor: Tensor, dim: int) -> Tensor:
        projector = self.projectors[index]
        return factor if projector is None else projector.shrink(factor, dim)

    def as_sketch(self, stacked: Tensor | list[Tensor]) -> Sketch:
        """From a (samples, k) tensor for each layer to what the user asked for."""
        if self.settings.per_layer:
            return dict(zip(self.layer_names, stacked, strict=True))
        return stacked[0]
