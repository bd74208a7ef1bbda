"""H, the mean of g gᵀ over some sketches g, for each layer. A query q becomes q (H + λI)⁻¹."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sjlt.attribution._store.tables import InMemory, Table, by_layer, row_count, values_of

MAX_EXACT = 2**14  # of k or the rows, whichever is less
NUMBERS_PER_PASS = 2**26  # of H, or of rows, that one pass over the sketches holds
# Beyond MAX_EXACT, H keeps its leading directions, which are found on rows spread over the table.
MAX_RANK = 1024
MAX_RANK_NUMBERS = 2**28  # in all the directions
MAX_FITTED_ROWS = 2**16
FITTED_RUN = 32  # consecutive rows
POWER_ITERATIONS = 2
# The automatic λ, in multiples of the mean and of the typical eigenvalue. Both leave out the
# eigenvalues that must be zero because there are fewer rows than k.
DAMPING_IN_MEANS = 0.3
DAMPING_IN_TYPICAL_VALUES = 8.0
SMALLEST_SHARE = 0.01  # of the mean. It keeps eigenvalues of zero from ruling the typical one.

Solver = Callable[[Tensor], Tensor]


class Curvature:
    """One layer's H, held as its k × k entries."""

    def __init__(self, moments: Tensor, count: int, k: int) -> None:
        self._moments = moments
        self._count = count  # of the rows
        self._k = k
        self._factors: dict[float | None, tuple[Tensor, Tensor]] = {}  # for the latest damping

    def cpu(self) -> "Curvature":
        self._moments = self._moments.cpu()
        return self

    def solver(self, damping: float | None, device: torch.device) -> Solver:
        factor, _ = self._factor(damping, device)
        return lambda queries: torch.cholesky_solve(queries.T, factor).T

    def _factor(self, damping: float | None, device: torch.device) -> tuple[Tensor, Tensor]:
        """The Cholesky factor of the damped moments, and λ."""
        if damping in self._factors:
            factor, shift = self._factors[damping]
            return factor.to(device), shift.to(device)
        moments = self._moments.to(device)

        def cholesky(shift: Tensor) -> Tensor:
            damped = moments.clone()
            damped.diagonal().add_(shift)
            return torch.linalg.cholesky(damped)  # type: ignore[no-any-return]

        def mean_log(shift: Tensor) -> Tensor:
            return 2 * cholesky(shift).diagonal().log().mean()

        shift = self._shift(damping, moments.trace(), mean_log)
        factor = cholesky(shift)
        self._factors = {damping: (factor.to(self._moments.device), shift)}
        return factor, shift

    def _shift(
        self, damping: float | None, trace: Tensor, mean_log: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """λ. `mean_log` takes a shift, and gives the mean logarithm of the shifted eigenvalues."""
        trace = trace.where(trace > 0, 1)
        if damping is not None:
            return damping * trace / self._k
        rank = min(self._count, self._k)
        mean = trace / rank
        # The geometric mean is about the median, and takes no eigenvalues to compute.
        shifted = mean_log(SMALLEST_SHARE * mean).exp()
        typical = (shifted - SMALLEST_SHARE * mean).maximum(1e-9 * mean)
        # If most eigenvalues are about zero, the mean understates the ones that matter.
        base = DAMPING_IN_MEANS * mean * shifted / typical
        # The small eigenvalues are mostly noise if there are about as many rows as k.
        return base + DAMPING_IN_TYPICAL_VALUES * typical * rank / max(self._count, self._k)


class _GramCurvature(Curvature):
    """With fewer rows than k, it holds their inner products, and reads them again to solve."""

    def __init__(self, table: Table, rows: Tensor | None, device: torch.device) -> None:
        (k,) = table.widths.values()
        count = row_count(table, rows)
        self._table = table
        self._rows = rows
        numbers = torch.arange(count, device="cpu") if rows is None else rows
        products = torch.zeros(count, count, dtype=torch.float64, device=device)
        step = max(1, 2 * NUMBERS_PER_PASS // k)
        for first in range(0, count, step):
            held = torch.cat([*values_of(table, device, numbers[first : first + step])])
            last = first + len(held)
            products[first:last, first:last] = held @ held.T
            if last < count:
                later_pieces = values_of(table, device, numbers[last:])
                later = torch.cat([piece @ held.T for piece in later_pieces])
                products[last:, first:last] = later
                products[first:last, last:] = later.T
        super().__init__(products / count, count, k)

    def cpu(self) -> Curvature:
        if isinstance(self._table, InMemory) and self._rows is None:  # our own copy
            self._table = InMemory("train", self._table.like.cpu())
        return super().cpu()

    def solver(self, damping: float | None, device: torch.device) -> Solver:
        factor, shift = self._factor(damping, device)

        def solve(queries: Tensor) -> Tensor:
            """By the Woodbury identity."""
            products = [piece @ queries.T for piece in values_of(self._table, device, self._rows)]
            weights = torch.cholesky_solve(torch.cat(products), factor) / self._count
            for piece in values_of(self._table, device, self._rows):
                queries = queries - weights[: len(piece)].T @ piece
                weights = weights[len(piece) :]
            return queries / shift

        return solve


class _LowRankCurvature(Curvature):
    """H's leading directions, with the other eigenvalues replaced by their mean.

    It is fitted to a sample of the rows, so its cost does not grow with their number.
    """

    def __init__(self, table: Table, device: torch.device) -> None:
        if table.like.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"influence has no gradient if both k and the rows of H exceed {MAX_EXACT:,}: "
                "detach the sketches"
            )
        (k,) = table.widths.values()
        sampled = _sampled_rows(table.samples)
        norms = torch.cat([piece.norm(dim=1) for piece in values_of(table, device, sampled)]).cpu()
        is_finite = norms.isfinite()
        rows = sampled[is_finite]
        _check_count(len(rows))
        trace = norms[is_finite].square().mean()
        rank = max(1, min(MAX_RANK, MAX_RANK_NUMBERS // k, len(rows) // 2, k // 2))
        # Scale the rows to a total norm of 1, so that float32 can hold their products.
        squared_norm = float(trace * len(rows)) or 1.0
        scale = squared_norm**-0.5

        def pieces() -> Iterator[Tensor]:
            return ((piece * scale).float() for piece in values_of(table, device, rows))

        generator = torch.Generator().manual_seed(0)
        weights = torch.randn(len(rows), rank, generator=generator, device="cpu").float().to(device)
        with torch.autocast(device.type, enabled=False):
            for _ in range(POWER_ITERATIONS + 1):
                basis = weights.new_zeros(k, rank)
                for piece in pieces():
                    basis.addmm_(piece.T, weights[: len(piece)])
                    weights = weights[len(piece) :]
                basis = torch.linalg.qr(basis).Q
                weights = torch.cat([piece @ basis for piece in pieces()])
        self._basis = basis
        self._trace = trace
        weights = weights.double()
        finite_count = round(table.samples * len(rows) / len(sampled))  # an estimate
        super().__init__(weights.T @ weights * trace.item(), finite_count, k)

    def cpu(self) -> Curvature:
        self._basis = self._basis.cpu()
        return super().cpu()

    def solver(self, damping: float | None, device: torch.device) -> Solver:
        values, vectors = torch.linalg.eigh(self._moments.to(device))
        values = values.clamp_min(0)
        trace = self._trace.to(device)
        tail_sum = (trace - values.sum()).clamp_min(0)
        tail_count = min(self._count, self._k) - len(values)
        all_values = torch.cat([values, (tail_sum / tail_count).expand(tail_count)])

        def mean_log(shift: Tensor) -> Tensor:
            return (all_values + shift).log().mean()

        shift = self._shift(damping, trace, mean_log)
        # (H + λI)⁻¹ is `outside` times the identity, plus `inside` within the span of the basis.
        outside = 1 / (tail_sum / (self._k - len(values)) + shift)
        inside = vectors * (1 / (values + shift) - outside) @ vectors.T
        step = max(1, NUMBERS_PER_PASS // 4 // len(values))
        parts = self._basis.to(device).split(step)

        def solve(queries: Tensor) -> Tensor:
            pairs = zip(queries.split(step, 1), parts, strict=True)
            weights = sum(columns @ part.double() for columns, part in pairs) @ inside
            result = torch.cat([weights @ part.double().T for part in parts], 1)
            return result.addcmul_(queries, outside)

        return solve


def _sampled_rows(samples: int) -> Tensor:
    """At most `MAX_FITTED_ROWS`, in evenly spaced runs."""
    runs = MAX_FITTED_ROWS // FITTED_RUN
    starts = torch.arange(runs, device="cpu") * max(samples, MAX_FITTED_ROWS) // runs
    rows = (starts[:, None] + torch.arange(FITTED_RUN, device="cpu")).flatten()
    return rows[rows < samples]


def numbers_in_curvatures(table: Table) -> list[int]:
    return [k * min(k, table.samples) for k in table.widths.values()]


def fit(table: Table, device: torch.device) -> Iterator[Curvature]:
    """In the order of the layers. A sample that is not finite in some layer counts in none."""
    layers = list(table.widths)
    sizes = numbers_in_curvatures(table)
    at_once = max(1, NUMBERS_PER_PASS // max(1, *sizes))
    rows = _finite_rows(table, device) if len(layers) > at_once else None
    for first in range(0, len(layers), at_once):
        part = table.part(layers[first : first + at_once])
        k = max(part.widths.values())
        if min(k, table.samples) > MAX_EXACT:
            yield _LowRankCurvature(part, device)
        elif table.samples < k and sizes[first] > NUMBERS_PER_PASS:
            finite_rows = _finite_rows(part, device) if rows is None else rows
            yield _GramCurvature(part, finite_rows, device)
        else:
            yield from _fit_in_one_pass(part, device, rows)


def _finite_rows(table: Table, device: torch.device) -> Tensor:
    sums = torch.cat([piece.sum(1) for piece in values_of(table, device)])
    rows = sums.isfinite().nonzero()[:, 0].cpu()
    _check_count(len(rows))
    return rows


def _fit_in_one_pass(
    table: Table, device: torch.device, rows: Tensor | None
) -> Iterator[Curvature]:
    samples = row_count(table, rows)
    widths = table.widths.values()
    # GᵀG, or the sketches G themselves if they are smaller.
    totals = [torch.zeros(min(samples, k), k, dtype=torch.float64, device=device) for k in widths]
    finite_by_piece = []
    start = 0
    for piece in values_of(table, device, rows):
        is_finite = piece.sum(1).isfinite()
        finite_by_piece.append(is_finite)
        for layer, total in zip(by_layer(piece, table), totals, strict=True):
            masked = layer.where(is_finite[:, None], 0)
            if samples < masked.shape[1]:
                total[start : start + len(piece)] = masked
            else:
                total.addmm_(masked.T, masked)
            del masked  # before the next one is made
        start += len(piece)
    is_finite = torch.cat(finite_by_piece)
    count = int(is_finite.sum())
    _check_count(count)
    for total, k in zip(totals, widths, strict=True):
        if samples < k:
            kept = total if count == samples else total[is_finite]
            yield _GramCurvature(InMemory("train", kept), None, device)
        else:
            yield Curvature(total.div_(count), count, k)


def _check_count(count: int) -> None:
    if not count:
        raise ValueError(
            "the sketches that H is made from must be finite, but every row holds a NaN or an "
            "infinity"
        )
