"""The projection as a torch.nn.Module, seeded or with tables."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from sjlt import _checks
from sjlt._backend.operators import result_dtype
from sjlt._backend.torch_private import outside_transforms
from sjlt._core.matrix import Matrix, project_seeded, transpose_seeded
from sjlt._inputs import readers
from sjlt._inputs.lists import TensorList
from sjlt._modules import guarded, loading, old_saves, reading, screens, seal, state
from sjlt._modules.state import SEED_TENSOR, TABLES

Device = torch.device | str | int

SIZES = "original_dim", "proj_dim", "c"
# One for all modules, since a lock cannot be copied or pickled with one.
_allocating = threading.RLock()


class SJLTProjection(guarded.GuardedModule):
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

    _is_scaled = False  # whether normalization_factor is other than the kernels' 1/√c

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
        self.register_buffer(SEED_TENSOR, self._seed_tensor(self._meta_seed, torch.device(device)))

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
        loading.check_saved(tables, (d, module.proj_dim, c))
        for name, table in tables.items():
            getattr(module, name).copy_(table.detach())
        return module

    def forward(
        self, x: Tensor | TensorList, dim: SupportsIndex = -1, *, layout: torch.layout | None = None
    ) -> Tensor:
        """Computes S x along `dim`: by default (..., original_dim) to (..., proj_dim).

        It takes every kind of `x` and `layout` that `sjlt.project` takes.
        """
        buffers: dict[str, Any] = self._buffers
        # The usual call skips `readers`, whose overhead would show in a small call's time.
        if layout is None and not self._is_scaled and _checks.is_plain_dense(x):
            dim = _checks.axis_of_width("x", x, dim, "original_dim", self.original_dim)
            if "rand_indices" in buffers:
                return self._matrix().project(x, dim, False)
            seed_tensor = reading.seed_tensor_in(buffers, self.c, self.normalization_factor)
            return project_seeded(x, self.proj_dim, dim, self.c, seed_tensor)
        source = readers.read(x, dim, layout)
        _checks.input_width(source.width, "original_dim", self.original_dim)
        y = source.project(self._matrix(), self._is_scaled)
        if self._is_scaled:
            y = y * state.gain(self.normalization_factor, self.c)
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
        buffers: dict[str, Any] = self._buffers
        if not self._is_scaled and "rand_indices" not in buffers:
            seed_tensor = reading.seed_tensor_in(buffers, self.c, self.normalization_factor)
            return transpose_seeded(y, self.original_dim, dim, self.c, seed_tensor)
        matrix = self._matrix()
        if self._is_scaled:
            scaled = y.to(result_dtype(y, True)) * state.gain(self.normalization_factor, self.c)
            return matrix.transpose(scaled, self.original_dim, dim).to(y.dtype)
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
        indices = torch.stack([rows.flatten(), columns])
        # The rows are known to be in range. Passing this as an argument would still warn.
        with torch.sparse.check_sparse_tensor_invariants(False):
            shape = self.proj_dim, self.original_dim
            return torch.sparse_coo_tensor(indices, values.flatten(), shape).coalesce()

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
        return reading.matrix_in(self._buffers, self.proj_dim, self.c, self.normalization_factor)

    def _sizes(self) -> state.Sizes:
        return self.original_dim, self.proj_dim, self.c

    def _seed_tensor(self, signed_seed: int, device: torch.device) -> Tensor:
        return state.make_seed_tensor(self._sizes(), self.normalization_factor, signed_seed, device)

    def _renew_seed_tensor(self, device: torch.device) -> None:
        self._meta_seed = self._signed_seed()
        self._hold({SEED_TENSOR: self._seed_tensor(self._meta_seed, device)})

    def _signed_seed(self) -> int:
        seed_tensor = guarded.unguarded(self.sizes_and_seed)
        # Check the seal, or moving the module would give a damaged seed a new one.
        if guarded.has_values(seed_tensor):
            seal.check(SEED_TENSOR, old_saves.with_checksum(seed_tensor, seed_tensor))
        return self._meta_seed if seed_tensor.is_meta else int(seed_tensor[-1])

    def _has_tables(self) -> bool:
        return "rand_indices" in self._buffers

    def _screens(self) -> Mapping[str, guarded.Screen]:
        seed_screen = screens.screen_unused_seed if self._has_tables() else screens.screen_seed
        return {SEED_TENSOR: seed_screen, **dict.fromkeys(TABLES, seal.screen_integers)}

    def _has_written_tables(self) -> bool:
        """Whether there are tables, and they differ from the seed's matrix."""
        is_known = all(guarded.has_values(self._buffers.get(name)) for name in self._screens())
        return is_known and reading.differs_from_seed(self._matrix())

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
        owner_id = getattr(self.sizes_and_seed, "owner_id", None)
        if owner_id is not None and owner_id != id(self._buffers):
            # The tables would outlast the swap, and hold another module's matrix.
            raise RuntimeError("read rand_indices once before functional_call swaps the seed")
        # The tables outlive any inference mode or torch.func transform that first asks for them.
        with _allocating, torch.inference_mode(False), outside_transforms():
            if self._has_tables():  # another thread came first
                return
            indices, signs = self._matrix().as_tables(self.original_dim)
            if indices.is_cuda and guarded.has_values(indices):
                # Other threads may go on to write them on other streams.
                torch.cuda.current_stream(self.device).synchronize()
            self._hold({"rand_indices": indices, "rand_signs": signs})
            self._hold({SEED_TENSOR: self.sizes_and_seed})  # its screen depends on the form

    def _resize(self, name: str, value: Any) -> None:
        wanted = dict(zip(SIZES, self._sizes(), strict=True))
        wanted[name] = value
        d, k, c = _checks.matrix_sizes(*wanted.values())
        if (d, k, c) == self._sizes():
            return
        if self._has_tables():
            if (d, c) != (self.original_dim, self.c):
                raise ValueError(
                    f"{name} cannot become {value}, since tables of shape "
                    f"{[self.original_dim, self.c]} define the matrix: make a new module"
                )
            _checks.table_rows(self.rand_indices, k)
        factor = self.normalization_factor if c == self.c else c**-0.5
        # Bypass __setattr__, which would come back here.
        vars(self).update(original_dim=d, proj_dim=k, c=c)
        self._set_factor(factor)

    def _set_factor(self, factor: float) -> None:
        is_scaled = factor != self.c**-0.5
        vars(self).update(normalization_factor=factor, _is_scaled=is_scaled)
        self._renew_seed_tensor(self.device)

    def __getattr__(self, name: str) -> Any:
        if name in TABLES:
            self._allocate_tables()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in TABLES:
            value = state.as_table(name, value, self._sizes())
            self._allocate_tables()
            super().__setattr__(name, value.to(self.device))
        elif name in SIZES and name in vars(self):
            self._resize(name, value)
        elif name == "normalization_factor" and name in vars(self):
            self._set_factor(state.as_factor(value, self.c))
        else:
            super().__setattr__(name, value)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        old_saves.drop_unused_factor(vars(self))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SJLTProjection":
        seed_tensor = self.sizes_and_seed
        result = fn(seed_tensor)
        if result is seed_tensor:  # a cast of floats, or share_memory()
            super()._apply(fn, recurse)
            return self
        # Take only the device: type() would cast the integers, and to_empty() would lose them.
        keeps_tables = self._has_tables() and not seed_tensor.is_meta
        moved = {}
        if keeps_tables:
            moved = {name: getattr(self, name).to(result.device) for name in TABLES}
        self._renew_seed_tensor(result.device)
        self._hold(moved)
        if self._has_tables() and not keeps_tables:  # meta tables hold no values
            for name in TABLES:
                del self._buffers[name]
            self._allocate_tables()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Save the seed tensor last. Among the buffers it stays first, since assigned tables
        # follow it to its device.
        seed_tensor = destination.pop(prefix + SEED_TENSOR)
        if self._has_tables() and not keep_vars:
            if self._has_written_tables():
                seed_tensor = self._seed_tensor(state.NO_SEED, self.device)
            seed_tensor = guarded.guard(seed_tensor, screens.screen_unused_seed)
        destination[prefix + SEED_TENSOR] = seed_tensor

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
        try:
            loading.undo_averaging(state_dict, prefix, SEED_TENSOR, self._buffers)
            saved = loading.saved_in(state_dict, prefix)
            loading.check_saved(saved, self._sizes())
        except (TypeError, ValueError, IndexError) as error:
            module_name = prefix.rstrip(".") or "SJLTProjection"
            error_msgs.append(f"{module_name}: {error}")
            return
        if saved:
            state_dict[prefix + SEED_TENSOR] = self._take_form(saved)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _take_form(self, saved: dict[str, Tensor]) -> Tensor:
        """Gives the buffers the form of a checked state. Returns the seed tensor to load."""
        has_tables = "rand_indices" in saved
        if has_tables:
            self._allocate_tables()
        else:
            for name in TABLES:
                self._buffers.pop(name, None)
            self._hold({SEED_TENSOR: self.sizes_and_seed})
        seed_tensor = saved.get(SEED_TENSOR)
        if seed_tensor is not None and seed_tensor.is_meta:
            return seed_tensor
        factor = self.c**-0.5 if seed_tensor is None else state.factor_in(seed_tensor)
        if factor != self.normalization_factor:
            self._set_factor(factor)
        if seed_tensor is None:  # as 0.1 wrote it
            return self._seed_tensor(0, saved["rand_indices"].device)
        if int(seed_tensor[-1]) == state.NO_SEED:
            return self._seed_tensor(0, seed_tensor.device)
        return seed_tensor
