"""Makes the sketcher that an index's rows came from."""

from collections.abc import Iterator
from pathlib import Path

from torch import nn

from sjlt.attribution._description import Origin, named_shapes, settings_of
from sjlt.attribution._index.folder import Folder
from sjlt.attribution._methods.factors import Factor
from sjlt.attribution._model import trainable
from sjlt.attribution._sketcher import GradientSketcher, internals
from sjlt.attribution._store import differences
from sjlt.attribution._store.manifest import Manifest
from sjlt.attribution._weights import all_weights


def make_sketcher(
    model: nn.Module, k: int, c: int, seed: int, factors: list[Factor] | None
) -> GradientSketcher:
    named = None if factors is None else dict(zip(trainable(model), factors, strict=True))
    return GradientSketcher(model, k, c, seed=seed, method="twosided", factors=named)


def reopened_sketcher(folder: Folder, model: nn.Module, manifest: Manifest) -> GradientSketcher:
    if found := model_differences(model, manifest):
        raise ValueError(
            f"{folder.path} was built from another model. In the index, {found}. Load the "
            "checkpoint that it was built from, with the same dtypes and trainable parameters, or "
            "build another index for this model"
        )
    _, factors = folder.read_factors()
    settings = manifest.settings
    if len(factors) == len(manifest.parameters):
        sketcher = make_sketcher(
            model, settings["proj_dim"], settings["c"], settings["seed"], factors
        )
        if not any(differences.of_settings(settings, settings_of(internals(sketcher).plan))):
            return sketcher
    raise ValueError(
        f"the factors in {folder.path} are not those that its store was made with: restore its "
        "files, or delete it and run Index.build again"
    )


def check_unchanged(path: Path, origin: Origin | None, manifest: Manifest) -> None:
    """Of the model that has just made some queries."""
    assert origin is not None
    if found := differences.summarized(list(_weight_differences(manifest, origin.model_weights))):
        raise ValueError(f"the model has changed since {path} was opened. In the index, {found}")


def model_differences(model: nn.Module, manifest: Manifest) -> str:
    """Each as "the store's, not the model's". It is empty if the store was made with this model."""
    weights = all_weights(model)
    shared_names = manifest.weights.keys() & weights.checksums.keys()
    return differences.summarized(
        [
            *differences.of_parameters(manifest.parameters, named_shapes(model), shared_names),
            *_weight_differences(manifest, weights),
        ]
    )


def _weight_differences(manifest: Manifest, weights: differences.Weights) -> Iterator[str]:
    names = list(dict.fromkeys([*manifest.weights, *weights.checksums]))
    return differences.of_weights(manifest.model_weights, weights, names)
