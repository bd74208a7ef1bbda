"""The shares of one score, by layer and position."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sjlt.attribution._explaining.page import Html, coloured
from sjlt.attribution._explaining.totals import CALL_MARK

MAX_LISTED = 6  # prefixes for each set of positions, in a message


class Explanation:
    """Which layers and positions of a sample give it its score. `Index.explain` makes one.

    Attributes:
        score: the sample's influence, from its unquantised sketch.
        layers: by layer name, a float64 tensor on the CPU with a share for each position:
            (tokens,), (height, width), or () if the layer has none. They add up to `score`.
    """

    def __init__(self, layers: dict[str, Tensor], groups: dict[str, int]) -> None:
        """Layers have the same positions if they have the same number in `groups`."""
        self.layers = layers
        self.score = float(torch.cat([each.flatten() for each in layers.values()]).sum())
        self._groups = groups

    def positions(self, prefix: str = "", *, like: str | None = None) -> Tensor:
        """Each position's share, summed over the layers that have positions.

        If the layers saw different ones, as an encoder and a decoder do, the error lists the
        prefixes to choose from.

        Args:
            prefix: take only the layers under this module name.
            like: take only the layers that saw the same positions as those under this name.
        """
        if like is None:
            names = self._with_same_positions(prefix)
        else:
            group = self._groups[self._with_same_positions(like)[0]]
            names = [name for name in self._under(prefix) if self._groups[name] == group]
            if not names:
                raise ValueError(f"no layer under {prefix!r} has the positions of {like!r}")
        return torch.stack([self.layers[name] for name in names]).sum(0)

    def html(self, tokens: Sequence[str], prefix: str = "", *, like: str | None = None) -> Html:
        """The tokens, coloured by their shares: orange if positive, and blue if negative.

        The result is a string, which a notebook shows as HTML.

        Args:
            tokens: a string for each position. They are shown as text, with nothing between them.
            prefix: as for `positions`.
            like: as for `positions`.
        """
        tokens = _checked_tokens(tokens)
        shares = self.positions(prefix, like=like)
        if shares.dim() != 1:
            raise ValueError(
                f"html shows a text, but the positions have the shape {list(shares.shape)}: "
                "draw positions() as an image"
            )
        if len(tokens) != len(shares):
            raise ValueError(
                f"tokens must hold a string for each of the {len(shares)} positions, but holds "
                f"{len(tokens)}: include any special tokens and padding that the model saw"
            )
        return coloured(tokens, shares.tolist())

    def __repr__(self) -> str:
        shapes = {
            self._groups[name]: each.shape for name, each in self.layers.items() if each.dim()
        }
        positions = [tuple(shape) for shape in shapes.values()]
        count = len(self.layers)
        return f"<Explanation: score {self.score:.4g}, {count} layers, positions {positions}>"

    def _under(self, prefix: str) -> list[str]:
        """The layers that have positions."""
        if not isinstance(prefix, str):
            raise TypeError(f"a prefix must be a string, but is {type(prefix).__name__}")
        names = [name for name in self.layers if prefix.rstrip(".") in _prefixes_of(name)]
        if not names:
            choices = _listed(_prefixes_of(name)[:2][-1] for name in self.layers)
            raise ValueError(f"no layer lies under {prefix!r}: the names start with {choices}")
        names = [name for name in names if self.layers[name].dim()]
        if not names:
            where = f" under {prefix!r}" if prefix else ""
            raise ValueError(f"no layer{where} has positions: see .layers for each one's share")
        return names

    def _with_same_positions(self, prefix: str) -> list[str]:
        names = self._under(prefix)
        if len({self._groups[name] for name in names}) > 1:
            where = f" under {prefix!r}" if prefix else ""
            raise ValueError(
                f"the layers{where} saw different positions, so their shares cannot be added. "
                f"Choose a prefix:\n{self._choices(names)}\n"
                "Pass it as like= to add up all layers that saw the same positions"
            )
        return names

    def _choices(self, names: list[str]) -> str:
        """A line for each set of positions, with the shortest prefixes that give only those."""
        groups_under: dict[str, set[int]] = {}
        for name in names:
            for prefix in _prefixes_of(name):
                groups_under.setdefault(prefix, set()).add(self._groups[name])
        choices: dict[int, list[str]] = {}
        shapes = {}
        for name in names:
            group = self._groups[name]
            shapes[group] = tuple(self.layers[name].shape)
            # A module that has both parameters and children may have no such prefix.
            pure = [each for each in _prefixes_of(name) if len(groups_under[each]) == 1]
            choices.setdefault(group, []).extend(pure[:1])
        lines = []
        for group, prefixes in choices.items():
            prefixes.sort(key=lambda prefix: prefix.count("."))
            lines.append(f"  {shapes[group]}: {_listed(prefixes) or 'see .layers'}")
        return "\n".join(lines)


def _prefixes_of(name: str) -> list[str]:
    """From "" to the name itself."""
    ends = [place for place, character in enumerate(name) if character in (".", CALL_MARK)]
    return ["", *(name[:end] for end in ends if end), name]


def _listed(prefixes: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(prefixes))
    text = ", ".join(map(repr, distinct[:MAX_LISTED]))
    if len(distinct) > MAX_LISTED:
        text += f" and {len(distinct) - MAX_LISTED} more"
    return text


def _checked_tokens(tokens: Sequence[str]) -> list[str]:
    if isinstance(tokens, str) or not isinstance(tokens, Iterable):
        raise TypeError(f"tokens must be a list of strings, but is {type(tokens).__name__}")
    tokens = list(tokens)
    for token in tokens:
        if not isinstance(token, str):
            raise TypeError(
                f"tokens must be a list of strings, but holds {type(token).__name__}: for ids, "
                "pass [tokenizer.decode(each) for each in ids]"
            )
    return tokens
