from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from sjlt._backend.operators import Operators
from sjlt._core.matrix import Matrix
from sjlt._core.tokens import Side
from sjlt._sparse.pattern import Pattern

def sjlt_projection_cuda(
    x: Tensor,
    indices: Tensor,
    signs: Tensor,
    proj_dim: int,
    c: int,
    threads: int,
    fixed_blocks: int,
) -> list[Tensor]: ...
def sjlt_transpose_cuda(
    y: Tensor,
    indices: Tensor,
    signs: Tensor,
    original_dim: int,
    c: int,
    threads: int,
    fixed_blocks: int,
) -> list[Tensor]: ...

_with_cuda: bool

_operators: Operators

def _can_gather_columns(inputs: list[Tensor], columns: Tensor, /) -> bool: ...
def _gather_columns(inputs: list[Tensor], columns: Tensor, /) -> Tensor: ...
def _csr_tensor(
    starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...], /
) -> Tensor: ...
def _can_project_factored(
    matrix: Matrix,
    left: Tensor,
    left_mask: Tensor,
    right: Tensor,
    right_mask: Tensor,
    counted: Tensor | None,
    /,
) -> bool: ...
def _project_factored(
    matrix: Matrix,
    left: Tensor,
    left_mask: Tensor,
    right: Tensor,
    right_mask: Tensor,
    appended: float,
    counted: Tensor | None,
    /,
) -> Tensor: ...

class _SketchSum:
    def __init__(self, max_bytes: int, is_simple: bool) -> None: ...
    def add(self, sketches: Tensor, factor: float, /) -> None: ...
    def add_projection(self, matrix: Matrix, values: Tensor, factor: float, /) -> None: ...
    def add_outer(
        self,
        matrix: Matrix,
        rows: Tensor,
        columns: Tensor,
        factor: float,
        sides: tuple[Side, Side] | None,
        /,
    ) -> None: ...
    def add_convolved(self, matrix: Matrix, convolved: Any, factor: float, /) -> None: ...
    def flush(self) -> None: ...
    def result(self) -> Tensor | None: ...

def _read_parts(
    convolved: Any,
    of_product: Callable[[int, Tensor, Tensor], None],
    of_formed: Callable[[int, Tensor], None],
    /,
) -> None: ...
def _shrunk(tokens: Tensor, side: Side, /) -> Tensor: ...
def _finished(tokens: Tensor, side: Side, /) -> Tensor: ...
def _feature_sums(terms: Tensor, factors: Tensor | None, by_channel: bool, /) -> Tensor: ...
def _both_feature_sums(
    terms: Tensor,
    factors: Tensor,
    by_channel: bool,
    statistics: tuple[Tensor, Tensor, float] | None,
    /,
) -> tuple[Tensor, Tensor]: ...
def _add_unformed(
    out: Tensor, matrix: Matrix, rows: Tensor, columns: Tensor, factor: float, /
) -> None: ...
def _block_sums(tensors: list[Tensor], multipliers: Tensor, /) -> Tensor: ...
def _round_rows(values: Tensor, steps: Tensor, bits: int, /) -> tuple[Tensor, Tensor]: ...
def _are_plain_pieces(pieces: list[Any], /) -> bool: ...
def _prefers_lines(
    samples: int, entries: int, k: int, c: int, to_csr: bool, on_cuda: bool, /
) -> bool: ...
def _project_lines(
    pattern: Pattern, values: Tensor, matrix: Matrix, unrounded: bool, check: bool, /
) -> Tensor: ...
def _project_lines_to_csr(
    pattern: Pattern, values: Tensor, matrix: Matrix, unrounded: bool, /
) -> tuple[Tensor, Tensor, Tensor]: ...
def _project_to_csr_on_cpu(
    pattern: Pattern,
    values: Tensor,
    matrix: Matrix,
    unrounded: bool,
    samples_are_lines: bool,
    samples_first: bool,
    /,
) -> tuple[Tensor, Tensor, Tensor]: ...
def _scatter_entries(
    pattern: Pattern,
    values: Tensor,
    matrix: Matrix,
    samples_are_lines: bool,
    samples_first: bool,
    check: bool,
    /,
) -> Tensor: ...
def _sample_product(pattern: Pattern, a: Tensor, b: Tensor, check: bool, /) -> Tensor: ...
def _sample_to_csr(pattern: Pattern, a: Tensor, b: Tensor, /) -> Tensor: ...
def _to_digits(
    queries: Tensor,
    units: Tensor,
    digit_count: int,
    bits: int,
    skipped_bytes: int,
    row_bytes: int,
    /,
) -> tuple[Tensor, Tensor]: ...
def _add_code_products(codes: Tensor, digits: Tensor, out: Tensor, /) -> None: ...
def _packed_products(
    rows: Tensor, digits: Tensor, starts: Tensor, factors: Tensor, in_basis: Tensor, /
) -> tuple[Tensor, Tensor]: ...
def _top_places(scores: Tensor, top: int, /) -> Tensor: ...
def _float_products(rows: Tensor, queries: Tensor, /) -> Tensor: ...
def _read_cells(
    file: int,
    cell_bytes: int,
    cells_start: int,
    checksums_start: int | None,
    numbers: NDArray[Any],
    out: memoryview,
    /,
) -> bool: ...
def _checksums_of_parts(array: NDArray[Any], count: int, /) -> list[int]: ...
def _set_own_threads(count: int, /) -> int: ...
def _has_marked_tensor(
    args: tuple[Any, ...], kwargs: dict[str, Any], ids: dict[int, Any], attribute: str, /
) -> bool: ...
def _plans(
    x: Tensor,
    size: int,
    dim: int,
    c: int,
    offset: int,
    transposed: bool,
    tables: bool,
    limits: Sequence[int],
    pieces: int,
    float64_slowdown: int = ...,
    /,
) -> list[dict[str, Any]]: ...
def _uses_panels(
    lines: int, length: int, entries: int, inner: int, limits: Sequence[int], /
) -> bool: ...
def _gpu_limits() -> list[int]: ...
def _pretend_gpu_limits(limits: Sequence[int], /) -> None: ...
def _force_plan(index: int, /) -> None: ...
def _instruction_sets() -> list[str]: ...
def _use_instruction_set(name: str, /) -> None: ...
