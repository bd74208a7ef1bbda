"""H, the mean of g gᵀ over some sketches g, for each layer. A query q becomes q (H + λI)⁻¹."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sjlt.attribution._store.tables import InMemory, Table, by_layer, values_of

MAX_EXACT = 2**14  # of k or the rows, whichever is less
NUMBERS_PER_PASS = 2**26  # of H, or of rows, that one pass over the sketches holds
# Beyond that, H keeps its leading directions, which are found on rows spread over the table.
MAX_RANK, MAX_RANK_NUMBERS, MAX_FITTED_ROWS, FITTED_RUN = 1024, 2**28, 2**16, 32
POWER_ITERATIONS = 2
# The automatic λ, in means and in typical values of the eigenvalues that H's shape allows.
DAMPING_IN_MEANS, DAMPING_IN_TYPICAL_VALUES = 0.3, 8.0
SMALLEST_SHARE = 0.01  # of the mean. It keeps eigenvalues of zero from ruling the typical one.

Solver = Callable[[Tensor], Tensor]


class Curvature:
    """One layer's H, held as its k × k entries."""

    def __init__(self, moments: Tensor, count: int, k: int) -> None:
        self._moments, self._count, self._k = moments, count, k
        self._factors: dict[float | None, tuple[Tensor, Tensor]] = {}  # for the latest damping

    def cpu(self) -> "Curvature":
        self._moments = self._moments.cpu()
        return self

    def solver(self, damping: float | None, device: torch.device) -> Solver:
        factor, _ = self._factor(damping, device)
        return lambda queries: torch.cholesky_solve(queries.T, factor).T

    def _factor(self, damping: float | None, device: torch.device) -> tuple[Tensor, Tensor]:
        """The Cholesky factor of the damped moments, and λ."""
        if damping not in self._factors:
            moments = self._moments.to(device)

            def factor(shift: Tensor) -> Tensor:
                damped = moments.clone()
                damped.diagonal().add_(shift)
                return torch.linalg.cholesky(damped)  # type: ignore[no-any-return]

            def mean_log(shift: Tensor) -> Tensor:
                return 2 * factor(shift).diagonal().log().mean()

            shift = self._shift(damping, moments.trace(), mean_log)
            found = factor(shift)
            self._factors = {damping: (found.to(self._moments.device), shift)}
            return found, shift
        found, shift = self._factors[damping]
        return found.to(device), shift.to(device)

    def _shift(
        self, damping: float | None, trace: Tensor, mean_log: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """λ. `mean_log` takes a shift, and gives the mean logarithm of the shifted eigenvalues."""
        trace, rank = trace.where(trace > 0, 1), min(self._count, self._k)
        if damping is not None:
            return damping * trace / self._k
        # The geometric mean is about the median, and takes no eigenvalues to compute.
        mean = trace / rank
        shifted = mean_log(SMALLEST_SHARE * mean).exp()
        typical = (shifted - SMALLEST_SHARE * mean).maximum(1e-9 * mean)
        # If most eigenvalues are about zero, the mean understates the ones that matter.
        base = DAMPING_IN_MEANS * mean * shifted / typical
        # The small eigenvalues are mostly noise if there are about as many rows as k.
        return base + DAMPING_IN_TYPICAL_VALUES * typical * rank / max(self._count, self._k)


class _OfFewRows(Curvature):
    """With fewer rows than k, it holds their inner products, and reads them again to solve."""

    def __init__(self, table: Table, rows: Tensor | None, device: torch.device) -> None:
        (k,), count = table.widths.values(), table.samples if rows is None else len(rows)
        self._table, self._rows = table, rows
        numbers = torch.arange(count, device="cpu") if rows is None else rows
        products = torch.zeros(count, count, dtype=torch.float64, device=device)
        step = max(1, 2 * NUMBERS_PER_PASS // k)
        for first in range(0, count, step):
            held = torch.cat([*values_of(table, device, numbers[first : first + step])])
            last = first + len(held)
            products[first:last, first:last] = held @ held.T
            if last < count:
                later = torch.cat([x @ held.T for x in values_of(table, device, numbers[last:])])
                products[last:, first:last], products[first:last, last:] = later, later.T
        super().__init__(products / count, count, k)

    def cpu(self) -> Curvature:
        if isinstance(self._table, InMemory) and self._rows is None:  # our own copy
            self._table = InMemory("train", self._table.like.cpu())
        return super().cpu()

    def solver(self, damping: float | None, device: torch.device) -> Solver:
        factor, shift = self._factor(damping, device)

        def solve(queries: Tensor) -> Tensor:
            """By the Woodbury identity."""
            products = [each @ queries.T for each in values_of(self._table, device, self._rows)]
            weights = torch.cholesky_solve(torch.cat(products), factor) / self._count
            for each in values_of(self._table, device, self._rows):
                queries, weights = queries - weights[: len(each)].T @ each, weights[len(each) :]
            return queries / shift

        return solve


class _OfLeadingDirections(Curvature):
    """The other eigenvalues are replaced by their mean. Its cost does not follow the rows."""

    def __init__(self, table: Table, device: torch.device) -> None:
        if table.like.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"influence has no gradient if both k and the rows of H exceed {MAX_EXACT:,}: "
                "detach the sketches"
            )
        (k,), runs = table.widths.values(), MAX_FITTED_ROWS // FITTED_RUN
        starts = torch.arange(runs, device="cpu") * max(table.samples, MAX_FITTED_ROWS) // runs
        rows = (starts[:, None] + torch.arange(FITTED_RUN, device="cpu")).flatten()
        rows = rows[rows < table.samples]
        norms = torch.cat([each.norm(dim=1) for each in values_of(table, device, rows)]).cpu()
        rows, trace = rows[norms.isfinite()], norms[norms.isfinite()].square().mean()
        _check_count(len(rows))
        rank = max(1, min(MAX_RANK, MAX_RANK_NUMBERS // k, len(rows) // 2, k // 2))
        scale = float(trace * len(rows) or 1) ** -0.5

        def pieces() -> Iterator[Tensor]:
            return ((each * scale).float() for each in values_of(table, device, rows))

        generator = torch.Generator().manual_seed(0)
        weights = torch.randn(len(rows), rank, generator=generator, device="cpu").float().to(device)
        with torch.autocast(device.type, enabled=False):
            for _ in range(POWER_ITERATIONS + 1):
                basis = weights.new_zeros(k, rank)
                for each in pieces():
                    basis.addmm_(each.T, weights[: len(each)])
                    weights = weights[len(each) :]
                basis = torch.linalg.qr(basis).Q
                weights = torch.cat([each @ basis for each in pieces()])
        self._basis, self._trace, weights = basis, trace, weights.double()
        count = round(table.samples * len(rows) / len(norms))
        super().__init__(weights.T @ weights * trace.item(), count, k)

    def cpu(self) -> Curvature:
        self._basis = self._basis.cpu()
        return super().cpu()

    def solver(self, damping: float | None, device: torch.device) -> Solver:
        values, vectors = torch.linalg.eigh(self._moments.to(device))
        values, trace = values.clamp_min(0), self._trace.to(device)
        rank, rest = min(self._count, self._k), (trace - values.sum()).clamp_min(0)
        all_values = torch.cat([values, (rest / (rank - len(values))).expand(rank - len(values))])
        shift = self._shift(damping, trace, lambda own: (all_values + own).log().mean())
        outside = 1 / (rest / (self._k - len(values)) + shift)
        inside = vectors * (1 / (values + shift) - outside) @ vectors.T
        step = max(1, NUMBERS_PER_PASS // 4 // len(values))
        parts = self._basis.to(device).split(step)

        def solve(queries: Tensor) -> Tensor:
            pairs = zip(queries.split(step, 1), parts, strict=True)
            weights = sum(own @ part.double() for own, part in pairs) @ inside
            result = torch.cat([weights @ part.double().T for part in parts], 1)
            return result.addcmul_(queries, outside)

        return solve


def numbers_in_curvatures(table: Table) -> list[int]:
    return [k * min(k, table.samples) for k in table.widths.values()]


def fit(table: Table, device: torch.device) -> Iterator[Curvature]:
    """In the order of the layers. A sample that is not finite in some layer counts in none."""
    layers, sizes = list(table.widths), numbers_in_curvatures(table)
    at_once = max(1, NUMBERS_PER_PASS // max(1, *sizes))
    rows = _finite_rows(table, device) if len(layers) > at_once else None
    for first in range(0, len(layers), at_once):
        part = table.part(layers[first : first + at_once])
        k = max(part.widths.values())
        if min(k, table.samples) > MAX_EXACT:
            yield _OfLeadingDirections(part, device)
        elif table.samples < k and sizes[first] > NUMBERS_PER_PASS:
            yield _OfFewRows(part, _finite_rows(part, device) if rows is None else rows, device)
        else:
            yield from _fit_in_one_pass(part, device, rows)


def _finite_rows(table: Table, device: torch.device) -> Tensor:
    sums = torch.cat([each.sum(1) for each in values_of(table, device)])
    rows = sums.isfinite().nonzero()[:, 0].cpu()
    _check_count(len(rows))
    return rows


def _fit_in_one_pass(
    table: Table, device: torch.device, rows: Tensor | None
) -> Iterator[Curvature]:
    samples, widths = table.samples if rows is None else len(rows), table.widths.values()
    # GᵀG, or the sketches G themselves if they are smaller.
    totals = [torch.zeros(min(samples, k), k, dtype=torch.float64, device=device) for k in widths]
    places, are_finite = slice(0), []
    for piece in values_of(table, device, rows):
        places = slice(places.stop, places.stop + len(piece))
        are_finite.append(piece.sum(1).isfinite())
        for layer, total in zip(by_layer(piece, table), totals, strict=True):
            own = layer.where(are_finite[-1][:, None], 0)
            if samples < own.shape[1]:
                total[places] = own
            else:
                total.addmm_(own.T, own)
            del own
    is_finite = torch.cat(are_finite)
    _check_count(count := int(is_finite.sum()))
    for total, k in zip(totals, widths, strict=True):
        if samples < k:
            kept = total if count == samples else total[is_finite]
            yield _OfFewRows(InMemory("train", kept), None, device)
        else:
            yield Curvature(total.div_(count), count, k)


def _check_count(count: int) -> None:
    if not count:
        raise ValueError(
            "the sketches that H is made from must be finite, but every row holds a NaN or an "
            "infinity"
        )
