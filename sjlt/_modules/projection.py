"""The projection as a torch.nn.Module, seeded or with tables."""

from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._core.matrix import Matrix
from sjlt._inputs import readers
from sjlt._inputs.lists import TensorList
from sjlt._modules import state, torch_private
from sjlt._modules.state import SEED_TENSOR, TABLES

Device = torch.device | str | int


class SJLTProjection(torch.nn.Module):
    """Multiplies by a random matrix S, (proj_dim, original_dim), with c entries ±1/√c per column.

    S follows from a seed, and takes no memory. Reading or writing `rand_indices` or `rand_signs`
    writes it out as those two tables, which define it from then on.

    Args:
        original_dim: d, the size of the input.
        proj_dim: k, the size of the output.
        c: entries per column, from 1 to `proj_dim`.
        threads, fixed_blocks: kept from the 0.1 interface. They have no effect.
        device: where to compute; by default CUDA if there is a GPU, else the CPU.
        seed: by default drawn from PyTorch's global generator.
    """

    # Pickles store this name, so they outlive any move of the class.
    __module__ = "sjlt"

    sizes_and_seed: Tensor
    rand_indices: Tensor
    rand_signs: Tensor

    def __init__(
        self,
        original_dim: SupportsIndex,
        proj_dim: SupportsIndex,
        c: SupportsIndex = 1,
        threads: SupportsIndex = 1024,
        fixed_blocks: SupportsIndex = 84,
        device: Device | None = None,
        *,
        seed: SupportsIndex | None = None,
    ) -> None:
        super().__init__()
        self.original_dim, self.proj_dim, self.c = _checks.matrix_sizes(original_dim, proj_dim, c)
        # Rounded to whole warps, as 0.1 does.
        self.threads = max(32, _checks.integer("threads", threads) // 32 * 32)
        self.fixed_blocks = _checks.in_range("fixed_blocks", fixed_blocks, 1)
        self.normalization_factor: float = self.c**-0.5
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        # Read only while the seed tensor is a meta tensor, which holds no values.
        self._meta_seed = _checks.given_or_drawn_seed(seed)
        self.register_buffer(
            SEED_TENSOR,
            state.make_seed_tensor(self._sizes(), self._meta_seed, torch.device(device)),
        )

    @classmethod
    def from_tables(
        cls, rand_indices: Tensor, rand_signs: Tensor, proj_dim: SupportsIndex
    ) -> "SJLTProjection":
        """Makes a module from copies of two (d, c) tables, on the device of `rand_indices`."""
        if not isinstance(rand_indices, Tensor):
            kind = type(rand_indices).__name__
            raise TypeError(f"rand_indices must be a torch.Tensor, but is {kind}")
        if rand_indices.dim() != 2:
            shape = list(rand_indices.shape)
            raise ValueError(f"rand_indices must have shape [d, c], but has {shape}")
        d, c = rand_indices.shape
        module = cls(d, proj_dim, c, device=rand_indices.device, seed=0)
        tables = {"rand_indices": rand_indices, "rand_signs": rand_signs}
        state.check_saved(tables, (d, module.proj_dim, c))
        for name, table in tables.items():
            getattr(module, name).copy_(table.detach())
        return module

    def forward(
        self, x: Tensor | TensorList, dim: SupportsIndex = -1, *, layout: torch.layout | None = None
    ) -> Tensor:
        """Computes S x along `dim`: by default (..., original_dim) to (..., proj_dim).

        It takes every kind of `x` and `layout` that `sjlt.project` takes.
        """
        matrix = state.matrix_in(self._buffers, self.proj_dim, self.c)
        if layout is None and _checks.is_plain_dense(x):  # a small call has no time to spare
            dim = _checks.axis_of_width("x", x, dim, "original_dim", self.original_dim)
            return matrix.project(x, dim, False)
        source = readers.read(x, dim, layout)
        _checks.input_width(source.width, "original_dim", self.original_dim)
        y = source.project(matrix, False)
        return y if y.dtype == source.dtype else y.to(source.dtype)

    def transpose(self, y: Tensor, dim: SupportsIndex = -1) -> Tensor:
        """Computes Sᵀ y along `dim`: by default (batch, ..., proj_dim) to (..., original_dim)."""
        if not (_checks.is_plain_dense(y) and y.dim() >= 2):
            _checks.dense_input("y", y, dim)
            if y.dim() < 2:
                raise ValueError(
                    f"y must have at least 2 dimensions, but has shape {list(y.shape)}: "
                    "pass y[None]"
                )
        dim = _checks.axis_of_width("y", y, dim, "proj_dim", self.proj_dim)
        matrix = state.matrix_in(self._buffers, self.proj_dim, self.c)
        return matrix.transpose(y, self.original_dim, dim)

    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns S as a (proj_dim, original_dim) tensor, in the default dtype unless given one."""
        rows, values = self._entries(dtype)
        dense = values.new_zeros((self.proj_dim, self.original_dim))
        return dense.scatter_add_(0, rows.T, values.T)

    def to_sparse(self, dtype: torch.dtype | None = None) -> Tensor:
        """Returns S as a coalesced COO tensor, in the default dtype unless given one."""
        rows, values = self._entries(dtype)
        columns = torch.arange(self.original_dim, device=rows.device).repeat_interleave(self.c)
        where = torch.stack([rows.flatten(), columns])
        # The rows are known to be in range. Passing this as an argument would still warn.
        with torch.sparse.check_sparse_tensor_invariants(False):
            shape = self.proj_dim, self.original_dim
            return torch.sparse_coo_tensor(where, values.flatten(), shape).coalesce()

    def get_compression_ratio(self) -> float:
        """The input's size over the output's."""
        return self.original_dim / self.proj_dim

    def get_sparsity_ratio(self) -> float:
        """The share of S that is zero."""
        return 1 - self.c / self.proj_dim

    @property
    def device(self) -> torch.device:
        """Where the module computes. Inputs are moved there."""
        return self.sizes_and_seed.device

    @device.setter
    def device(self, device: Device) -> None:
        self.to(device)

    @property
    def seed(self) -> int | None:
        """The seed, from 0 to 2**64 - 1, or None once tables define the matrix."""
        return None if self._has_tables() else self._signed_seed() % 2**64

    def extra_repr(self) -> str:
        form = "form=tables" if self._has_tables() else f"form=seeded, seed={self.seed}"
        return f"original_dim={self.original_dim}, proj_dim={self.proj_dim}, c={self.c}, {form}"

    def _matrix(self) -> Matrix:
        return state.matrix_in(self._buffers, self.proj_dim, self.c)

    def _sizes(self) -> state.Sizes:
        return self.original_dim, self.proj_dim, self.c

    def _signed_seed(self) -> int:
        return self._meta_seed if self.sizes_and_seed.is_meta else int(self.sizes_and_seed[-1])

    def _has_tables(self) -> bool:
        return "rand_indices" in self._buffers

    def _entries(self, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
        dtype = torch.get_default_dtype() if dtype is None else dtype
        _checks.float_dtype("dtype", dtype)
        rows, signs = self._matrix().as_tables(self.original_dim)
        return rows, signs.to(dtype) * self.normalization_factor

    def _allocate_tables(self) -> None:
        """Switches to tables that hold the seeded matrix, unless there are tables already."""
        if self._has_tables():
            return
        if torch.compiler.is_compiling():
            raise RuntimeError("read rand_indices once before compiling code that uses the tables")
        # The tables outlive any inference mode or torch.func transform that first asks for them.
        with torch.inference_mode(False), torch_private.outside_transforms():
            self._buffers.update(
                zip(TABLES, self._matrix().as_tables(self.original_dim), strict=True)
            )

    def __getattr__(self, name: str) -> Any:
        if name in TABLES:
            self._allocate_tables()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in TABLES:
            value = state.as_table(name, value, self._sizes())
            self._allocate_tables()
            value = value.to(self.device)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SJLTProjection":
        seed_tensor = self.sizes_and_seed
        result = fn(seed_tensor)
        if result is seed_tensor:  # a cast of floats, or share_memory()
            super()._apply(fn, recurse)
            return self
        # Take only the device: type() would cast the integers, and to_empty() would lose them.
        keeps_tables = self._has_tables() and not seed_tensor.is_meta
        moved = {name: getattr(self, name).to(result.device) for name in TABLES if keeps_tables}
        self._meta_seed = self._signed_seed()
        self._buffers[SEED_TENSOR] = state.make_seed_tensor(
            self._sizes(), self._meta_seed, result.device
        )
        self._buffers.update(moved)
        if self._has_tables() and not keeps_tables:  # meta tables hold no values
            for name in TABLES:
                del self._buffers[name]
            self._allocate_tables()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # As a buffer it comes first, since assigned tables follow it to its device.
        destination[prefix + SEED_TENSOR] = destination.pop(prefix + SEED_TENSOR)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        saved = state.saved_in(state_dict, prefix)
        try:
            state.check_saved(saved, self._sizes())
        except (TypeError, ValueError, IndexError) as error:
            error_msgs.append(f"{prefix.rstrip('.') or 'SJLTProjection'}: {error}")
            return
        if "rand_indices" in saved:
            self._allocate_tables()
            if SEED_TENSOR not in saved:  # as 0.1 wrote it
                device = saved["rand_indices"].device
                state_dict[prefix + SEED_TENSOR] = state.make_seed_tensor(self._sizes(), 0, device)
        elif SEED_TENSOR in saved:
            for name in TABLES:
                self._buffers.pop(name, None)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
