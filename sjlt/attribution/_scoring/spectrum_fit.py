"""Finds H's leading directions from a stream of rows, in one pass and fixed memory."""

import math

import torch
from torch import Tensor

from sjlt.attribution._scoring.spectrum import Spectra, Spectrum
from sjlt.attribution._store.pieces import Piece
from sjlt.attribution._store.products import numbers_at_once, one_if_zero
from sjlt.attribution._store.tables import Table, by_layer, values_of

DIRECTIONS = 1024  # unless the user chooses
MAX_WHOLE_K = 4096  # up to which all of H is summed, as that is exact and quicker
MIN_NEW_ROWS = 512  # between two decompositions
NEGLIGIBLE = 1e-12  # an eigenvalue below this share of the largest is rounding noise
# Directions with more numbers than this are kept in float16, scaled to use its whole range.
MAX_FLOAT32_NUMBERS = 2**24
HALF_SCALE = 2.0**15
# Compact ones go on to 8 bits if they have less than this share of H. The error in a stronger one
# would leak too much of it into the scores.
MAX_FLOAT8_SHARE = 2.0**-8
FLOAT8_SCALE = 2.0**8
KEYS_PER_DIRECTION = 16  # a smaller row has little say in any direction


class SpectraFit:
    """A row that is not finite in some layer counts in none."""

    def __init__(
        self, widths: dict[str, int], directions: int, device: torch.device, rows: float = math.inf
    ) -> None:
        """`rows` is the most that will be added, if that is known."""
        self.widths = widths
        self.count = 0
        self._directions = directions
        self._device = device
        self._layers: dict[str, _WholeSum | _LeadingSum] = {}
        self._squares: dict[str, Tensor] = {}
        self._largest = {name: _LargestRows(KEYS_PER_DIRECTION * directions) for name in widths}
        with torch.inference_mode(False):
            for name, k in widths.items():
                # So few are all held, which is exact too, and they are quicker to decompose.
                has_few_rows = rows <= min(3 * directions, k // 2)
                is_whole = k <= max(MAX_WHOLE_K, 2 * directions) and not has_few_rows
                layer = _WholeSum(k, device) if is_whole else _LeadingSum(k, directions, device)
                self._layers[name] = layer
                self._squares[name] = torch.zeros((), dtype=torch.float64, device=device)

    @torch.no_grad()
    def add(self, table: Table, rows: Tensor | None = None) -> None:
        for values in values_of(table, self._device, rows):
            is_finite = values.sum(1).isfinite()
            finite = values if is_finite.all() else values[is_finite]
            self.count += len(finite)
            for name, layer in zip(table.widths, by_layer(finite, table), strict=True):
                self._layers[name].add(layer)
                norms = layer.norm(dim=1)
                self._squares[name] += norms.square().sum()
                self._largest[name].add(norms, Piece(layer).keys())

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs. It copies nothing."""
        state = {"count": torch.tensor(self.count, device="cpu")}
        for number, name in enumerate(self.widths):
            state[f"{number}.squares"] = self._squares[name]
            for part in (self._layers[name], self._largest[name]):
                state |= {f"{number}.{key}": tensor for key, tensor in part.state().items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.count = int(state["count"])
        for number, name in enumerate(self.widths):
            prefix = f"{number}."
            of_layer = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
            self._squares[name].copy_(of_layer["squares"])
            self._layers[name].restore(of_layer)
            self._largest[name].restore(of_layer, self._device)

    def finish(self, is_compact: bool = False, sources: int | None = None) -> Spectra:
        """Compact directions are rounded more, which only the automatic damping is sure to hide.

        `sources` is the number of different samples, if some gave several rows.
        """
        check_count(self.count)
        sources = min(sources or self.count, self.count)
        with torch.inference_mode(False):
            layers = {name: self._finish_layer(name, is_compact, sources) for name in self.widths}
        return Spectra(layers)

    def _finish_layer(self, name: str, is_compact: bool, sources: int) -> Spectrum:
        # One more than is kept shows whether any is left out.
        values, directions = self._layers.pop(name).leading(self._directions + 1)
        is_cut = len(values) > self._directions
        values = values[: self._directions]
        directions = directions[: self._directions]
        tail = (self._squares[name] - values.sum()).clamp_min(0) * is_cut
        is_large = directions.numel() > MAX_FLOAT32_NUMBERS
        if is_large and is_compact:
            strong = int((values > MAX_FLOAT8_SHARE * self._squares[name]).sum())
            rounded = directions.mul_(FLOAT8_SCALE).half()
            # The kernels take float16, so only the file is smaller.
            rounded[strong:] = rounded[strong:].to(torch.float8_e4m3fn)
        elif is_large and is_cut:
            rounded = directions.mul_(HALF_SCALE).half()
        elif is_cut or is_compact:
            rounded = directions.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        else:  # there is no tail to hide a rounding, which a small damping would magnify
            rounded = directions
        overlaps = _overlaps(rounded)
        means = values / self.count, tail / self.count
        return Spectrum(rounded, overlaps, *means, self._largest[name].keys(), self.count, sources)


class _LargestRows:
    def __init__(self, count: int) -> None:
        self._count = count
        self._norms: list[Tensor] = []
        self._keys: list[Tensor] = []

    def add(self, norms: Tensor, keys: Tensor) -> None:
        all_norms = torch.cat([*self._norms, norms])
        kept, places = all_norms.topk(min(self._count, len(all_norms)), sorted=False)
        self._norms = [kept]
        self._keys = [torch.cat([*self._keys, keys])[places]]

    def keys(self) -> Tensor:
        return self._keys[0].sort().values.cpu()

    def state(self) -> dict[str, Tensor]:
        return {"norms": self._norms[0], "keys": self._keys[0]}

    def restore(self, state: dict[str, Tensor], device: torch.device) -> None:
        self._norms = [state["norms"].to(device, copy=True)]
        self._keys = [state["keys"].to(device, copy=True)]


class _WholeSum:
    """The sum of g gᵀ, as its k × k entries."""

    def __init__(self, k: int, device: torch.device) -> None:
        self._total = torch.zeros(k, k, dtype=torch.float64, device=device)

    def add(self, rows: Tensor) -> None:
        self._total.addmm_(rows.T, rows)

    def state(self) -> dict[str, Tensor]:
        return {"total": self._total}

    def restore(self, state: dict[str, Tensor]) -> None:
        self._total.copy_(state["total"])

    def leading(self, count: int) -> tuple[Tensor, Tensor]:
        values, vectors = _leading_pairs(self._total, count)
        return values, vectors.T.contiguous()


class _LeadingSum:
    """The sum of g gᵀ, as rows with about the same sum. When they fill up, the weakest part goes.

    The first rows are the directions so far. Each row has a length near 1, and its scale is kept
    apart, so that float32 holds rows of any size. All products are in float64.
    """

    def __init__(self, k: int, directions: int, device: torch.device) -> None:
        # Spare directions give one that is weak at first the time to rise.
        self._kept = directions + directions // 2 + 1
        capacity = self._kept + max(self._kept, MIN_NEW_ROWS)
        self._units = torch.empty(capacity, k, dtype=torch.float32, device=device)
        self._scales = torch.empty(capacity, dtype=torch.float64, device=device)
        self._used = 0

    def add(self, rows: Tensor) -> None:
        while len(rows):
            if self._used == len(self._units):
                self._shrink(*self._decomposition(self._kept))
            taken = rows[: len(self._units) - self._used]
            places = slice(self._used, self._used + len(taken))
            # A power of two rounds nothing.
            self._scales[places] = one_if_zero(taken.norm(dim=1)).log2().round().exp2()
            self._units[places] = taken / self._scales[places, None]
            self._used += len(taken)
            rows = rows[len(taken) :]

    def state(self) -> dict[str, Tensor]:
        return {"units": self._units[: self._used], "scales": self._scales[: self._used]}

    def restore(self, state: dict[str, Tensor]) -> None:
        self._used = len(state["scales"])
        self._units[: self._used] = state["units"]
        self._scales[: self._used] = state["scales"]

    def leading(self, count: int) -> tuple[Tensor, Tensor]:
        """If H has fewer than `count` directions, they come in float64."""
        values, mixture = self._decomposition(count)
        if len(values) == count:
            self._shrink(values, mixture)
            return values, self._units[:count]
        units = self._units[: self._used]
        directions = mixture.new_empty(len(values), units.shape[1])
        start = 0
        for columns in _column_blocks(units):
            directions[:, start : start + columns.shape[1]] = mixture @ columns.double()
            start += columns.shape[1]
        return values, directions

    def _decomposition(self, count: int) -> tuple[Tensor, Tensor]:
        """At most `count` eigenvalues, and the mixture of the rows that gives their directions."""
        scales = self._scales[: self._used]
        overlaps = _overlaps(self._units[: self._used])
        values, vectors = _leading_pairs(overlaps * scales.outer(scales), count)
        return values, (vectors * scales[:, None] / values.sqrt()).T

    def _shrink(self, values: Tensor, mixture: Tensor) -> None:
        for columns in _column_blocks(self._units[: self._used]):
            columns[: len(values)] = mixture @ columns.double()
        self._scales[: len(values)] = values.sqrt()
        self._used = len(values)


def check_count(count: int) -> None:
    if not count:
        raise ValueError(
            "the sketches that H is made from must be finite, but every row holds a NaN or an "
            "infinity"
        )


def _leading_pairs(symmetric: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """At most `count` eigenvalues, falling, and their vectors as columns."""
    values, vectors = torch.linalg.eigh(symmetric)
    significant = int((values > NEGLIGIBLE * values[-1]).sum())
    first = len(values) - min(count, significant)
    return values[first:].flip(0), vectors[:, first:].flip(1)


def _overlaps(rows: Tensor) -> Tensor:
    """rows @ rows.T, in float64."""
    total = rows.new_zeros(len(rows), len(rows), dtype=torch.float64)
    half = len(rows) // 2
    for columns in _column_blocks(rows):
        values = columns.double()
        total[:half, :half].addmm_(values[:half], values[:half].T)
        total[half:].addmm_(values[half:], values.T)
    total[:half, half:] = total[half:, :half].T
    return total


def _column_blocks(rows: Tensor) -> tuple[Tensor, ...]:
    step = max(8, numbers_at_once(rows.device) // max(1, len(rows)))
    return rows.split(step - step % 8, 1)  # type: ignore[no-any-return]
