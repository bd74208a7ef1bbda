"""Says in plain words how two ways of sketching differ. Each text is "ours, not theirs"."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

MAX_NAMED = 5  # differences in one error message

WRITES_TO_ITSELF = "the model writes to its own tensors as it runs, as Embedding(max_norm=) does"
UNKNOWN_DTYPE = "a change of the model's dtype would also do this"


class Weights(NamedTuple):
    """The tensors of a model's `state_dict`, by name."""

    checksums: Mapping[str, str]
    dtypes: Mapping[str, str]  # empty for stores of formats 1 and 2
    # The tensors that the model writes to as it runs. Each has its checksum once the writes no
    # longer change it. One that keeps changing, but moves no sketch, has an empty text.
    rewritten: Mapping[str, str]


def summarized(differences: list[str]) -> str:
    shown = differences[:MAX_NAMED]
    if len(differences) > MAX_NAMED:
        shown.append(f"and {len(differences) - MAX_NAMED} more differences")
    return "; ".join(shown)


def of_settings(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[str]:
    """A setting that an earlier format lacks counts as None."""
    for key in ours | theirs:
        if ours.get(key) == theirs.get(key):
            continue
        if key == "factors":  # which are too many to show
            yield "the parameters' factors differ"
        elif key == "side_factors":
            yield "the rows' and columns' factors differ"
        else:
            yield f"{key} is {ours.get(key)!r}, not {theirs.get(key)!r}"


def of_lists(kind: str, ours: list[Any], theirs: list[Any]) -> Iterator[str]:
    """Only the first difference, as all that follows may differ because of it."""
    for number, (our_item, their_item) in enumerate(itertools.zip_longest(ours, theirs)):
        if our_item != their_item:
            yield f"{kind} {number} is {our_item or 'absent'}, not {their_item or 'absent'}"
            return


def of_parameters(ours: list[Any], theirs: list[Any], shared_names: set[str]) -> Iterator[str]:
    """Each list has the names and shapes of the trainable ones. Both models have `shared_names`."""
    our_names = dict.fromkeys(name for name, *_ in ours)
    their_names = dict.fromkeys(name for name, *_ in theirs)
    unfrozen = [name for name in our_names if name in shared_names and name not in their_names]
    frozen = [name for name in their_names if name in shared_names and name not in our_names]
    if unfrozen:
        yield f"{_subject(unfrozen)} trainable, not frozen"
    if frozen:
        yield f"{_subject(frozen)} frozen, not trainable"
    if not unfrozen and not frozen:
        yield from of_lists("trainable parameter", ours, theirs)


def changed_values(ours: Weights, theirs: Weights, names: list[str]) -> list[str]:
    """Those of the names whose tensors differ by more than the model's own writes explain."""

    def is_same(name: str) -> bool:
        forms = {ours.checksums.get(name), ours.rewritten.get(name)} - {None}
        their_forms = {theirs.checksums.get(name), theirs.rewritten.get(name)} - {None}
        return "" in forms | their_forms or not forms.isdisjoint(their_forms)

    return [name for name in names if not is_same(name)]


def of_weights(ours: Weights, theirs: Weights, names: list[str]) -> Iterator[str]:
    """Among the tensors with these names."""
    by_dtypes: dict[tuple[str, str], list[str]] = {}
    others = []
    for name in changed_values(ours, theirs, names):
        our_dtype = ours.dtypes.get(name)
        their_dtype = theirs.dtypes.get(name)
        if our_dtype and their_dtype and our_dtype != their_dtype:
            by_dtypes.setdefault((our_dtype, their_dtype), []).append(name)
        else:
            others.append(name)
    for (our_dtype, their_dtype), cast in by_dtypes.items():
        yield f"the model's dtype differs: {_subject(cast)} in {our_dtype}, not {their_dtype}"
    if not others:
        return
    text = f"the weights differ in {listed(others)}"
    if any(name in ours.rewritten or name in theirs.rewritten for name in others):
        text += f" ({WRITES_TO_ITSELF})"
    elif not (ours.dtypes and theirs.dtypes):
        text += f" ({UNKNOWN_DTYPE})"
    yield text


def listed(names: list[str]) -> str:
    shown = ", ".join(names[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


def _subject(names: list[str]) -> str:
    return f"{listed(names)} {'is' if len(names) == 1 else 'are'}"
