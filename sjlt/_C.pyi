from typing import Any

from torch import Tensor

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

def _project(
    x: Tensor,
    size: int,
    dim: int,
    c: int,
    seed: int,
    spec: Tensor | None,
    offset: int,
    unrounded: bool,
    /,
) -> Tensor: ...

_transpose = _project

def _project_tables(
    x: Tensor, size: int, dim: int, indices: Tensor, signs: Tensor, /
) -> Tensor: ...

_transpose_tables = _project_tables

def _plans(
    x: Tensor,
    size: int,
    dim: int,
    c: int,
    offset: int,
    transposed: bool,
    tables: bool,
    limits: tuple[int, int, int, int],
    /,
) -> list[dict[str, Any]]: ...
def _force_plan(index: int, /) -> None: ...
def _instruction_sets() -> list[str]: ...
def _use_instruction_set(name: str, /) -> None: ...
